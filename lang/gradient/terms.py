"""Terms of a tensor's adjoint, and the two ways to add them up: gathering and scattering."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from klc.lang.elements import Elem, wide
from klc.lang.gradient.inversion import Inverse, invert
from klc.lang.gradient.writing import add_in_place, as_index, loops, plus, tabulate, zero
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import (
    Access,
    Accumulate,
    Atomic,
    Block,
    Element,
    Index,
    Load,
    Opcode,
    Operator,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import defined_in, operands, state, walk
from klc.lang.ir.values import TRUE, Buffer, Dimension, Lazy, Value
from klc.lang.source import Span


@dataclass(frozen=True)
class Level:
    """A loop or a branch around a read, with the code in it that the read's term needs."""

    axes: Mapping[Value, Poly] = field(default_factory=dict)
    guard: Value = TRUE
    body: Block = ()


@dataclass(frozen=True)
class Factors:
    """What an `Accumulate` needs in order to say that it sums products."""

    operator: Operator
    values: tuple[Value, Value]


@dataclass(frozen=True)
class AdjointTerm:
    """At each point of `levels`, outermost first, `adjoint[index] += value`.

    Its code is a template, to be copied where it is used. It reads nothing that changes later.
    """

    index: Index
    value: Value
    span: Span
    levels: tuple[Level, ...] = ()
    factors: Factors | None = None

    @staticmethod
    def reading(
        source: Buffer | Lazy, axes: Sequence[Value], index: Index, span: Span
    ) -> AdjointTerm:
        """Adds each `source[axes]` at `index`."""
        kind = Load if isinstance(source, Buffer) else Element
        read = kind(Value(source.elem), source, as_index(axes), Access(span))  # type: ignore[arg-type]
        level = Level(dict(zip(axes, source.shape, strict=True)), body=(read,))
        return AdjointTerm(index, read.result, span, (level,))

    @staticmethod
    def whole(source: Buffer | Lazy, span: Span) -> AdjointTerm:
        axes = _fresh_axes(source.shape)
        return AdjointTerm.reading(source, axes, as_index(axes), span)

    @cached_property
    def axes(self) -> dict[Value, Poly]:
        return {axis: extent for level in self.levels for axis, extent in level.axes.items()}

    @cached_property
    def computed(self) -> set[Value]:
        return defined_in(tuple(op for level in self.levels for op in level.body))

    def varies(self, poly: Poly) -> bool:
        return any(value in self.axes or value in self.computed for value in poly.values())

    def spans(self, axis: int) -> bool:
        """Whether it sweeps along an axis of the tensor, and so likely covers most of it."""
        values = [each for each in self.index[axis].values() if not isinstance(each, Dimension)]
        return bool(values) and all(value in self.axes for value in values)

    def needs(self) -> Iterator[object]:
        """The values, cells and tensors that it mentions."""
        yield self.value
        yield from self.factors.values if self.factors else ()
        for poly in (*self.index, *self.axes.values()):
            yield from poly.values()
        for level in self.levels:
            yield level.guard
            for op in walk(level.body):
                yield from (*operands(op), *state(op))

    def inside(self, level: Level) -> AdjointTerm:
        return replace(self, levels=(level, *self.levels))

    def inverse(self, shape: Index, facts: Facts, element: Index | None = None) -> Inverse:
        element = as_index(_fresh_axes(shape)) if element is None else element
        return invert(self.index, element, shape, self.axes, self.computed, facts)


def _fresh_axes(shape: Sequence[object]) -> tuple[Value, ...]:
    return tuple(Value(Elem.I64, "i") for _ in shape)


def widened(builder: Builder, source: Buffer, span: Span) -> AdjointTerm:
    """The term that adds all of `source` as it is now, in the type that adjoints are kept in."""
    elem = wide(source.elem)

    def element(index: Index) -> Value:
        return builder.cast(builder.load(source, index, Access(span)), elem)

    if not source.shape:
        return AdjointTerm((), element(()), span)
    return AdjointTerm.whole(
        tabulate(builder, source.name, elem, source.shape, element, span), span
    )


def gather(
    builder: Builder, terms: Iterable[AdjointTerm], element: Index, shape: Index, elem: Elem
) -> Value:
    """The sum of what `terms` add to one element."""
    total = zero(elem)
    for term in terms:
        total = plus(builder, total, _gather_one(builder, term, element, shape))
    return total


