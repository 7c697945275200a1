"""Lowers a lane loop under its spread: its rows and rounds, and what its lanes combine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from klc.compiler.schedule.accumulator import RUN, Accumulator, bank_all, bank_now_and_then, drifts
from klc.compiler.schedule.extents import count_of, high_part, low_part
from klc.compiler.schedule.layout.layouts import Spread
from klc.compiler.schedule.loops import ordered_step, reductions
from klc.compiler.schedule.lower.steps import Steps
from klc.compiler.schedule.lower.team import Team, Values
from klc.compiler.schedule.lower.vectorise import Vectoriser, Workplace
from klc.compiler.schedule.lower.vectors import shift_up, take
from klc.lang.ir.ops import (
    Accumulate,
    Block,
    Forall,
    Get,
    Opcode,
    Operator,
    Prefix,
    Set,
)
from klc.lang.ir.poly import Poly, product, unflatten
from klc.lang.ir.values import Buffer, Cell

_UNROLLED_ROWS = 4


class LaneLoop:
    def __init__(
        self, place: Workplace, team: Team, loop: Forall, spread: Spread, tiles: list[Buffer]
    ) -> None:
        """`tiles` are those that this spread keeps in registers."""
        self._place, self._team, self._loop, self._spread = place, team, loop, spread
        self._tiles = tiles
        self._builder = place.builder
        self._scalar = Vectoriser(place)
        self._accumulators: list[Accumulator] = []
        self._carry: tuple[Cell, ...] = ()
        self._vector_cells: list[Cell] = []

    def lower(self) -> None:
        builder, loop, scalar = self._builder, self._loop, self._scalar
        lanes = self._team.size * self._spread.width
        targets = {cells: op for cells, op in reductions(loop).items() if op.commutative}
        bound = self._place.context.assumptions.bound
        is_long = any(map(drifts, targets.values())) and not bound(
            product(loop.extents), [2 * RUN * lanes]
        )
        outer = {cell: scalar.mapped(cell) for cells in targets for cell in cells}
        for cells, operator in targets.items():
            self._accumulators.append(Accumulator(builder, operator, self._spread.width, is_long))
            scalar.replacements.update(zip(cells, self._accumulators[-1].cells, strict=True))
            self._vector_cells += cells
        if (ordered := ordered_step(loop)) is not None:
            seed = scalar.mapped(ordered.seed) if isinstance(ordered, Prefix) else ()
            self._carry = tuple(map(builder.declare, seed or ordered.operator.identity))
        self._rows()
        scalar.replacements.update(outer)
        for cells, accumulator in zip(targets, self._accumulators, strict=True):
            operator = accumulator.operator
            totals = self._team.combine(
                operator, self._across_lanes(operator, accumulator.finish())
            )
            scalar.visit(Accumulate(operator, cells, totals, loop.span))
        if isinstance(ordered, Accumulate):
            scalar.visit(replace(ordered, values=tuple(map(builder.get, self._carry))))

    # Rows

    def _rows(self) -> None:
        builder, shape = self._builder, self._scalar.mapped(self._loop.extents[:-1])
        threads = self._team.size // self._spread.columns
        if threads == 1 or not shape:
            self._nest(shape, ())
            return
        rows = count_of(builder, shape)
        own = high_part(builder, self._team.rank, self._spread.columns)

        def take_row(turn: Poly | int) -> None:
            row = own + turn * threads
            builder.branch(
                builder.relate(Opcode.LT, row, rows), lambda: self._row(unflatten(row, shape))
            )

        turns = builder.facts.interval(rows.ceil_div(threads))[1]
        if turns <= _UNROLLED_ROWS:
            for turn in range(turns):
                take_row(turn)
        else:
            with builder.loop(rows.ceil_div(threads)) as index:
                take_row(Poly.of(index))

    def _nest(self, shape: tuple[Poly, ...], index: tuple[Poly, ...]) -> None:
        if len(index) == len(shape):
            self._row(index)
            return
        with self._builder.loop(shape[len(index)]) as position:
            self._nest(shape, (*index, Poly.of(position)))

    def _row(self, index: tuple[Poly, ...]) -> None:
        spread, column = self._spread, self._team.rank
        if spread.columns < self._team.size:
            column = low_part(self._builder, column, spread.columns)
        self._scalar.bind(self._loop.indices[:-1], index)
        steps = Steps(self._place, self._loop, spread, column, self._tiles, self._vector_cells)
        if spread.steps is None:
            self._rounds(steps)
        else:
            # A peeled head may load lane by lane and wait, so the other loads are issued first.
            heads = int(spread.peel is not None)
            for step in (*range(heads, spread.steps), *range(heads)):
                self._advance(steps, Poly.of(step))
        if index:
            bank_all(self._accumulators)

    def _rounds(self, steps: Steps) -> None:
        builder, unroll = self._builder, self._spread.unroll
        with builder.loop(steps.rounds(unroll)) as index, self._team.repeating():
            first = Poly.of(index) * unroll

            def all_at_once() -> None:
                for offset in range(unroll):
                    steps.interior(self._loop.body, first + offset)

            def one_by_one() -> None:
                with builder.loop(unroll) as offset:
                    self._advance(steps, first + Poly.of(offset))

            if unroll == 1:
                self._advance(steps, first)
            else:
                ends = steps.is_interior(first), steps.is_interior(first + unroll - 1)
                builder.branch(builder.all_of(*ends), all_at_once, one_by_one, expected=True)
            bank_now_and_then(builder, self._accumulators, Poly.of(index), unroll)

    def _advance(self, steps: Steps, step: Poly) -> None:
        if (ordered := ordered_step(self._loop)) is None:
            steps.take(self._loop.body, step)
        else:
            self._in_order(ordered, partial(steps.take, step=step))

    # Combining

    def _across_lanes(self, operator: Operator, values: Values) -> Values:
        width = self._spread.width
        while width := width // 2:
            halves = [
                [take(self._builder, value, range(start, start + width)) for value in values]
                for start in (0, width)
            ]
            values = self._scalar.combine(operator, *halves)
        return values

    def _in_order(self, op: Prefix | Accumulate, take_step: Callable[[Block], None]) -> None:
        """Every thread takes part in the scan, so the body is cut in two around it."""
        builder, width, operator = self._builder, self._spread.width, op.operator
        combine = partial(self._scalar.combine, operator)
        at = self._loop.body.index(op)
        before, after = self._loop.body[:at], self._loop.body[at + 1 :]
        cells = [builder.declare(identity, "term", width) for identity in operator.identity]
        self._vector_cells += cells
        sets = tuple(map(Set, cells, op.values))
        take_step(before + sets + (() if isinstance(op, Prefix) else after))

        def shifted(values: Values, by: int) -> Values:
            pairs = zip(values, operator.identity, strict=True)
            return tuple(shift_up(builder, value, by, fill, width) for value, fill in pairs)

        values = tuple(map(builder.get, cells))
        for bit in range(width.bit_length() - 1):
            values = combine(shifted(values, 1 << bit), values)
        own_total = tuple(take(builder, value, [width - 1]) for value in values)
        earlier, total = self._team.scan(operator, own_total)
        carry = tuple(map(builder.get, self._carry))
        self._set(self._carry, combine(carry, total))
        if isinstance(op, Prefix):
            start = combine(carry, earlier) if self._team.size > 1 else carry
            self._set(cells, combine(start, shifted(values, 1) if op.exclusive else values))
            take_step(before + tuple(map(Get, op.results, cells)) + after)

    def _set(self, cells: Sequence[Cell], values: Values) -> None:
        for cell, value in zip(cells, values, strict=True):
            self._builder.set(cell, value)
