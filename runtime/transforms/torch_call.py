"""Turns a plain call into one of the kernel's operator, where PyTorch needs to see it.

`torch.compile` traces `call_operator`. There is little for it to trace, since all that is decided
about a call follows from the kinds of its values, and is a constant to it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch._dynamo.eval_frame import skip_code

from klc.lang.elements import Elem, real
from klc.lang.signature import concrete
from klc.runtime.arrays.numpy import number_from
from klc.runtime.arrays.torch import dtype_name, dtype_of
from klc.runtime.arrays.view import elem_named
from klc.runtime.call.arguments import sort_arguments
from klc.runtime.call.generics import choose_types, given_generics, scalar_types
from klc.runtime.errors import Misfit, about, argument_error
from klc.runtime.python.kernel import KERNELS, Kernel, internals
from klc.runtime.transforms.torch_autograd import as_tuple
from klc.runtime.transforms.torch_op import OPERATORS, operator_for

_Kind = tuple[str, Any]
"""("tensor", its dtype), ("number", its type), ("option", the value) or ("other", None)."""

_Source = tuple[int | None, Any]
"""An argument of the operator. Either the place of a value in the call, with a dtype if it is a
number that stands for a tensor; or None, with the argument itself."""

_Route = tuple[str, tuple[_Source, ...], tuple[tuple[str, _Source], ...]]
"""The name of an operator, its arguments and its generics."""

# Where a call breaks the graph, the method would be compiled by itself, anew for each kernel.
skip_code(Kernel.__call__.__code__)


def call_operator(
    kernel: Kernel, args: Sequence[Any], kwargs: Mapping[str, Any], is_eager: bool = False
) -> tuple[Any, ...] | None:
    """The results, or None if no operator takes these arguments."""
    values = [*args, *kwargs.values()]
    route = _constant_route(kernel._serial, tuple(kwargs), tuple([_kind(v) for v in values]))
    if route is None:
        return None
    name, arguments, generics = route
    operator = OPERATORS[name].call_eagerly if is_eager else getattr(torch.ops.klc, name).default
    results = operator(
        *[_argument(source, values) for source in arguments],
        **{generic: _argument(source, values) for generic, source in generics},
    )
    return as_tuple(results)


def _kind(value: object) -> _Kind:
    if isinstance(value, torch.Tensor):
        return "tensor", value.dtype
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return "number", int if isinstance(value, torch.SymInt) else float
    if isinstance(value, (int, float, complex, np.number, np.bool_)):
        return "number", type(value)
    if value is None or isinstance(value, (str, torch.dtype, torch.device, Elem, type, np.dtype)):
        return "option", value
    return "other", None


def _argument(source: _Source, values: Sequence[Any]) -> Any:
    place, detail = source
    if place is None:
        return detail
    if detail is None:
        return values[place]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return torch.full((), values[place], dtype=detail, device=tensors[0].device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_route(serial: str, names: tuple[str, ...], kinds: tuple[_Kind, ...]) -> _Route | None:
    """The kernel goes by its serial number, as PyTorch 2.8 can pass only plain data here."""
    return _route(serial, names, kinds)


@lru_cache(maxsize=1024)
def _route(serial: str, names: tuple[str, ...], kinds: tuple[_Kind, ...]) -> _Route | None:
    kernel = KERNELS[serial]
    if any(kind == "other" for kind, _ in kinds):
        return None
    try:
        return _find_route(kernel, names, kinds)
    except Misfit as fault:
        raise argument_error(internals(kernel).signature, fault) from None


def _find_route(kernel: Kernel, names: Sequence[str], kinds: Sequence[_Kind]) -> _Route | None:
    """Sorts a call in which a dtype stands for each tensor, and a zero for each number."""
    signature, first = internals(kernel).signature, len(kinds) - len(names)
    samples = [_zero(detail) if kind == "number" else detail for kind, detail in kinds]
    keywords = dict(zip(names, samples[first:], strict=True))
    if keywords.get("out") is not None or keywords.get("stream") is not None:
        return None
    call = sort_arguments(signature, samples[:first], keywords)
    positional = [each.name for each in signature.parameters[:first]]
    places = {name: place for place, name in enumerate([*positional, *names])}

    elems, numbers = {}, {}
    for name, sample in call.values.items():
        if (number := number_from(sample)) is not None:
            numbers[name] = [number]
        elif kinds[places[name]][0] == "tensor" and name in signature.tensors:
            with about(name):
                elems[name] = elem_named(dtype_name(sample))
        else:
            return None
    if not elems:
        return None
    given = given_generics(signature, call.generics)
    types = choose_types(signature, given, elems, numbers, scalar_types(call.values))

    arguments: list[_Source] = []
    for parameter in signature.parameters:
        name, elem = parameter.name, concrete(parameter.elem, types)
        if name not in call.values:
            arguments.append((None, parameter.default))
        elif name in elems or parameter.shape is None:
            arguments.append((places[name], None))
        elif real(elem).is_float and not parameter.mutable:
            arguments.append((places[name], dtype_of(elem)))
        else:
            return None
    generics: dict[str, _Source] = {
        name: (None, value) if isinstance(value, str) else (places[name], None)
        for name, value in given.items()
    }
    generics |= {name: (None, str(elem)) for name, elem in types.items()}
    device = call.device if call.gpu is None else f"cuda:{call.gpu}"
    return operator_for(kernel, device).name, tuple(arguments), tuple(generics.items())


def _zero(kind: type[Any]) -> object:
    """Of the type that a number counts as. A subclass, such as an `IntEnum`, may have no zero."""
    if issubclass(kind, np.generic):
        return kind(0)
    return next(base(0) for base in (bool, int, float, complex) if issubclass(kind, base))
