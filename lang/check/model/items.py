"""What an expression can stand for while it is being checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from fractions import Fraction
from typing import TYPE_CHECKING, Literal, TypeAlias, TypeVar

from klc.lang.elements import Elem
from klc.lang.ir.ops import CacheHint, Index, QualifiedName
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Cell, Lazy, Value, constant
from klc.lang.source import Span
from klc.lang.syntax import ast

if TYPE_CHECKING:
    from klc.lang.check.model.builtin import Builtin
    from klc.lang.check.model.context import Binding
    from klc.lang.check.model.modules import Namespace

_Part = TypeVar("_Part", covariant=True)

ExactReal = int | Fraction | float
"""A constant at full precision. A `float` is an infinity, NaN or -0, which no fraction can be."""


@dataclass(frozen=True)
class ExactComplex:
    """Neither part is an `int`."""

    re: ExactReal
    im: ExactReal

    @staticmethod
    def of(number: Exact) -> ExactComplex:
        if isinstance(number, ExactComplex):
            return number
        return ExactComplex(Fraction(number) if isinstance(number, int) else number, Fraction())


Exact = ExactReal | ExactComplex


class UntypedKind(Enum):
    """All that is known of the type of a constant before it is used."""

    INT = "integer"
    FLOAT = "float"
    COMPLEX = "complex"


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
        if isinstance(self.number, ExactComplex):
            return UntypedKind.COMPLEX
        return UntypedKind.INT if isinstance(self.number, int) else UntypedKind.FLOAT


class Palette:
    """Constants that will all take the same type."""

    def __init__(self, numbers: Iterable[Exact]) -> None:
        self.numbers = tuple(numbers)
        self.kind = (
            UntypedKind.INT if all(isinstance(n, int) for n in self.numbers) else UntypedKind.FLOAT
        )
        if any(isinstance(n, ExactComplex) for n in self.numbers):
            self.kind, self.numbers = UntypedKind.COMPLEX, tuple(map(ExactComplex.of, self.numbers))
        elif self.kind is UntypedKind.FLOAT:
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
    is_unset: bool = False
    """Whether a `var` that starts as it need not be filled."""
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
class Closure:
    """What a function that is declared in a body has from around it."""

    bindings: Mapping[str, Binding]
    default_float: Elem


@dataclass(frozen=True, eq=False)
class Declared:
    """A function or a kernel."""

    module: Namespace = field(repr=False)
    node: Callee
    closure: Closure | None = field(default=None, repr=False)

    @property
    def qualified_name(self) -> QualifiedName:
        name = self.node.name
        return self.module.qualified(
            f"{name.name}@{name.span.start}" if self.closure else name.name
        )


@dataclass(frozen=True)
class NamedType:
    """A `type` that is no element, so that an expression can do nothing with it."""

    name: str

    @property
    def description(self) -> str:
        return f"the type `{self.name}`"


class Record(tuple[_Part, ...]):
    """The fields of a `struct`, or their types. It equals no plain tuple, and no other record."""

    struct: ast.Struct

    def __new__(cls, struct: ast.Struct, fields: Iterable[_Part]) -> Record[_Part]:
        record = super().__new__(cls, fields)
        record.struct = struct
        return record

    @property
    def names(self) -> list[str]:
        return [each.name.name for each in self.struct.fields.items]

    def __eq__(self, other: object) -> bool:
        return struct_of(other) is self.struct and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def struct_of(model: object) -> ast.Struct | None:
    """That of a record, of its type or of its literal."""
    return model.struct if isinstance(model, Record | ast.RecordType | ast.RecordLiteral) else None


def grouped_like(model: object, parts: Iterable[_Part]) -> tuple[_Part, ...]:
    """A record if `model` belongs to a `struct`, and else a tuple."""
    struct = struct_of(model)
    return Record(struct, parts) if struct else tuple(parts)


Item: TypeAlias = (
    "Operand | Variable | Elem | NamedType | str | Declared | Builtin | Namespace"
    " | tuple[Item, ...] | None"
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
        return grouped_like(item, (map_leaves(change, part) for part in item))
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