def _gather_one(builder: Builder, term: AdjointTerm, element: Index, shape: Index) -> Value:
    solved, elem = term.inverse(shape, builder.facts, element).solved, term.value.elem
    cell = builder.declare(zero(elem))

    def take(copier: Rewriter) -> None:
        value = copier.mapped(term.value)
        if len(solved) == len(term.axes):
            builder.set(cell, value)
        elif term.factors:
            factors = copier.mapped(term.factors.values)
            builder.emit(Accumulate(term.factors.operator, (cell,), (value,), term.span, factors))
        else:
            builder.emit(Accumulate(builtin(Opcode.ADD, elem), (cell,), (value,), term.span))

    _Unfolding(builder, term, take, solved, list(zip(term.index, element, strict=True))).run()
    return builder.get(cell)


def at_each_point(
    builder: Builder, term: AdjointTerm, act: Callable[[Rewriter], None], in_order: bool = False
) -> None:
    """Writes the term's loops. `act` writes their body, given what maps the term's values."""
    _Unfolding(builder, term, act, in_order=in_order).run()


def scatter(
    builder: Builder,
    term: AdjointTerm,
    buffer: Buffer,
    atomically: bool = False,
    in_order: bool = False,
) -> None:
    """Adds the term to `buffer`. With neither option, no two of its points may meet."""

    def add(copier: Rewriter) -> None:
        index, value = copier.mapped(term.index), copier.mapped(term.value)

        def update() -> None:
            if atomically:
                old, access = Value(value.elem), Access(term.span)
                builder.emit(Atomic(old, "add", buffer, index, (value,), access))
            else:
                add_in_place(builder, buffer, index, value, term.span)

        # A read that nothing needed may have been out of range.
        builder.branch(builder.is_inside(index, buffer.shape), update)

    at_each_point(builder, term, add, in_order)


class _Unfolding:
    """Copies a term's levels. A `solved` index takes its one value, and the others get loops."""

    def __init__(
        self,
        builder: Builder,
        term: AdjointTerm,
        act: Callable[[Rewriter], None],
        solved: Mapping[Value, Poly] | None = None,
        equations: Sequence[tuple[Poly, Poly]] = (),
        in_order: bool = False,
    ) -> None:
        self._builder, self._copier, self._term, self._act = builder, Rewriter(builder), term, act
        self._solved, self._equations, self._in_order = solved or {}, equations, in_order

    def run(self, depth: int = 0) -> None:
        if depth == len(self._term.levels):
            self._builder.branch(self._decidable(), lambda: self._act(self._copier))
        else:
            self._builder.branch(self._decidable(), lambda: self._enter(depth))

    def _enter(self, depth: int) -> None:
        builder, copier, axes = self._builder, self._copier, self._term.axes
        level = self._term.levels[depth]
        positions = {axis: self._solved[axis] for axis in level.axes if axis in self._solved}
        summed = [
            axis
            for axis in axes
            if axis not in self._solved
            and axis not in copier.replacements
            and (axis in level.axes or any(each.mentions(axis) for each in positions.values()))
        ]

        def proceed() -> None:
            copier.inline(level.body)
            self.run(depth + 1)

        extents = copier.mapped(tuple(axes[axis] for axis in summed))
        with loops(builder, extents, self._term.span, self._in_order) as indices:
            copier.bind(summed, indices)
            found = copier.mapped(tuple(positions.values()))
            copier.bind(positions, found)
            exists = builder.is_inside(found, copier.mapped(tuple(axes[a] for a in positions)))
            condition = builder.all_of(exists, copier.mapped(level.guard), self._decidable())
            builder.branch(condition, proceed)

    def _decidable(self) -> Value:
        """Tests each equation as soon as it can be, so that no loop runs in vain."""
        term, known = self._term, self._copier.replacements
        tests, waiting = [], []
        for subscript, wanted in self._equations:
            if any(term.varies(Poly.of(v)) and v not in known for v in subscript.values()):
                waiting.append((subscript, wanted))
            elif (found := self._copier.mapped(subscript)) != wanted:
                tests.append(self._builder.relate(Opcode.EQ, found, wanted))
        self._equations = waiting
        return self._builder.all_of(*tests)
