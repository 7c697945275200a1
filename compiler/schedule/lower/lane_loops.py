"""Lowers a lane loop under its layout: its rows and rounds, and what its lanes combine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from klc.compiler.lane.ops import Poll
from klc.compiler.schedule.accumulator import Accumulator, flush_after_each_run, flush_all, terms_in
from klc.compiler.schedule.extents import count_of
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.linear import ROW
from klc.compiler.schedule.loops import accesses_in, ordered_step, reductions
from klc.compiler.schedule.lower.positions import thread_position, vector_position
from klc.compiler.schedule.lower.steps import Steps
from klc.compiler.schedule.lower.team import Team, Values
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.lower.vectors import shift_up, take
from klc.compiler.schedule.ops import LaneLoop
from klc.lang.ir.ops import (
    Accumulate,
    Get,
    Opcode,
    Operator,
    Prefix,
    Set,
)
from klc.lang.ir.poly import ZERO, Poly, Quotient, unflatten
from klc.lang.ir.traverse import defined_in
from klc.lang.ir.values import Cell


class LaneLoopLowering:
    def __init__(self, scope: GroupScope, team: Team, loop: LaneLoop, layout: LoopLayout) -> None:
        self._scope, self._team, self._loop, self._layout = scope, team, loop, layout
        self._builder = scope.builder
        self._scalar = Vectoriser(scope)
        self._accumulators: list[Accumulator] = []
        self._carry: tuple[Cell, ...] = ()
        self._vector_cells: list[Cell] = []

    def lower(self) -> None:
        builder, loop, scalar = self._builder, self._loop, self._scalar
        targets = {cells: op for cells, op in reductions(loop).items() if op.commutative}
        width, is_long = self._layout.width, self._layout.is_compensated
        outer = {cell: scalar.mapped(cell) for cells in targets for cell in cells}
        for cells, operator in targets.items():
            self._accumulators.append(Accumulator(builder, operator, width, is_long))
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
        builder, layout = self._builder, self._layout
        shape, height = self._scalar.mapped(self._loop.extents[:-1]), layout.patch.extent(ROW)
        if height == 1 and layout.turns is None:
            self._nest(shape, ())
            return
        rows = count_of(builder, shape)
        own = thread_position(builder, layout, ROW, self._team.rank)

        def take_row(turn: Poly) -> None:
            row = own + vector_position(builder, layout, ROW, turn)
            exists = builder.relate(Opcode.LT, row, rows)
            builder.branch(exists, lambda: self._row(unflatten(row, shape), turn))

        if layout.turns is None:
            with builder.loop(rows.ceil_div(height) * layout.vectors(ROW)) as index:
                take_row(Poly.of(index))
        for turn in range(layout.turns or 0):
            take_row(Poly.of(turn))

    def _nest(self, shape: tuple[Poly, ...], index: tuple[Poly, ...]) -> None:
        if len(index) == len(shape):
            self._row(index, ZERO)
            return
        with self._builder.loop(shape[len(index)]) as position:
            self._nest(shape, (*index, Poly.of(position)))

    def _row(self, index: tuple[Poly, ...], turn: Poly) -> None:
        layout = self._layout
        self._scalar.bind(self._loop.indices[:-1], index)
        self._hoist_quotients()
        steps = Steps(self._scope, self._loop, layout, self._team.rank, turn, self._vector_cells)
        if layout.steps is None:
            self._rounds(steps)
        else:
            self._poll()
            # A peeled head may load lane by lane and wait, so the other loads are issued first.
            may_reorder = not any(each.merge for each in reductions(self._loop).values())
            heads = int(layout.peel is not None and may_reorder)
            for step in (*range(heads, layout.steps), *range(heads)):
                self._advance(steps, Poly.of(step))
        if index:
            flush_all(self._accumulators)

    def _hoist_quotients(self) -> None:
        """LLVM leaves a division under a step's branches, though the whole row shares it."""
        loop, builder = self._loop, self._builder
        moving = {loop.indices[-1], *defined_in(loop.body)}
        subscripts = (at for op in accesses_in(loop.body) for at in op.index)
        for atom in dict.fromkeys(atom for at in subscripts for atom in at.atoms()):
            if isinstance(atom, Quotient) and moving.isdisjoint(Poly.of(atom).values()):
                builder.index(self._scalar.mapped(Poly.of(atom)))

    def _rounds(self, steps: Steps) -> None:
        builder, unroll = self._builder, self._layout.unroll
        with builder.loop(steps.rounds(unroll)) as index, self._team.repeating():
            self._poll()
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
            terms = unroll * terms_in(self._loop.body)
            flush_after_each_run(builder, self._accumulators, Poly.of(index), terms)

    def _poll(self) -> None:
        if self._loop in self._scope.context.schedule.polled:
            self._builder.emit(Poll())

    def _advance(self, steps: Steps, step: Poly) -> None:
        if (ordered := ordered_step(self._loop)) is None:
            steps.take(self._loop.body, step, self._layout.always_masks)
        else:
            self._in_order(ordered, steps, step)

    # Combining

    def _across_lanes(self, operator: Operator, values: Values) -> Values:
        width = self._layout.width
        while width := width // 2:
            halves = [
                [take(self._builder, value, range(start, start + width)) for value in values]
                for start in (0, width)
            ]
            values = self._scalar.combine(operator, *halves)
        return values

    def _in_order(self, op: Prefix | Accumulate, steps: Steps, step: Poly) -> None:
        """Every thread takes part in the scan, so the body is cut in two around it."""
        builder, width, operator = self._builder, self._layout.width, op.operator
        combine = partial(self._scalar.combine, operator)
        at = self._loop.body.index(op)
        before, after = self._loop.body[:at], self._loop.body[at + 1 :]
        cells = [builder.declare(identity, "term", width) for identity in operator.identity]
        self._vector_cells += cells
        sets = tuple(map(Set, cells, op.values))
        if isinstance(op, Prefix):
            steps.take(before + sets, step, self._layout.always_masks_terms)
        else:
            steps.take(before + sets + after, step, self._layout.always_masks)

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
            gets = tuple(map(Get, op.results, cells))
            steps.take(before + gets + after, step, self._layout.always_masks)

    def _set(self, cells: Sequence[Cell], values: Values) -> None:
        for cell, value in zip(cells, values, strict=True):
            self._builder.set(cell, value)
