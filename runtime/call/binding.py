"""Checks a call against a signature, wholly, before anything is written.

In order: where it runs, element types, shapes, overlap. Only then are results allocated.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from klc.lang.binding import parts_by_name, with_real_scalars, without_absent
from klc.lang.elements import Elem, Number
from klc.lang.errors import DeviceError
from klc.lang.signature import ConstGeneric, Generics, Parameter, Signature, concrete, numbers_in
from klc.runtime.arrays.frameworks import framework_of
from klc.runtime.arrays.numpy import NUMPY, array_of, fitted, literal_numbers, number_from
from klc.runtime.arrays.view import HOST, ArrayView, Framework, Placement, Shape
from klc.runtime.call.arguments import Arguments
from klc.runtime.call.generics import choose_types, given_generics, scalar_types
from klc.runtime.call.overlap import find_aliases
from klc.runtime.call.shapes import CallExtents, solve
from klc.runtime.devices.architectures import Device
from klc.runtime.errors import Misfit, about, described, spelled


class FrameworkArray(NamedTuple):
    """An array as its framework knows it."""

    value: Any
    framework: Framework
    gpu: int | None
    is_new: bool = False
    """Whether it is a result that the call allocated."""


@dataclass(frozen=True)
class BoundCall:
    signature: Signature
    device: Device
    place: Placement
    generics: Generics
    extents: CallExtents
    arrays: Mapping[str, FrameworkArray]
    views: Mapping[str, ArrayView]
    """Of all `arrays`, and of the numbers and lists that stand for tensors."""
    aliases: Mapping[str, tuple[str, ...]]

    @property
    def written(self) -> list[str]:
        mutable = [each.name for each in self.signature.parameters if each.mutable]
        return mutable + [result.name for result in self.signature.results]

    def is_on_host(self, name: str) -> bool:
        return name not in self.arrays or self.arrays[name].gpu is None


def bind(signature: Signature, arguments: Arguments) -> BoundCall:
    """Raises `Misfit` if the arguments do not fit."""
    presence = signature.presence(arguments.values)
    signature = without_absent(signature, presence)
    arrays, literals = _classify(signature, arguments.values)
    device, place = _placement(arguments, arrays)
    views = {}
    for name, array in arrays.items():
        with about(name):
            views[name] = array.framework.view(array.value, HOST if array.gpu is None else place)
            if array.gpu is not None and not views[name].is_aligned:
                raise Misfit("has elements that are not aligned to their size, as a GPU needs")

    given = given_generics(signature, arguments.generics)
    types = choose_types(
        signature,
        given,
        arrays={name: view.elem for name, view in views.items()},
        literals={name: numbers for name, (_, numbers) in literals.items()},
        hints=scalar_types(arguments.values),
    )
    known = numbers_in(given)
    for parameter in signature.parameters:
        name, elem = parameter.name, concrete(parameter.elem, types)
        with about(name):
            if parameter.shape is None:
                number = known[name] = _scalar(parameter, literals.get(name), elem)
                if elem.is_complex:
                    known |= parts_by_name(name, number)
            elif name in literals:
                views[name] = NUMPY.view(array_of(*literals[name], elem), HOST)

    signature = with_real_scalars(signature, types)
    extents = solve(signature, {name: view.shape for name, view in views.items()}, known)
    outs = [result for result in signature.results if result.name in arrays]
    for result in outs:
        if (got := views[result.name].shape) != (shape := extents.shape_of(result)):
            raise Misfit(
                f"the output for `{result.name}` must have shape {spelled(shape)}, "
                f"but has shape {spelled(got)}"
            )
    mutable = [parameter.name for parameter in signature.parameters if parameter.mutable]
    aliases = find_aliases(views, mutable, [result.name for result in outs])

    model = _model_for_results(arrays)
    for result in signature.results:
        if result.name not in arrays:
            elem, shape = concrete(result.elem, types), extents.shape_of(result)
            with about(result.name):
                arrays[result.name], views[result.name] = _allocate(model, elem, shape, place)

    constants = [each.name for each in signature.generics if isinstance(each, ConstGeneric)]
    generics = {**presence, **given, **types, **{name: extents.values[name] for name in constants}}
    return BoundCall(signature, device, place, generics, extents, arrays, views, aliases)


_Literal = tuple[Shape, list[Number]]


def _classify(
    signature: Signature, values: Mapping[str, object]
) -> tuple[dict[str, FrameworkArray], dict[str, _Literal]]:
    """Tells arrays, which have a type and a place, from numbers and lists, which take them."""
    arrays: dict[str, FrameworkArray] = {}
    literals: dict[str, _Literal] = {}
    for parameter in signature.parameters + signature.results:
        if (name := parameter.name) not in values:
            continue
        value, is_result = values[name], any(parameter is each for each in signature.results)
        with about(name):
            if parameter.shape is None and not is_result:
                literals[name] = ((), [scalar_number(value)])
            elif number_from(value) is None and not isinstance(value, list | tuple | range):
                framework = framework_of(value)
                arrays[name] = FrameworkArray(value, framework, framework.gpu_of(value))
            elif parameter.mutable or is_result:
                raise Misfit(f"is written, so it must be an array, but got {described(value)}")
            else:
                literals[name] = literal_numbers(value)
    return arrays, literals


def scalar_number(value: Any) -> Number:
    """A number, or the one in a 0-d array, such as another kernel's scalar result."""
    if (number := number_from(value)) is not None:
        return number
    if getattr(value, "shape", None) != ():
        raise Misfit(f"must be a number, but got {described(value)}")
    framework = framework_of(value)
    if framework.gpu_of(value) is not None:
        raise Misfit("is a scalar, and reading it from the GPU would wait; pass `.item()`")
    view = framework.view(value, HOST)
    return scalar_number(view.as_bits().view(view.elem.dtype).item())


