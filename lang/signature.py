"""What a caller must know of a kernel, before any generic is chosen."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from klc.lang.elements import Elem, Number, plain, real, wide
from klc.lang.formula import Formula, names_in

EXTENT_LIMIT = 1 << 48
"""Every dimension is below this, so that sums of subscripts cannot overflow."""

CONSTANT_BITS = 8192
"""The most that an untyped constant may have, a `const` generic included."""

GenericChoice = Elem | Number | str
"""Text names a function, as the kernel's file would."""

Generics = Mapping[str, GenericChoice]
"""A choice for each generic of a kernel, and `PRESENT` or `ABSENT` for each optional tensor."""

PRESENT, ABSENT = "given", "None"


@dataclass(frozen=True)
class TypeGeneric:
    name: str
    allowed: tuple[Elem, ...]


@dataclass(frozen=True)
class ConstGeneric:
    name: str
    default: Number | None


@dataclass(frozen=True)
class FunctionGeneric:
    name: str
    default: str | None


GenericDeclaration = TypeGeneric | ConstGeneric | FunctionGeneric


@dataclass(frozen=True)
class GenericElem:
    """`T`, `wide(T)` or `real(T)`, or one of those as the element of `atomic[...]`."""

    name: str
    wide: bool = False
    atomic: bool = False
    real: bool = False

    def __str__(self) -> str:
        inner = f"real({self.name})" if self.real else self.name
        return f"wide({inner})" if self.wide else inner


@dataclass(frozen=True)
class Term:
    """An extent or a condition, over dimensions, scalar parameters and `const` generics."""

    formula: Formula
    text: str
    """As the source spells it."""


class NamedAxis(NamedTuple):
    """An axis that a tensor declares. `position` counts from the first after any batch."""

    tensor: str
    position: int
    term: Term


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
    optional: bool = False
    """Whether it is a tensor that a call may leave out."""

    @property
    def is_required(self) -> bool:
        return self.default is None and not self.optional

    @property
    def axes(self) -> list[NamedAxis]:
        return [NamedAxis(self.name, *pair) for pair in enumerate(self.shape or ())]

    @property
    def shape_text(self) -> str:
        """Its shape as the source spells it."""
        batch = [f"*{self.batch}"] if self.batch else []
        return f"[{', '.join([*batch, *(term.text for term in self.shape or ())])}]"


# The steps of a binding plan. They start from the numbers passed, and shapes of the right rank.
# They are not dataclasses, each of which adds half a millisecond to every start.


class BroadcastBatch(NamedTuple):
    """Broadcasts the leading axes of `tensors`, and binds the batch to the product of the result.

    A `mut` tensor must not stretch, and the product must be below `EXTENT_LIMIT`.
    """

    batch: str
    tensors: tuple[str, ...]


class SolveFor(NamedTuple):
    """Binds `name` so that `slope * name + offset` is the axis's extent.

    That must have a whole solution, and for a dimension one from 0 up to `EXTENT_LIMIT`. The step
    does nothing if `name` has a value, if another name of the axis has none, or if the slope is 0.
    """

    name: str
    axis: NamedAxis
    slope: Formula
    offset: Formula


class TakeDefault(NamedTuple):
    """Binds `name` if it has no value yet. Where `value` is None, that refuses the call."""

    name: str
    value: Number | None


class CheckExtent(NamedTuple):
    """The axis of a parameter must have the extent that its term gives."""

    axis: NamedAxis


class CheckRequirement(NamedTuple):
    """The condition must be true."""

    term: Term


class ComputeExtent(NamedTuple):
    """The axis of a result has the extent that its term gives, from 0 up to `EXTENT_LIMIT`."""

    axis: NamedAxis


BindingStep = (
    BroadcastBatch | SolveFor | TakeDefault | CheckExtent | CheckRequirement | ComputeExtent
)


@dataclass(frozen=True)
class Signature:
    name: str
    generics: tuple[GenericDeclaration, ...]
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
    plan: tuple[BindingStep, ...] = ()
    """How a call is bound and checked, in order. Every kind of caller follows it."""

    @cached_property
    def tensors(self) -> dict[str, Parameter]:
        """The tensor parameters and then the results, by name."""
        return {p.name: p for p in self.parameters + self.results if p.shape is not None}

    @cached_property
    def names_checked(self) -> set[str]:
        """The names that some shape or `requires` depends on."""
        terms = [axis.term for tensor in self.tensors.values() for axis in tensor.axes]
        return {name for term in (*terms, *self.requires) for name in names_in(term.formula)}

    def presence(self, given: Container[str]) -> dict[str, str]:
        """The choice for each optional tensor, in a call that has the `given` parameters."""
        optional = (each.name for each in self.parameters if each.optional)
        return {name: PRESENT if name in given else ABSENT for name in optional}

    def is_written(self, tensor: Parameter) -> bool:
        return tensor.mutable or tensor in self.results


def concrete(elem: Elem | GenericElem, generics: Generics) -> Elem:
    """The type that the caller sees, which is never atomic."""
    if isinstance(elem, Elem):
        return plain(elem)
    chosen = generics[elem.name]
    assert isinstance(chosen, Elem)
    chosen = real(chosen) if elem.real else chosen
    return wide(chosen) if elem.wide else chosen


def gradient_key(kernel: str, wrt: Iterable[str]) -> str:
    """The name of a gradient that no source declares. With no `wrt`, it is the default one."""
    return f"{kernel}.gradient({', '.join(wrt)})"


def split_gradient_key(key: str) -> tuple[str, list[str]]:
    kernel, _, wrt = key.removesuffix(")").rpartition(".gradient(")
    return kernel, wrt.split(", ") if wrt else []


def numbers_in(generics: Generics) -> dict[str, Number]:
    """The values of the `const` generics."""
    return {name: value for name, value in generics.items() if not isinstance(value, Elem | str)}
