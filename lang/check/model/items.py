"""What an expression can stand for while it is being checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from typing import TYPE_CHECKING, Literal, TypeAlias

from klc.lang.elements import Elem
from klc.lang.ir.ops import CacheHint, Index, QualifiedName
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Cell, Lazy, Value, constant
from klc.lang.source import Span
from klc.lang.syntax import ast

if TYPE_CHECKING:
    from klc.lang.check.model.builtin import Builtin
    from klc.lang.check.model.modules import Namespace

Exact = int | Fraction | float
"""A constant at full precision. A `float` is an infinity, NaN or -0, which no fraction can be."""


class UntypedKind(Enum):
    """All that is known of the type of a constant before it is used."""

    INT = "integer"
    FLOAT = "float"


ElemKind = Elem | UntypedKind


@dataclass(frozen=True, eq=False)
class Scalar:
    """A scalar that has a type."""

    value: Value
    is_static: bool = False
    """Whether the language calls it a compile-time value. The builder folds more than that, but
    what a program may say must not depend on it."""
    is_defaulted: bool = False
    """Whether it is `f32` only by default."""
    digits: Value | None = None
    """If it comes from a `const` with no written type, the same number in `f64`."""

    @property
    def kind(self) -> Elem:
        return self.value.elem


@dataclass(frozen=True, eq=False)
class Untyped:
    """A constant that has no type yet."""

    number: Exact

    @property
    def kind(self) -> UntypedKind:
        return UntypedKind.INT if isinstance(self.number, int) else UntypedKind.FLOAT


class Palette:
    """Constants that will all take the same type."""

    def __init__(self, numbers: Iterable[Exact]) -> None:
        self.numbers = tuple(numbers)
        self.kind = (
            UntypedKind.INT if all(isinstance(n, int) for n in self.numbers) else UntypedKind.FLOAT
        )
        if self.kind is UntypedKind.FLOAT:
            self.numbers = tuple(Fraction(n) if isinstance(n, int) else n for n in self.numbers)
        self.tables: dict[tuple[Elem, bool], Buffer] = {}
        """The numbers in each type that they have taken, by a cast or without one."""


@dataclass(frozen=True, eq=False)
class PaletteEntry:
    """One of several untyped constants, chosen at run time: `TAPS[k]`, or `1 if c else 0`."""

    position: Value
    palette: Palette

    @property
    def kind(self) -> UntypedKind:
        return self.palette.kind


ScalarOperand = Scalar | Untyped | PaletteEntry


@dataclass(frozen=True, eq=False)
class Variable:
    """A scalar `var` or result. Its cell is wide, and holds only values of `elem`."""

    cell: Cell
    elem: Elem
    depth: int
    """How many parallel loops surround its declaration."""
    is_defaulted: bool = False


@dataclass(frozen=True, eq=False)
class Edge:
    """What an access mode does about an index out of range."""

    mode: Literal["padded", "clamped", "wrapped", "unchecked"]
    fill: Value | None = None


@dataclass(frozen=True, eq=False)
class View:
    """An index map into another tensor."""

    parent: Tensor
    locate: Callable[[Index], Index]
    doubtful: tuple[int, ...] = ()
    """The parent's axes on which `locate` may go out of range."""
    span: Span | None = None
    is_reshape: bool = False
    unordered: bool = False
    cache: CacheHint | None = None


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor value, or a view of memory. `origin` says where its elements come from."""

    name: str
    shape: Index
    elem: Elem
    origin: Buffer | Lazy | View | None
    """None for a list of constants, each element of which is its own row-major position."""
    palette: Palette | None = None
    """For an untyped tensor, the constants that its elements are positions in."""
    edge: Edge | None = None
    """The mode of the subscript that follows."""
    changes: bool = False
    """Whether its memory may be overwritten later, so that keeping its value takes a snapshot."""
    is_writable: bool = False
    is_atomic: bool = False
    scatters: bool = False
    """Whether two of its elements may be the same memory."""
    depth: int = 0
    """How many parallel loops surround the declaration of its memory."""
    is_defaulted: bool = False
    digits: Buffer | None = None
    """As a scalar's: the table under its views, in `f64`."""

    @property
    def kind(self) -> ElemKind:
        return self.palette.kind if self.palette else self.elem


Operand = ScalarOperand | Tensor
Callee = ast.Function | ast.Kernel


@dataclass(frozen=True, eq=False)
class Declared:
    """A function or a kernel."""

    module: Namespace = field(repr=False)
    node: Callee

    @property
    def qualified_name(self) -> QualifiedName:
        return self.module.qualified(self.node.name.name)


Item: TypeAlias = (
    "Operand | Variable | Elem | str | Declared | Builtin | Namespace | tuple[Item, ...] | None"
)
"""A type stands for itself, and so does text. None is what a call with no result gives."""


def truth(holds: bool) -> Scalar:
    return Scalar(constant(Elem.BOOL, holds), is_static=True)


def is_static(element: Operand) -> bool:
    """Whether the language calls it a compile-time scalar."""
    return isinstance(element, Untyped) or (isinstance(element, Scalar) and element.is_static)


def shape_of(item: Item) -> Index:
    return item.shape if isinstance(item, Tensor) else ()


def leaves(item: Item) -> Iterator[Item]:
    """The items inside any nest of tuples, in order."""
    if isinstance(item, tuple):
        for part in item:
            yield from leaves(part)
    else:
        yield item


def map_leaves(change: Callable[[Item], Item], item: Item) -> Item:
    if isinstance(item, tuple):
        return tuple(map_leaves(change, part) for part in item)
    return change(item)


def shaped_like(model: Item, parts: Iterable[Item]) -> Item:
    """`parts`, nested in tuples as the leaves of `model` are."""
    remaining = iter(parts)
    return map_leaves(lambda _: next(remaining), model)


def nesting(item: Item) -> Item:
    """The tuples of `item` with None for each leaf, so that two nestings can be compared."""
    return map_leaves(lambda _: None, item)


def fixed_shape(extents: Iterable[int]) -> Index:
    return tuple(map(Poly.of, extents))
