"""Shares out the work of long serial loops, such as sums whose order is fixed.

Most of a trip does not depend on the trips before it. A whole group works out those *terms* for a
stretch of trips, into a tile. Each iteration's lane then runs only the *chain* that uses them, in
order, so no bit changes.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from klc.compiler.lane.matrices import UNIT_BYTES
from klc.compiler.passes.cost import cost
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.extents import clipped, count_of
from klc.compiler.schedule.loops import ARITHMETIC, combines, is_pinned
from klc.compiler.schedule.slices import slice_for
from klc.lang.analysis.effects import effects
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Block, Declare, For, Forall, Index, Load, Op, Store
from klc.lang.ir.poly import Poly, product, unflatten
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import (
    blocks,
    contains,
    defined_in,
    definitions,
    find,
    free_values,
    state,
    walk,
    with_blocks,
)
from klc.lang.ir.values import Buffer, Cell, Value


@dataclass(frozen=True)
class _Split:
    """The body of a serial loop."""

    index: Value
    terms: Block
    chain: Block
    passed: tuple[Value, ...]
    """From the terms to the chain."""


@dataclass(frozen=True)
class _Stretch:
    """Some trips from `first` on. Each has a place in `tiles` for the values that it passes."""

    split: _Split
    tiles: Mapping[Value, Buffer]
    access: Access
    first: Poly
    trips: Poly

    def write_terms(self, copier: Rewriter, trip: Poly, place: Index) -> None:
        copier.bind([self.split.index], [self.first + trip])
        copier.inline(self.split.terms)
        for value, tile in self.tiles.items():
            copier.builder.emit(Store(tile, place, copier.mapped(value), self.access))

    def write_chain(self, copier: Rewriter, trip: Poly, place: Index) -> None:
        copier.bind([self.split.index], [self.first + trip])
        for value, tile in self.tiles.items():
            copier.replacements[value] = copier.builder.load(tile, place, self.access)
        copier.inline(self.split.chain)


@dataclass(frozen=True)
class _Parts:
    """The body of a loop, about its one serial loop."""

    before: Block
    serial: For
    after: Block
    cells: tuple[Cell, ...]
    """Those of `before` that the rest uses."""
    split: _Split


def with_staged_terms(loop: Forall, context: Scheduling) -> Block | None:
    """A loop for groups that does the same, if that is possible and chosen."""
    policy, assumptions = context.policy, context.assumptions
    parts = _parts(loop) if context.target.is_gpu else None
    if parts is None or len(parts.split.passed) > policy.staged_terms:
        return None
    is_starved = contains(parts.split.terms, Load) and assumptions.at_most(
        product(loop.extents), policy.starved_lanes
    )
    pays = (
        (is_starved or _is_heavy(parts.split, context))
        and assumptions.at_most(product(loop.extents), policy.few_long_lanes // 2)
        and assumptions.exceeds(Poly.of(parts.serial.count), policy.short_loop_in_group)
    )
    if not context.choose("stage_terms", loop.span, SWITCH, pays, regroups=False):
        return None
    return _TermStager(loop, parts, context).write()


def with_staged_loops(block: Block, context: Scheduling) -> Block:
    """The body of a group, whose lanes work out the terms of its own serial loops."""
    ops: list[Op] = []
    for op in block:
        if isinstance(op, For) and not contains(op.body, Forall, For):
            ops += _staged_in_group(op, context)
        elif isinstance(op, Forall):
            ops.append(op)
        else:
            ops.append(with_blocks(op, [with_staged_loops(each, context) for each in blocks(op)]))
    return tuple(ops)


def _staged_in_group(serial: For, context: Scheduling) -> Block:
    policy, count, span = context.policy, Poly.of(serial.count), serial.span
    written = effects((serial,)).writes
    split = _split(serial, [each for each in written if isinstance(each, Cell)], written)
    if span is None or serial.running or not split or len(split.passed) > policy.staged_terms:
        return (serial,)
    pays = _is_heavy(split, context) and context.assumptions.exceeds(
        count, policy.short_loop_in_group
    )
    if not context.choose("stage_terms", span, SWITCH, pays, regroups=False):
        return (serial,)
    builder, access, length = Builder(), Access(span), policy.staged_trips
    tiles = {v: allocate(builder, "terms", v.elem, (Poly.of(length),), span) for v in split.passed}
    with _stretches(builder, count, length) as (first, trips):
        stretch = _Stretch(split, tiles, access, first, trips)
        with builder.forall((trips,), span) as (index,):
            stretch.write_terms(Rewriter(builder), Poly.of(index), (Poly.of(index),))
        with builder.loop(trips, span=span) as index:
            stretch.write_chain(Rewriter(builder), Poly.of(index), (Poly.of(index),))
    return tuple(builder.ops)


@contextmanager
def _stretches(builder: Builder, count: Poly, length: int) -> Iterator[tuple[Poly, Poly]]:
    """A loop over `count` trips, `length` at a time. Gives the first, and how many there are."""
    with builder.loop(count.ceil_div(length), "stretch") as number:
        yield Poly.of(number) * length, clipped(builder, length, Poly.of(number), count)


def _is_heavy(split: _Split, context: Scheduling) -> bool:
    return cost(split.terms) >= context.policy.terms_over_chain * cost(split.chain)


def _split(serial: For, cells: Iterable[Cell], written: Container[object]) -> _Split | None:
    """None unless the chain never reads memory, and the terms only read what is not `written`."""
    chain = _chain(serial.body, cells)
    terms = tuple(op for op in serial.body if op not in chain)
    made = {value for op in terms for value in definitions(op)}
    passed = tuple(value for value in free_values(chain) if value in made)
    is_plain = all(isinstance(op, ARITHMETIC | Store) for op in walk(chain))
    is_possible = passed and is_plain and _is_repeatable(terms, written)
    return _Split(serial.index, terms, chain, passed) if is_possible else None


def _is_repeatable(block: Block, written: Container[object]) -> bool:
    return all(isinstance(op, ARITHMETIC | Load) for op in walk(block)) and not any(
        op.buffer in written or op.access.unordered for op in find(block, Load)
    )


def _parts(loop: Forall) -> _Parts | None:
    serial = [op for op in loop.body if isinstance(op, For)]
    if len(serial) != 1 or is_pinned(loop) or combines(loop):
        return None
    [inner], at = serial, loop.body.index(serial[0])
    before, after = loop.body[:at], loop.body[at + 1 :]
    is_plain = all(isinstance(op, ARITHMETIC | Load | Store) for op in walk(before + after))
    if inner.running or not is_plain or inner.count in {*loop.indices, *defined_in(before)}:
        return None
    used = {each for op in walk((inner, *after)) for each in state(op)}
    cells = tuple(op.cell for op in before if isinstance(op, Declare) and op.cell in used)
    # What the later phases take from `before`, each works out again.
    again, use = slice_for(before, free_values((inner, *after))), effects(loop.body)
    split = _split(inner, cells, use.writes)
    is_possible = (
        _is_repeatable(again, use.writes)
        and not any(each in cells for op in walk(again) for each in state(op))
        and all(isinstance(each, Buffer) for each in use.reads)
    )
    return _Parts(before, inner, after, cells, split) if split and is_possible else None


def _chain(body: Block, cells: Iterable[Cell]) -> Block:
    """The operations that `cells` reach, with all that share a cell with one of them."""
    reached, chain = set[object](cells), set[Op]()

    def mentions(op: Op) -> list[object]:
        return [each for inner in walk((op,)) for each in state(inner) if isinstance(each, Cell)]

    while new := [
        op
        for op in body
        if op not in chain and not reached.isdisjoint([*mentions(op), *free_values((op,))])
    ]:
        chain.update(new)
        reached.update(defined_in(tuple(new)), *map(mentions, new))
    return tuple(op for op in body if op in chain)


class _TermStager:
    def __init__(self, loop: Forall, parts: _Parts, context: Scheduling) -> None:
        self._loop, self._parts, self._builder = loop, parts, Builder()
        self._access, policy = Access(loop.span), context.policy
        self._height = policy.staged_rows
        trip_bytes = self._height * sum(value.elem.size for value in parts.split.passed)
        room = policy.staged_term_bytes // trip_bytes
        self._length = 1 << (room.bit_length() - 1)
        self._is_by_columns = any(
            context.geometry.walks_down(op, loop.indices[-1], parts.serial.index)
            for op in find(parts.split.terms, Load)
        )
        """Whether neighbouring iterations, rather than trips, are neighbours in memory."""

    def write(self) -> Block:
        builder, loop, parts, span = self._builder, self._loop, self._parts, self._loop.span
        total, count = count_of(builder, loop.extents), Poly.of(parts.serial.count)
        groups = (total.ceil_div(self._height),)
        with builder.forall(groups, span, construct="parallel", label=loop.label) as (group,):
            self._top = Poly.of(group) * self._height
            self._rows = clipped(builder, self._height, Poly.of(group), total)
            shape = (Poly.of(self._height),)
            self._kept = {c: allocate(builder, c.name, c.elem, shape, span) for c in parts.cells}
            tiles = {value: self._tile(value) for value in parts.split.passed}
            with self._each_row(resumes=False) as (row, _):
                row.inline(parts.before)
            with _stretches(builder, count, self._length) as (first, trips):
                self._write_stretch(_Stretch(parts.split, tiles, self._access, first, trips))
            with self._each_row(parts.after) as (row, _):
                row.inline(parts.after)
        return tuple(builder.ops)

    def _write_stretch(self, stretch: _Stretch) -> None:
        builder, parts, trips = self._builder, self._parts, stretch.trips
        with builder.forall(self._oriented(self._rows, trips), self._loop.span) as indices:
            place, trip = self._oriented(*map(Poly.of, indices))
            row = self._copier(place, parts.split.terms)
            stretch.write_terms(row, trip, self._oriented(place, trip))
        with (
            self._each_row(parts.split.chain) as (row, place),
            builder.loop(trips, span=parts.serial.span) as index,
        ):
            stretch.write_chain(row, Poly.of(index), self._oriented(place, Poly.of(index)))

    @contextmanager
    def _each_row(self, code: Block = (), resumes: bool = True) -> Iterator[tuple[Rewriter, Poly]]:
        """A lane for each iteration, with its cells, which are kept again afterwards."""
        builder = self._builder
        with builder.forall((self._rows,), self._loop.span, simd=1) as (index,):
            row, at = self._copier(Poly.of(index), code), (Poly.of(index),)
            for cell, tile in self._kept.items() if resumes else ():
                row.replacements[cell] = builder.declare(builder.load(tile, at, self._access))
            yield row, Poly.of(index)
            for cell, tile in self._kept.items():
                builder.emit(Store(tile, at, builder.get(row.mapped(cell)), self._access))

    def _copier(self, place: Poly, code: Block) -> Rewriter:
        """For `code`, in the iteration at `place` in the group."""
        copier = Rewriter(self._builder)
        copier.bind(self._loop.indices, unflatten(self._top + place, self._loop.extents))
        copier.inline(slice_for(self._parts.before, free_values(code)))
        return copier

    def _tile(self, value: Value) -> Buffer:
        # Lanes that walk along rows need those to start in different banks.
        padding = 0 if self._is_by_columns else UNIT_BYTES // value.elem.size
        shape = self._oriented(Poly.of(self._height), Poly.of(self._length + padding))
        return allocate(self._builder, "terms", value.elem, shape, self._loop.span)

    def _oriented(self, row: Poly, trip: Poly) -> Index:
        return (trip, row) if self._is_by_columns else (row, trip)
