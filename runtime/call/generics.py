"""Chooses the generics of a call from what was passed."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from klc.lang.elements import ELEMS, Elem, Number, plain
from klc.lang.signature import (
    CONSTANT_BITS,
    ConstGeneric,
    FunctionGeneric,
    GenericChoice,
    GenericElem,
    Generics,
    Signature,
    TypeGeneric,
    concrete,
)
from klc.runtime.arrays.numpy import number_from
from klc.runtime.arrays.view import ELEMS_BY_DTYPE_NAME
from klc.runtime.errors import Misfit, shown, text_of

_FOR_FLOATS = (Elem.F32, Elem.F64, Elem.F16, Elem.BF16)
_FOR_INTEGERS = (Elem.I64, Elem.I32, Elem.U64, Elem.U32, *_FOR_FLOATS)


def given_generics(signature: Signature, given: Mapping[str, object]) -> dict[str, GenericChoice]:
    """Those of the kernel's generics that `given` names, checked, and every function."""
    chosen: dict[str, GenericChoice] = {}
    for generic in signature.generics:
        value = given.get(generic.name)
        if isinstance(generic, FunctionGeneric):
            chosen[generic.name] = _function_name(generic, value)
        elif value is None:
            continue
        elif isinstance(generic, ConstGeneric):
            chosen[generic.name] = _constant(generic, value)
        else:
            chosen[generic.name] = _allowed_type(generic, value)
    return chosen


def choose_types(
    signature: Signature,
    given: Generics,
    arrays: Mapping[str, Elem],
    literals: Mapping[str, Sequence[Number]],
    hints: Mapping[str, Elem],
) -> dict[str, Elem]:
    """A type for each type generic. Refuses an array whose elements then do not fit.

    Arrays decide. Failing those, the `hints` of NumPy scalars do, and then the kind of literal.
    """
    tensors = signature.parameters + signature.results
    for tensor in tensors:
        if isinstance(tensor.elem, Elem) and tensor.name in arrays:
            _narrowed([plain(tensor.elem)], tensor.name, arrays[tensor.name], tensor.elem, "")

    types = {}
    for generic in signature.generics:
        if not isinstance(generic, TypeGeneric):
            continue
        uses = {
            tensor.name: tensor.elem
            for tensor in tensors
            if isinstance(tensor.elem, GenericElem) and tensor.elem.name == generic.name
        }
        named = given.get(generic.name)
        choices = [named] if isinstance(named, Elem) else list(generic.allowed)
        reason = f", as {generic.name} = {named} was passed" if named else ""
        for name in uses:
            if name in arrays:
                choices = _narrowed(choices, name, arrays[name], uses[name], reason)
                reason = reason or f", to match `{name}`"
        seen = [(arrays.get(name) or hints.get(name)) for name in uses]
        numbers = [number for name in uses for number in literals.get(name, ())]
        preferred = (*filter(None, seen), *_suited_to(numbers), *choices)
        types[generic.name] = next(elem for elem in preferred if elem in choices)
    return types


def scalar_types(values: Mapping[str, object]) -> dict[str, Elem]:
    """The types of those that are NumPy scalars."""
    return {
        name: ELEMS_BY_DTYPE_NAME[value.dtype.name]
        for name, value in values.items()
        if isinstance(value, np.generic) and value.dtype.name in ELEMS_BY_DTYPE_NAME
    }


def _constant(generic: ConstGeneric, given: object) -> Number:
    number = number_from(given)
    if number is None or type(number) is complex:
        expected = "a number" if number is None else "real"
        raise Misfit(f"`{generic.name}` must be {expected}, but got {shown(given)}")
    if isinstance(number, int) and number.bit_length() > CONSTANT_BITS:
        raise Misfit(
            f"`{generic.name}` is {shown(number)}, and a constant may have {CONSTANT_BITS}"
        )
    return number


def _allowed_type(generic: TypeGeneric, given: object) -> Elem:
    elem = _elem_from(given)
    if elem is None or elem not in generic.allowed:
        raise Misfit(f"`{generic.name}` must be {_either(generic.allowed)}, but got {shown(given)}")
    return elem


def _function_name(generic: FunctionGeneric, given: object) -> str:
    name = generic.default if given is None else given
    if name is None:
        raise Misfit(f"`{generic.name}` has no default; give it the name of a function")
    if not (isinstance(name, str) and re.fullmatch(r"(?a)(?!\d)\w+(\.\w+)?", name)):
        raise Misfit(
            f'`{generic.name}` must be the name of a function, such as "tanh" or "nn.silu", '
            f"but got {shown(given)}"
        )
    return name


def _narrowed(
    choices: list[Elem], name: str, got: Elem, declared: Elem | GenericElem, reason: str
) -> list[Elem]:
    """Those of `choices` under which the array `name` is right to hold `got`."""
    generic = declared.name if isinstance(declared, GenericElem) else ""
    stored = {elem: concrete(declared, {generic: elem}) for elem in choices}
    if got not in stored.values():
        raise Misfit(
            f"`{name}` must hold {_either(list(dict.fromkeys(stored.values())))}{reason}, "
            f"but holds {got}; arrays are never converted"
        )
    return [elem for elem in choices if stored[elem] is got]


def _suited_to(numbers: Sequence[Number]) -> tuple[Elem, ...]:
    if any(type(number) is complex for number in numbers):
        return Elem.C64, Elem.C128
    if not numbers or any(isinstance(number, float) for number in numbers):
        return (*_FOR_FLOATS, *_FOR_INTEGERS)
    if all(isinstance(number, bool) for number in numbers):
        return (Elem.BOOL, *_FOR_INTEGERS)
    return _FOR_INTEGERS


def _elem_from(value: object) -> Elem | None:
    """An `Elem`, its spelling, or a framework's dtype."""
    if isinstance(value, type):
        value = value.__name__
    text = text_of(value)
    return ELEMS.get(text) or ELEMS_BY_DTYPE_NAME.get(text.removeprefix("torch."))


def _either(elems: Sequence[Elem]) -> str:
    *others, last = map(str, elems)
    return f"{', '.join(others)} or {last}" if others else last
