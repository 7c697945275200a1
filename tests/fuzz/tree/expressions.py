"""Expressions of a random program. Each prints as KL, and evaluates for all lanes at once.

A value has `LEAD` axes before its own: one for each index of the parallel loops around it, of
length 1 where it does not vary. Evaluation is eager and never fails. A lane that does not run gets
some value, which nothing stores.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fuzz.elements import FLOATS, cast, held
from fuzz.tree.folds import by_plane

LEAD = 6
SCALAR = (1,) * LEAD


@dataclass(frozen=True)
class Extent:
    text: str
    size: int

    def __str__(self):
        return self.text if self.text.isalnum() else f"({self.text})"

    @property
    def is_constant(self):
        return not any(letter.isalpha() for letter in self.text)


def constant(size):
    return Extent(str(size), size)


ONE = constant(1)


def sizes(shape):
    return tuple(extent.size for extent in shape)


def volume(shape):
    return math.prod(max(extent.size, 1) for extent in shape)


def listed(items):
    """One item bare, several as a tuple."""
    text = ", ".join(map(str, items))
    return text if len(items) == 1 else f"({text})"


@dataclass
class Frame:
    """The variables, and which lanes run."""

    values: dict
    mask: np.ndarray = field(default_factory=lambda: np.ones(SCALAR, bool))
    depth: int = 0
    broken: np.ndarray | bool = False
    continued: np.ndarray | bool = False

    def spread(self, names, shape):
        """A frame with a lane for each index of `shape`, within each lane of this one."""
        lanes, values = list(self.mask.shape), dict(self.values)
        for axis, (name, extent) in enumerate(zip(names, shape, strict=True), self.depth):
            lanes[axis], values[name] = extent.size, along(axis, extent.size, LEAD)
        return Frame(values, np.broadcast_to(self.mask, lanes), self.depth + len(shape))


def along(axis, size, rank):
    return np.arange(size).reshape([size if k == axis else 1 for k in range(rank)])


def with_rank(value, rank):
    """Adds axes of length 1 before the value's own, as broadcasting does."""
    return np.expand_dims(value, tuple(range(LEAD, 2 * LEAD + rank - value.ndim)))


@dataclass(frozen=True)
class Expression:
    elem: str
    shape: tuple[Extent, ...]

    def value(self, frame):
        computed = self.compute(frame)
        assert computed.dtype == held(self.elem), f"{self} gave {computed.dtype}"
        return np.broadcast_to(computed, computed.shape[:LEAD] + sizes(self.shape))


@dataclass(frozen=True)
class Name(Expression):
    name: str

    def __str__(self):
        return self.name

    def compute(self, frame):
        return frame.values[self.name]


@dataclass(frozen=True)
class Literal(Expression):
    number: int | float
    is_typed: bool = True

    def __str__(self):
        if self.elem == "bool":
            text = str(bool(self.number)).lower()
        elif self.is_typed:
            text = f"{self.elem}({self.number})"
        else:
            text = f"({self.number})" if str(self.number)[0] == "-" else str(self.number)
        return f"broadcast({text}, {listed(self.shape)})" if self.shape else text

    def compute(self, frame):
        exact = np.float64 if self.elem in FLOATS else held(self.elem)
        return cast(self.elem, np.full(SCALAR + (1,) * len(self.shape), self.number, exact))


@dataclass(frozen=True)
class Formula(Expression):
    """A function of its operands' values, each given the same rank."""

    template: str
    function: Callable
    operands: tuple[Expression, ...]
    is_confined: bool = False
    """Whether it keeps its values in a range that what is around it relies on."""

    def __str__(self):
        return self.template.format(*self.operands)

    def compute(self, frame):
        rank = max(len(each.shape) for each in (self, *self.operands))
        return self.function(*(with_rank(each.value(frame), rank) for each in self.operands))


@dataclass(frozen=True)
class Rearranged(Formula):
    """A function that sees each operand at its own rank."""

    def compute(self, frame):
        return self.function(*(each.value(frame) for each in self.operands))


@dataclass(frozen=True)
class PlaneOperation(Formula):
    """A function of one plane of each operand."""

    def compute(self, frame):
        lanes, axis = frame.mask.shape, frame.depth - 1
        operands = [np.broadcast_to(each.value(frame), lanes) for each in self.operands]
        result = by_plane(self.function, *(np.moveaxis(each, axis, -1) for each in operands))
        return np.moveaxis(result, -1, axis)


@dataclass(frozen=True)
class Comprehension(Expression):
    indices: tuple[str, ...]
    body: Expression

    def __str__(self):
        return f"[{self.body} for {listed(self.indices)} in {listed(self.shape)}]"

    def compute(self, frame):
        inner, rank = frame.spread(self.indices, self.shape), len(self.shape)
        value = with_rank(self.body.value(inner), rank)
        for axis in range(rank):
            value = value.swapaxes(frame.depth + axis, LEAD + axis)
        return value


@dataclass(frozen=True)
class Slice:
    start: Expression
    extent: Extent
    step: int = 1
    spelling: str | None = None

    @property
    def shape(self):
        return (self.extent,)

    def __str__(self):
        stop = f"{self.start} + {self.step} * {self.extent}"
        return self.spelling or f"{self.start} : {stop} : {self.step}".removesuffix(" : 1")

    def value(self, frame):
        return self.start.value(frame)[..., None] + self.step * np.arange(self.extent.size)


def whole(extent):
    return Slice(Literal("i64", (), 0, False), extent, 1, ":")


@dataclass(frozen=True)
class Subscript(Expression):
    base: Expression
    parts: tuple[Expression | Slice, ...]
    mode: str = "{}"

    def __str__(self):
        parts = ", ".join(map(str, self.parts))
        if self.mode == "{}" and set(parts) <= set(":, "):
            return str(self.base)
        return f"{self.mode.format(self.base)}[{parts}]"

    def locate(self, frame, array):
        """An index into `array` for each axis, forced into range, and whether it was in range."""
        rank = len(self.shape)
        index = [along(axis, size, LEAD + rank) for axis, size in enumerate(array.shape[:LEAD])]
        before, inside = 0, np.ones(SCALAR + (1,) * rank, bool)
        for part, extent in zip(self.parts, self.base.shape, strict=True):
            at = part.value(frame)
            before += len(part.shape)
            at = with_rank(at, before)[(..., *[None] * (rank - before))]
            at = np.minimum(at, 2**63 - 1).astype(int) if at.dtype == np.uint64 else at.astype(int)
            at = at % max(extent.size, 1) if self.mode == WRAPPED else at
            inside = inside & (at >= 0) & (at < extent.size)
            index.append(np.clip(at, 0, extent.size - 1))
        return tuple(index), inside

    def compute(self, frame):
        array = self.base.value(frame)
        index, inside = self.locate(frame, array)
        is_empty = 0 in sizes(self.base.shape)
        found = np.zeros(inside.shape, array.dtype) if is_empty else array[index]
        return np.where(inside, found, array.dtype.type(1)) if self.mode == PADDED else found


PADDED = "padded({0}, {0.elem}(1))"
CLAMPED = "clamped({})"
WRAPPED = "wrapped({})"
