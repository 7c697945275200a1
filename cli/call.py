"""Reads `FILE [KERNEL] name=VALUE...` into a kernel and its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from klc.cli.data.values import ParsedValue, parse_value
from klc.cli.errors import DataError, UsageError
from klc.cli.options import assignments, generics_from, kernel_named
from klc.lang.elements import Elem
from klc.lang.phrases import listed
from klc.lang.signature import Generics, Parameter, Signature, concrete
from klc.runtime.call.generics import choose_types
from klc.runtime.code.unit import Unit, open_unit
from klc.runtime.errors import Misfit, argument_error


@dataclass(frozen=True)
class CommandCall:
    unit: Unit
    signature: Signature
    texts: Mapping[str, str]
    """Each given parameter's `VALUE`, not yet read."""
    generics: Generics

    @classmethod
    def parse(
        cls,
        file: Path,
        words: Sequence[str] | None,
        defines: Sequence[str] | None,
        includes: Sequence[Path] | None,
    ) -> CommandCall:
        words = list(words or ())
        name = words.pop(0) if words and words[0].isidentifier() else None
        texts = assignments(words, "name=VALUE")
        unit = open_unit(file, includes or ())
        signature = kernel_named(name or _usual_kernel(unit, file), unit.signatures, file)

        # As in Python, a generic may also stand among the arguments.
        named = [f"{g.name}={texts.pop(g.name)}" for g in signature.generics if g.name in texts]
        generics = generics_from(assignments([*named, *(defines or ())], "NAME=VALUE"), [signature])
        known = {parameter.name for parameter in signature.parameters}
        if unknown := [given for given in texts if given not in known]:
            raise argument_error(signature, f"there is no parameter `{unknown[0]}`")
        return cls(unit, signature, texts, generics)

    def arguments(self, seed: int) -> dict[str, object]:
        """Arrays, numbers and generics by name. Whether they fit is left to the kernel's call."""
        given = [p for p in self.signature.parameters if p.name in self.texts]
        values: dict[Parameter, ParsedValue] = {}
        for parameter in given:
            with self._blaming(parameter):
                values[parameter] = parse_value(self.texts[parameter.name], parameter, seed)

        generics = {**self.generics, **self._types(values)}
        arguments: dict[str, object] = dict(generics)
        for parameter, value in values.items():
            with self._blaming(parameter):
                array = np.asarray(value.array(concrete(parameter.elem, generics)))
            is_number = parameter.shape is None and not array.ndim
            arguments[parameter.name] = array.item() if is_number else np.require(array, None, "W")
        return arguments

    def results(self, returned: Any) -> dict[str, Any]:
        """By name, from what the kernel returned: nothing, one result, or a tuple of several."""
        names = [result.name for result in self.signature.results]
        if len(names) == 1:
            return {names[0]: returned}
        return dict(zip(names, returned or (), strict=True))

    def _types(self, values: Mapping[Parameter, ParsedValue]) -> dict[str, Elem]:
        """Chooses as a call from Python would. A picture's type is only a hint."""

        def elems(origin: str) -> dict[str, Elem]:
            return {p.name: value.elem for p, value in values.items() if value.origin == origin}

        literals = {name: [elem.constant(0)] for name, elem in elems("numbers").items()}
        try:
            return choose_types(
                self.signature, self.generics, elems("array"), literals, elems("picture")
            )
        except Misfit as fault:
            raise argument_error(self.signature, fault) from None

    @contextmanager
    def _blaming(self, parameter: Parameter) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise argument_error(self.signature, f"`{parameter.name}`: {error}") from None


def _usual_kernel(unit: Unit, file: Path) -> str:
    """The one that the file is named after, or the only one."""
    if file.stem in unit.signatures:
        return file.stem
    if not unit.signatures:
        raise DataError(f"{file} has no kernel")
    if len(unit.signatures) > 1:
        raise UsageError(f"name a kernel after {file}: {listed(unit.signatures, 'or')}")
    return next(iter(unit.signatures))
