"""What a caller must know of a kernel, before any generic is chosen."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from klc.lang.elements import Elem, Number, plain, wide
from klc.lang.formula import Formula

EXTENT_LIMIT = 1 << 48
"""Every dimension is below this, so that sums of subscripts cannot overflow."""

Generics = Mapping[str, Elem | Number]
"""A choice for each generic of a kernel."""


@dataclass(frozen=True)
class TypeGeneric:
    name: str
    allowed: tuple[Elem, ...]


@dataclass(frozen=True)
class ConstGeneric:
    name: str
    default: Number | None


@dataclass(frozen=True)
class GenericElem:
    """`T`, or `wide(T)`, or either as the element of `atomic[...]`."""

    name: str
    wide: bool = False
    atomic: bool = False


@dataclass(frozen=True)
class Term:
    """An extent or a condition, over dimensions, scalar parameters and `const` generics."""

    formula: Formula
    text: str
    """As the source spells it."""


@dataclass(frozen=True)
class Parameter:
    """A parameter or a result. A scalar result is passed as a tensor with no axes."""

    name: str
    elem: Elem | GenericElem
    shape: tuple[Term, ...] | None
    """The axes after the batch, or None for a scalar parameter."""
    batch: str | None = None
    """`B`, if the shape starts with `*B`."""
    mutable: bool = False
    default: Number | None = None


@dataclass(frozen=True)
class Signature:
    name: str
    generics: tuple[TypeGeneric | ConstGeneric, ...]
    parameters: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    dimensions: tuple[str, ...]
    """The names that parameters' shapes bind, batches included, in the order they appear."""
    requires: tuple[Term, ...]
    text: str
    """The declaration up to its body, on one line."""
    doc: str
    file: str
    line: int


def concrete(elem: Elem | GenericElem, generics: Generics) -> Elem:
    """The type that the caller sees, which is never atomic."""
    if isinstance(elem, Elem):
        return plain(elem)
    chosen = generics[elem.name]
    assert isinstance(chosen, Elem)
    return wide(chosen) if elem.wide else chosen
