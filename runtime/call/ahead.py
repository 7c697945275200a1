"""Requests for calls that have not been made: for `.klm` modules, and to look at code.

The compiler specialises on an example call, so a module is built from made-up ones: packed and
aligned at a spread of sizes, the same at any address, and one more that says nothing of sizes and
so serves them all. That one is compiled again for the `when` of each `@schedule`.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from klc.compiler.abi.build import (
    COMPILING,
    Service,
    advised_conditions,
    compile_service,
    compile_variant,
)
from klc.compiler.abi.slots import Slot, Stride
from klc.compiler.abi.targets import TARGETS
from klc.compiler.abi.variant import Request, Variant
from klc.lang.binding import with_real_scalars, without_absent
from klc.lang.elements import Elem, Number
from klc.lang.environment import default_float_mode
from klc.lang.formula import names_in
from klc.lang.signature import (
    ABSENT,
    PRESENT,
    GenericChoice,
    Generics,
    Signature,
    TypeGeneric,
    concrete,
    numbers_in,
)
from klc.runtime.arrays.view import ArrayView
from klc.runtime.call.arguments import sort_arguments
from klc.runtime.call.binding import bind
from klc.runtime.call.generics import given_generics
from klc.runtime.call.shapes import CallExtents, solve
from klc.runtime.call.slots import flatten
from klc.runtime.code.unit import Unit, unit_from_bundle
from klc.runtime.code.variants import holds, request_key, request_of
from klc.runtime.errors import Misfit, argument_error
from klc.runtime.host import archs_within, host_arch

_SIZES = ((4096, 4096), (16, 1 << 22), (16384, 1024), (65536, 128))
"""Pairs of extents: for outer axes, and for axes that are innermost in some tensor."""
MAX_TYPE_CHOICES = 256


def request_for(signature: Signature, arguments: Mapping[str, object], arch: str) -> Request:
    """What a call with these arguments, all by name, would ask of the compiler."""
    try:
        call = bind(signature, sort_arguments(signature, (), arguments))
    except Misfit as fault:
        raise argument_error(signature, fault) from None
    slots, ranks = flatten(call.signature, call.extents, call.views)
    host = _host_for(arch, host_arch())
    return request_of(signature, call.generics, arch, host, ranks, call.aliases, slots)


def typical_request(signature: Signature, generics: Generics, arch: str) -> Request:
    """A large call on packed, aligned arrays."""
    return next(_requests(signature, generics, arch, _host_for(arch, host_arch())))


@default_float_mode()
def generic_choices(signature: Signature, defines: Mapping[str, object]) -> list[Generics]:
    """Every choice of generics that agrees with `defines`, those with `f32` first."""
    try:
        given = given_generics(signature, defines)
        options: list[Sequence[GenericChoice]] = []
        for generic in signature.generics:
            if generic.name in given:
                options.append([given[generic.name]])
            elif isinstance(generic, TypeGeneric):
                options.append(sorted(generic.allowed, key=lambda elem: elem is not Elem.F32))
            elif generic.default is not None:
                options.append([generic.default])
            else:
                raise Misfit(f"`{generic.name}` has no default; give one, as -D {generic.name}=4")
        optional = [each.name for each in signature.parameters if each.optional]
        options += [(PRESENT, ABSENT)] * len(optional)
        if (count := math.prod(map(len, options))) > MAX_TYPE_CHOICES:
            varied = "types and optional tensors" if optional else "types"
            raise Misfit(
                f"has {count} combinations of {varied}, and the limit is {MAX_TYPE_CHOICES}; "
                "narrow them with -D"
            )
    except Misfit as fault:
        raise argument_error(signature, fault) from None
    names = [*(generic.name for generic in signature.generics), *optional]
    return [dict(zip(names, choice, strict=True)) for choice in product(*options)]


@default_float_mode()
def build_module(
    unit: Unit,
    path: str | os.PathLike[str],
    archs: Sequence[str],
    kernels: Sequence[str] = (),
    defines: Mapping[str, object] | None = None,
    progress: Callable[[str], None] | None = None,
) -> None:
    """Writes a `.klm` with code for `kernels`, or for all, on each of `archs`.

    A kernel with a `const` or `fn` that is not chosen gets no code, and compiles when called.
    """
    from klc.runtime.code.klm import write_module

    unit, defines = unit_from_bundle(unit.bundle.anonymous()), defines or {}
    cpus = [arch for arch in archs if not TARGETS[arch].is_gpu] or [host_arch()]
    baselines = list(dict.fromkeys(archs_within(cpu)[-1] for cpu in cpus))
    pairs = dict.fromkeys((arch, _host_for(arch, base)) for arch in archs for base in baselines)

    prebuilt: dict[str, list[Variant]] = {}
    for kernel in dict.fromkeys(kernels or unit.signatures):
        signature = unit.signatures[kernel]
        if _has_open_generic(signature, defines):
            continue
        for generics, (arch, host) in product(generic_choices(signature, defines), pairs):
            if progress:
                chosen = (f"{name}={value}" for name, value in generics.items())
                progress(" ".join([signature.name, *chosen, arch]))
            requests = list(_requests(signature, generics, arch, host))
            prebuilt[request_key(requests[0])] = _variants(unit, requests)

    needed: list[Service] = ["cpu", "entry"]
    if any(TARGETS[arch].is_gpu for arch in archs):
        needed.append("cuda")
    services = {
        (name, str(TARGETS[base].family)): compile_service(name, base)
        for name, base in product(needed, baselines)
    }
    write_module(path, replace(unit, prebuilt=prebuilt), archs, services)


def _host_for(arch: str, cpu: str) -> str:
    return cpu if TARGETS[arch].is_gpu else arch


def _has_open_generic(signature: Signature, defines: Mapping[str, object]) -> bool:
    return any(
        not isinstance(generic, TypeGeneric) and defines.get(generic.name, generic.default) is None
        for generic in signature.generics
    )


def _variants(unit: Unit, requests: Sequence[Request]) -> list[Variant]:
    *sized, general = requests
    variants: list[Variant] = []
    with COMPILING:
        for request in sized:
            if any(holds(each.guards, request.example) for each in variants):
                continue
            tuned = compile_variant(unit.program, request)
            if tuned.is_for_some_addresses:
                fallback = compile_variant(unit.program, request.at_any_address())
                variants += [tuned.standing_before(fallback), fallback]
            else:
                variants.append(tuned)
        conditions = advised_conditions(unit.program, general)
        advised = [compile_variant(unit.program, replace(general, granted=c)) for c in conditions]
        # Code for a size comes first only if it has had its own look at the conditions.
        is_seen = all(names_in(c) <= each.example.keys() for c in conditions for each in sized)
        variants = variants + advised if is_seen else advised + variants
        variants.append(compile_variant(unit.program, general))
    return list(dict.fromkeys(variants))


def _requests(signature: Signature, generics: Generics, arch: str, host: str) -> Iterator[Request]:
    """The sized examples that the signature allows, and last the general one."""
    signature = with_real_scalars(without_absent(signature, generics), generics)
    tensors = signature.tensors.values()
    ranks = {tensor.batch: 1 for tensor in tensors if tensor.batch}
    innermost: set[str] = set()
    last_strides: dict[Slot, Number] = {}
    for tensor in tensors:
        axes = [*filter(None, [tensor.batch]), *(term.formula for term in tensor.shape or ())]
        if axes:
            innermost |= names_in(axes[-1])
            last_strides[Stride(tensor.name, len(axes) - 1)] = concrete(tensor.elem, generics).size

    constants = numbers_in(generics)
    scalars = [each.name for each in signature.parameters if each.shape is None]
    checked = signature.names_checked
    for outer, inner in _SIZES:
        sizes = {
            name: inner if name in innermost else outer
            for name in (*signature.dimensions, *scalars)
        }
        guess = CallExtents({**sizes, **constants}, {batch: (sizes[batch],) for batch in ranks})
        shapes = {tensor.name: guess.shape_of(tensor) for tensor in tensors}
        try:
            solve(signature, shapes, guess.values)
        except Misfit:
            continue
        views = {
            tensor.name: ArrayView.packed(0, concrete(tensor.elem, generics), shapes[tensor.name])
            for tensor in tensors
        }
        if all(0 < view.size < 2**62 and min(view.shape, default=1) > 0 for view in views.values()):
            slots = flatten(signature, guess, views)[0]
            for name in set(scalars) - checked:
                del slots[name]
            yield request_of(signature, generics, arch, host, ranks, {}, slots)
    yield request_of(signature, generics, arch, host, ranks, {}, last_strides)
