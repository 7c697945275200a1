"""Reads `FILE [KERNEL] name=VALUE...` into a kernel and its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from klc.cli.errors import DataError, UsageError
from klc.cli.options import assignments, generics_from, kernel_named, listed
from klc.cli.values import Value, parse_value
from klc.lang.elements import Elem, Number, plain, wide
from klc.lang.signature import GenericElem, Parameter, Signature, TypeGeneric
from klc.runtime.errors import argument_error
from klc.runtime.unit import Unit, open_unit

PREFERENCE = (Elem.F32, Elem.U16, Elem.U8, Elem.I64, Elem.BOOL)
"""Where the values of one generic suit different types, the first of those here wins."""


@dataclass(frozen=True)
class Call:
    unit: Unit
    signature: Signature
    texts: Mapping[str, str]
    """Each given parameter's `VALUE`, not yet read."""
    generics: Mapping[str, Elem | Number]

    @classmethod
    def parse(
        cls,
        file: Path,
        words: Sequence[str] | None,
        defines: Sequence[str] | None,
        includes: Sequence[Path] | None,
    ) -> Call:
        words = list(words or ())
        name = words.pop(0) if words and words[0].isidentifier() else None
        texts = assignments(words, "name=VALUE")
        unit = open_unit(file, includes or ())
        signature = kernel_named(name or _only_kernel(unit, file), unit.signatures, file)

        # As in Python, a generic may also stand among the arguments.
        named = [f"{g.name}={texts.pop(g.name)}" for g in signature.generics if g.name in texts]
        generics = generics_from(assignments([*named, *(defines or ())], "NAME=VALUE"), [signature])
        for unknown in texts.keys() - {parameter.name for parameter in signature.parameters}:
            raise argument_error(signature, f"there is no parameter `{unknown}`")
        return cls(unit, signature, texts, generics)

    def arguments(self, seed: int) -> dict[str, object]:
        """Arrays, numbers and generics by name. Whether they fit is left to the kernel's call."""
        given = [p for p in self.signature.parameters if p.name in self.texts]
        values: dict[Parameter, Value] = {}
        for parameter in given:
            with self._blaming(parameter):
                values[parameter] = parse_value(self.texts[parameter.name], parameter, seed)

        generics = dict(self.generics)
        for generic in self.signature.generics:
            if isinstance(generic, TypeGeneric) and (elem := _inferred(generic, values)):
                generics.setdefault(generic.name, elem)

        arguments: dict[str, object] = dict(generics)
        for parameter, value in values.items():
            with self._blaming(parameter):
                array = np.asarray(value.array(_elem_of(parameter, generics) or value.elem))
            is_number = parameter.shape is None and not array.ndim
            arguments[parameter.name] = array.item() if is_number else np.require(array, None, "W")
        return arguments

    @contextmanager
    def _blaming(self, parameter: Parameter) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise argument_error(self.signature, f"`{parameter.name}`: {error}") from None


def _only_kernel(unit: Unit, file: Path) -> str:
    if not unit.signatures:
        raise DataError(f"{file} has no kernel")
    if len(unit.signatures) > 1:
        raise UsageError(f"name a kernel after {file}: {listed(unit.signatures)}")
    return next(iter(unit.signatures))


def _inferred(generic: TypeGeneric, values: Mapping[Parameter, Value]) -> Elem | None:
    """The type of a file that has one, or else what suits the literals. None leaves it open."""
    bound = [
        (parameter.elem, value)
        for parameter, value in values.items()
        if isinstance(parameter.elem, GenericElem) and parameter.elem.name == generic.name
    ]
    # An array of `wide(T)` tells less about `T`, so it speaks last.
    for _, value in sorted(bound, key=lambda pair: pair[0].wide):
        if value.is_fixed:
            return value.elem if value.elem in generic.allowed else None
    suited = sorted({value.elem for _, value in bound}, key=PREFERENCE.index)
    choices = (*suited, Elem.F32, Elem.I64, *generic.allowed)
    return next(elem for elem in choices if elem in generic.allowed) if bound else None


def _elem_of(parameter: Parameter, generics: Mapping[str, Elem | Number]) -> Elem | None:
    if isinstance(parameter.elem, Elem):
        return plain(parameter.elem)
    elem = generics.get(parameter.elem.name)
    if not isinstance(elem, Elem):
        return None
    return wide(elem) if parameter.elem.wide else plain(elem)
