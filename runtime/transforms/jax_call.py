"""A plain call with arrays that JAX is tracing, and its gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from klc.lang.binding import without_absent
from klc.lang.elements import Number, real
from klc.lang.signature import Signature, concrete
from klc.runtime.arrays.jax import require_width
from klc.runtime.arrays.numpy import array_of, fitted, literal_numbers
from klc.runtime.arrays.view import Shape, elem_named
from klc.runtime.call.arguments import OPTIONS, sort_arguments
from klc.runtime.call.binding import scalar_number
from klc.runtime.call.generics import choose_types, given_generics, scalar_types
from klc.runtime.errors import Misfit, about
from klc.runtime.python.kernel import Kernel, internals
from klc.runtime.transforms.backward import backward_of
from klc.runtime.transforms.jax_primitive import CALL, StaticCall


def call_traced(kernel: Kernel, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
    """The results. Raises `Misfit` or `ArgumentError` if the call does not fit."""
    signature = internals(kernel).signature
    arguments = sort_arguments(signature, args, kwargs)
    presence = signature.presence(arguments.values)
    signature = without_absent(signature, presence)
    _refuse_writes(signature, kwargs)
    arrays, elems = {}, {}
    literals: dict[str, tuple[Shape, list[Number]]] = {}
    for name, value in arguments.values.items():
        with about(name):
            if name not in signature.tensors:
                literals[name] = (), [scalar_number(value)]
            elif isinstance(value, jax.Array) or type(value) is np.ndarray:
                arrays[name], elems[name] = value, elem_named(value.dtype.name)
            else:
                literals[name] = literal_numbers(value)
    given = given_generics(signature, arguments.generics)
    numbers = {name: found for name, (_, found) in literals.items()}
    types = choose_types(signature, given, elems, numbers, scalar_types(arguments.values))

    scalars = {}
    for each in signature.parameters + signature.results:
        name, elem = each.name, concrete(each.elem, types)
        with about(name):
            if each.shape is None:
                number = numbers[name][0] if name in numbers else each.default
                assert number is not None
                scalars[name] = fitted(number, elem) if name in numbers else elem.constant(number)
                continue
            require_width(elem)
            if name in literals:
                arrays[name] = array_of(*literals[name], elem)
    call = StaticCall(kernel, scalars, {**presence, **given, **types})
    return _apply(call, [arrays[name] for name in call.operands])


def _refuse_writes(signature: Signature, kwargs: Mapping[str, object]) -> None:
    for option in OPTIONS:
        if kwargs.get(option) is not None:
            raise Misfit(f"cannot take `{option}=` while JAX is tracing its arrays")
    for each in signature.parameters:
        if each.mutable:
            raise Misfit(f"`{each.name}` is `mut`, but nothing is written in place under JAX")


def _apply(call: StaticCall, operands: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, an operand that is the same on all devices is first said to vary.

    The gradient of saying so is the sum across those devices.
    """
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    every = frozenset().union(*varying)
    operands = [
        jax.lax.pcast(operand, tuple(every - own), to="varying") if every - own else operand
        for operand, own in zip(operands, varying, strict=True)
    ]
    return list(_differentiable(call, *operands))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(call: StaticCall, *operands: Any) -> Any:
    return CALL.bind(*operands, call=call)


def _forward(call: StaticCall, *primals: Any) -> tuple[Any, Any]:
    """What is saved must be arrays, so the names in `wrt` go as the keys of a dictionary."""
    operands = [primal.value for primal in primals]
    results = _differentiable(call, *operands)
    pairs = zip(call.operands, primals, strict=True)
    wrt = [name for name, primal in pairs if primal.perturbed and _is_continuous(primal.value)]
    if not (wrt and any(map(_is_continuous, results))):
        return results, None
    kept = backward_of(call.kernel, wrt).kept(results)
    return results, (dict.fromkeys(wrt), kept, operands)


def _backward(call: StaticCall, saved: Any, adjoints: Sequence[Any]) -> tuple[Any, ...]:
    """A complex cotangent of JAX's is the conjugate of a kernel's."""
    if saved is None:
        return (None,) * len(call.operands)
    needed, kept, operands = saved
    wrt = [name for name in call.operands if name in needed]
    backward = backward_of(call.kernel, wrt)
    seeds = [
        jax.numpy.zeros(shape, elem.dtype)
        if isinstance(adjoint, SymbolicZero) or not real(elem).is_float
        else adjoint.conj()
        for adjoint, (elem, shape) in zip(adjoints, call.on(operands).results, strict=True)
    ]
    gradient = StaticCall(backward.kernel, call.scalars, call.generics)
    found = dict(
        zip(wrt, _apply(gradient, [*backward.seeded(seeds), *kept, *operands]), strict=True)
    )
    return tuple(
        _summed_to(found[name], operand.shape).conj() if name in found else None
        for name, operand in zip(call.operands, operands, strict=True)
    )


_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _is_continuous(array: Any) -> bool:
    return real(elem_named(array.dtype.name)).is_float


def _summed_to(array: Any, shape: Shape) -> Any:
    """Undoes broadcasting."""
    padded = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(padded) if extent != array.shape[axis])
    return (array.sum(axes) if axes else array).reshape(shape)
