"""The things that operations name: values, cells, buffers and lazy tensors.

Each is equal only to itself. Constants are interned, so that holds for them too.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from klc.lang.elements import Elem, Number, exact_key
from klc.lang.source import Span

if TYPE_CHECKING:
    from klc.lang.ir.ops import Compute
    from klc.lang.ir.poly import Poly

ages = itertools.count()
"""Numbers things as they are made, which gives them a canonical order and says nothing of scope.

A definition mentions only what is older than itself.
"""


class Value:
    """An immutable scalar. In lane IR it may be a vector of `lanes` scalars."""

    __slots__ = (
        "__weakref__",
        "age",
        "constant",
        "definition",
        "elem",
        "lanes",
        "name",
        "poly",
        "site",
        "spelling",
    )

    def __init__(self, elem: Elem, name: str = "", lanes: int = 1) -> None:
        self.elem = elem
        self.name = name
        self.spelling = ""
        """The expression that computed it, which messages quote if it has no name."""
        self.site: Span | None = None
        """Where the source computes it, if a later stage may have to refuse it."""
        self.lanes = lanes
        self.age = next(ages)
        self.constant: Number | None = None
        self.definition: Compute | None = None
        self.poly: Poly | None = None
        """For an `i64`, a polynomial that it equals, modulo 2^64. Read it with `Poly.of`."""

    def __repr__(self) -> str:
        return f"%{self.name}{self.age}" if self.constant is None else repr(self.constant)


class Dimension(Value):
    """An extent that the call binds: at least 0 and below `EXTENT_LIMIT`."""

    __slots__ = ()

    def __init__(self, name: str) -> None:
        super().__init__(Elem.I64, name)


_constants: WeakValueDictionary[tuple[Elem, Hashable], Value] = WeakValueDictionary()


def constant(elem: Elem, number: Number) -> Value:
    """The scalar `number`, cast to `elem`. It needs no operation to define it."""
    number = elem.constant(number)
    fresh = Value(elem)
    fresh.constant = number
    return _constants.setdefault((elem, exact_key(number)), fresh)


TRUE = constant(Elem.BOOL, True)
FALSE = constant(Elem.BOOL, False)


@dataclass(frozen=True, eq=False)
class Cell:
    """A mutable scalar, or in lane IR a mutable vector."""

    elem: Elem
    name: str = ""
    lanes: int = 1


class Role(Enum):
    """Where a buffer comes from."""

    INPUT = "input"
    MUTABLE = "mut"
    RESULT = "result"
    LOCAL = "local"
    """Made by `Allocate`."""
    TABLE = "table"
    """Constant `contents`. It needs no operation to define it."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """A tensor in memory. Its element is never atomic: operations are. No two overlap."""

    name: str
    elem: Elem
    shape: tuple[Poly, ...]
    role: Role
    span: Span
    batch: Dimension | None = None
    """For a parameter or result whose shape starts with `*B`, that `B`."""
    contents: tuple[Number, ...] = ()
    """A table's elements, in row-major order."""
    holds_parts: bool = False
    """Whether its last axis is the two parts of a complex element, which lie side by side."""

    @property
    def is_read_only(self) -> bool:
        return self.role in (Role.INPUT, Role.TABLE)


@dataclass(frozen=True, eq=False)
class Lazy:
    """A tensor that `Generate` defines by its elements."""

    name: str
    elem: Elem
    shape: tuple[Poly, ...]