def _scalar(parameter: Parameter, literal: _Literal | None, elem: Elem) -> Number:
    if literal is not None:
        return fitted(literal[1][0], elem)
    assert parameter.default is not None
    return elem.constant(parameter.default)


def _placement(
    arguments: Arguments, arrays: Mapping[str, FrameworkArray]
) -> tuple[Device, Placement]:
    """A kernel runs where its arrays are. Only `device=` moves any, and only from the host."""
    resident = {name: array for name, array in arrays.items() if array.gpu is not None}
    device = arguments.device or ("cuda" if resident else "cpu")
    gpu, chosen_by = arguments.gpu, "`device` says"
    if device == "cuda" and gpu is None:
        first = next(iter(resident), None)
        gpu, chosen_by = (0, "") if first is None else (resident[first].gpu, f"`{first}` is on")

    for name, array in arrays.items():
        if array.gpu != gpu and (array.gpu is not None or arguments.device is None):
            here = "the CPU" if array.gpu is None else f"cuda:{array.gpu}"
            there = device if gpu is None else f"cuda:{gpu}"
            hint = '; move it, or pass device="cuda" to have it copied' if array.gpu is None else ""
            raise Misfit(f"`{name}` is on {here}, but {chosen_by} {there}{hint}")
    if gpu is None:
        if arguments.stream is not None:
            raise Misfit(f"`stream` is for a GPU, but this call runs on {device}")
        return device, HOST
    offers = [arguments.stream, *(each.framework.current_stream(gpu) for each in resident.values())]
    return device, Placement(gpu, next((stream for stream in offers if stream is not None), 0))


def _model_for_results(arrays: Mapping[str, FrameworkArray]) -> FrameworkArray:
    """The array that results are like: the first on a GPU, or else the first."""
    ranked = sorted(arrays.values(), key=lambda array: array.gpu is None)
    return ranked[0] if ranked else FrameworkArray(None, NUMPY, None)


def _allocate(
    model: FrameworkArray, elem: Elem, shape: Shape, place: Placement
) -> tuple[FrameworkArray, ArrayView]:
    if math.prod(filter(None, shape)) * elem.size >= 2**62:
        raise Misfit(f"would have shape {spelled(shape)}, whose size overflows")
    framework, place = model.framework, HOST if model.gpu is None else place
    try:
        value = framework.empty(elem, shape, place)
    except framework.out_of_memory as error:
        raise DeviceError(f"out of memory for a result of type {elem}{spelled(shape)}") from error
    array = FrameworkArray(value, framework, model.gpu, is_new=True)
    return array, framework.result_view(value, place)
