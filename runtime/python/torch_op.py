"""A kernel as a PyTorch custom operator.

Its shape function is the runtime's own solver, run on PyTorch's symbolic integers.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl

from klc.lang.elements import Elem
from klc.lang.signature import ConstGeneric, Parameter, Signature, concrete
from klc.runtime.arrays.torch import dtype_of, elem_of, refuse_tangent
from klc.runtime.call.generics import choose_types, given_generics
from klc.runtime.call.shapes import solve
from klc.runtime.errors import Misfit, argument_error

_operators: dict[str, Callable[..., Any]] = {}
_library = torch.library.Library("klc", "FRAGMENT")


def register_operator(
    kernel: Callable[..., Any], signature: Signature, fingerprint: str
) -> Callable[..., Any]:
    """The operator's name holds the `fingerprint` of the source, since PyTorch caches by name."""
    name = f"{signature.name}_{fingerprint[:12]}"
    if name in _operators:
        return _operators[name]
    has_tensors = any(parameter.shape is not None for parameter in signature.parameters)

    def run(*args: object, **generics: object) -> object:
        arguments = _by_name(signature, args)
        if not has_tensors:
            arguments["out"] = _empty_results(signature, arguments, generics)
        results = kernel(**arguments, **generics)
        return tuple(results) if isinstance(results, tuple) else results

    def shape_function(*args: object, **generics: object) -> object:
        results = _empty_results(signature, _by_name(signature, args), generics)
        return results if len(results) > 1 else results[0] if results else None

    mutated = [parameter.name for parameter in signature.parameters if parameter.mutable]
    operator = torch.library.custom_op(
        f"klc::{name}", run, mutates_args=mutated, schema=_schema(signature)
    )
    operator.register_fake(shape_function)
    operator.register_autograd = partial(_register_autograd, operator.register_autograd)
    _guard_derivatives(operator, name, signature)
    return _operators.setdefault(name, operator)


def _register_autograd(
    register: Callable[..., None],
    backward: Callable[..., Any],
    /,
    *,
    setup_context: Callable[..., None] | None = None,
) -> None:
    """Registers a gradient, whose `setup_context` gets the generics only if it asks for them.

    PyTorch would pass them always, as `keyword_only_inputs`.
    """
    if setup_context is not None:
        wanted = inspect.signature(setup_context).parameters.values()
        if not any(p.name == "keyword_only_inputs" or p.kind is p.VAR_KEYWORD for p in wanted):
            setup_context = partial(_without_generics, setup_context)
    register(backward, setup_context=setup_context)


def _without_generics(
    setup_context: Callable[..., None], /, keyword_only_inputs: object = None, **rest: object
) -> None:
    setup_context(**rest)


def _guard_derivatives(operator: Any, name: str, signature: Signature) -> None:
    """Puts a check before the operator's autograd kernel, where compiled graphs meet it too."""
    differentiate = make_autograd_impl(getattr(torch.ops.klc, name).default, operator)

    def guarded(keys: object, /, *args: object, **generics: object) -> object:
        try:
            _refuse_lost_derivatives(signature, args)
        except Misfit as fault:
            raise argument_error(signature, fault) from None
        return differentiate(keys, *args, **generics)

    for key in ("AutogradCPU", "AutogradCUDA"):
        _library.impl(name, guarded, key, with_keyset=True)


def _refuse_lost_derivatives(signature: Signature, args: Sequence[Any]) -> None:
    """PyTorch takes a custom operator to have no tangent, and its writes to change no gradient."""
    pairs = zip(signature.parameters, args, strict=False)
    tensors = [(parameter, value) for parameter, value in pairs if torch.is_tensor(value)]
    written = [each.name for each, value in tensors if each.mutable and value.is_floating_point()]
    for parameter, tensor in tensors:
        try:
            refuse_tangent(tensor)
            if written and tensor.requires_grad and torch.is_grad_enabled():
                raise Misfit(
                    f"requires grad, and autograd cannot follow the write to `{written[0]}`; pass "
                    "`.detach()`, or call the operator under `torch.no_grad()` or in a "
                    "`torch.autograd.Function`"
                )
        except Misfit as fault:
            raise Misfit(f"`{parameter.name}` {fault}") from None


def _schema(signature: Signature) -> str:
    """What has a default in KL is optional here, and None stands for that default."""
    parts = []
    for index, parameter in enumerate(signature.parameters):
        if all(later.default is not None for later in signature.parameters[index:]):
            parts.append(f"{_schema_type(parameter, index)}? {parameter.name}=None")
        else:
            parts.append(f"{_schema_type(parameter, index)} {parameter.name}")
    if signature.generics:
        parts.append("*")
    for generic in signature.generics:
        kind = "Scalar" if isinstance(generic, ConstGeneric) else "str"
        parts.append(f"{kind}? {generic.name}=None")
    results = ", ".join("Tensor" for _ in signature.results)
    return f"({', '.join(parts)}) -> {results if len(signature.results) == 1 else f'({results})'}"


def _schema_type(parameter: Parameter, index: int) -> str:
    if parameter.shape is not None:
        return f"Tensor(a{index}!)" if parameter.mutable else "Tensor"
    # PyTorch's integer types stop at 2^63 - 1.
    if not isinstance(parameter.elem, Elem) or parameter.elem is Elem.U64:
        return "Scalar"
    return "float" if parameter.elem.is_float else "SymInt" if parameter.elem.is_int else "bool"


def _by_name(signature: Signature, args: Sequence[object]) -> dict[str, Any]:
    pairs = zip(signature.parameters, args, strict=False)
    return {parameter.name: value for parameter, value in pairs if value is not None}


def _empty_results(
    signature: Signature, arguments: Mapping[str, Any], generics: Mapping[str, object]
) -> tuple[Any, ...]:
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    scalars: dict[str, Any] = {
        parameter.name: arguments.get(parameter.name, parameter.default)
        for parameter in signature.parameters
        if parameter.shape is None
    }
    samples = {
        name: [0.0 if isinstance(value, torch.SymFloat) else value]
        for name, value in scalars.items()
        if name in arguments
    }
    try:
        given = given_generics(signature, generics)
        elems = {name: elem_of(tensor) for name, tensor in tensors.items()}
        types = choose_types(signature, given, elems, samples, hints={})
        constants = {name: value for name, value in given.items() if not isinstance(value, Elem)}
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        extents = solve(signature, shapes, {**scalars, **constants})
    except Misfit as fault:
        raise argument_error(signature, fault) from None
    device = next((tensor.device for tensor in tensors.values()), None)
    return tuple(
        torch.empty(
            extents.shape_of(result), dtype=dtype_of(concrete(result.elem, types)), device=device
        )
        for result in signature.results
    )
