"""Lowers a lane loop under its spread: steps, tails, and the combining of lanes and threads.

Each step has at most two versions. The *interior* one runs when all its lanes exist and every
expected `IN_RANGE` holds at both ends of the vector, so it has no masks and no such tests. The
*edge* one takes everything else: tails, peeled heads, padding and failing checks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from klc.compiler.schedule.accumulator import RUN, Accumulator, bank_all, bank_now_and_then, drifts
from klc.compiler.schedule.extents import count_of, high_part, low_part
from klc.compiler.schedule.layout.spreads import Spread
from klc.compiler.schedule.loops import is_bulky, ordered_step, reductions, touches, uses_planes
from klc.compiler.schedule.lower.planes import Planes, VectorPlanes, WarpPlanes
from klc.compiler.schedule.lower.storage import Anchor, Storage
from klc.compiler.schedule.lower.team import Team, Values
from klc.compiler.schedule.lower.vectorise import Step, Vectoriser, Workplace
from klc.compiler.schedule.lower.vectors import lane_numbers, shift_up, take
from klc.compiler.schedule.widths import WARP
from klc.lang.analysis.uniformity import varying
from klc.lang.elements import Elem
from klc.lang.ir.ops import (
    PLANE,
    Accumulate,
    Block,
    Compute,
    Forall,
    Get,
    Load,
    Opcode,
    Operator,
    Prefix,
    Set,
    Store,
)
from klc.lang.ir.poly import ZERO, Poly, product, unflatten
from klc.lang.ir.traverse import defined_in, find
from klc.lang.ir.values import TRUE, Buffer, Cell, Role, Value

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
        self._length = self._scalar.mapped(loop.extents[-1])
        self._lane_step = min(spread.columns, WARP) if spread.interleaved else 1
        is_one_row = spread.columns == team.size
        self._column = (
            team.rank if is_one_row else low_part(place.builder, team.rank, spread.columns)
        )
        self._head = ZERO
        """How many lanes lie before the row."""
        self._accumulators: list[Accumulator] = []
        self._carry: tuple[Cell, ...] = ()
        self._vector_cells: list[Cell] = []
        self._expected = _expected_ranges(loop) if spread.width > 1 else []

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
        spread = self._spread
        self._scalar.bind(self._loop.indices[:-1], index)
        if spread.peel is not None:
            start = self._scalar.mapped(spread.peel.start)
            excess = low_part(self._builder, start, spread.width * spread.peel.size)
            self._head = high_part(self._builder, excess, spread.peel.size)
        if spread.steps is None:
            self._rounds()
        else:
            # A peeled head loads lane by lane and must wait, so the other loads are issued first.
            heads = int(spread.peel is not None)
            for step in (*range(heads, spread.steps), *range(heads)):
                self._advance(Poly.of(step))
        if index:
            bank_all(self._accumulators)

    def _rounds(self) -> None:
        builder, spread, unroll = self._builder, self._spread, self._spread.unroll
        count = (self._length + self._head).ceil_div(spread.columns * spread.width * unroll)
        with builder.loop(count) as index, self._team.repeating():
            steps = [Poly.of(index) * unroll + offset for offset in range(unroll)]

            def all_at_once() -> None:
                for step in steps:
                    self._run(self._loop.body, step, TRUE, is_interior=True)

            def one_by_one() -> None:
                with builder.loop(unroll) as offset:
                    self._advance(steps[0] + Poly.of(offset))

            if unroll == 1:
                self._advance(steps[0])
            else:
                ends = [
                    (self._is_whole(s), self._meets_expectations(s)) for s in (steps[0], steps[-1])
                ]
                is_interior = builder.all_of(*ends[0], *ends[1])
                builder.branch(is_interior, all_at_once, one_by_one, expected=True)
            bank_now_and_then(builder, self._accumulators, Poly.of(index), unroll)

    # Steps

    def _advance(self, step: Poly) -> None:
        if (ordered := ordered_step(self._loop)) is None:
            self._guarded(self._loop.body, step)
        else:
            self._in_order(ordered, step)

    def _first(self, step: Poly) -> Poly:
        """The iteration that lane 0 of this thread takes."""
        spread = self._spread
        within = low_part(self._builder, self._column, self._lane_step)
        own = (self._column - within) * spread.width + within
        return step * spread.columns * spread.width + own - self._head

    def _ends(self, step: Poly) -> tuple[Poly, Poly]:
        return self._first(step), self._first(step) + (self._spread.width - 1) * self._lane_step

    def _is_whole(self, step: Poly) -> Value:
        relate, (first, last) = self._builder.relate, self._ends(step)
        return self._builder.all_of(
            relate(Opcode.LE, 0, first), relate(Opcode.LT, last, self._length)
        )

    def _meets_expectations(self, step: Poly) -> Value:
        mapped, conditions = self._scalar.mapped, []
        for end in self._ends(step) if self._expected else ():
            self._scalar.bind(self._loop.indices[-1:], [end])
            for op in self._expected:
                subscript, extent = (mapped(Poly.of(arg)) for arg in op.args)
                conditions.append(self._builder.relate(Opcode.IN_RANGE, subscript, extent))
        return self._builder.all_of(*conditions)

    def _guarded(self, body: Block, step: Poly) -> None:
        builder, spread, first = self._builder, self._spread, self._first(step)
        interior = partial(self._run, body, step, TRUE, is_interior=True)
        first_present = (
            builder.relate(Opcode.MAX, first, 0) if spread.peel else builder.index(first)
        )
        has_lanes = builder.compute(Opcode.LT, first_present, builder.index(self._length))
        is_ragged = spread.width > 1 and (
            spread.peel or spread.interleaved or builder.facts.divisor(self._length) % spread.width
        )
        # In registers a mask is cheap, and a warp on an edge would run both versions.
        in_registers = self._tiles and all(op.buffer in self._tiles for op in touches(body))
        if is_ragged and (in_registers or is_bulky(self._loop)):
            is_whole = builder.decided(self._is_whole(step)) is TRUE
            builder.branch(
                has_lanes, lambda: self._run(body, step, TRUE if is_whole else self._mask(first))
            )
        elif is_ragged:
            is_interior = builder.all_of(self._is_whole(step), self._meets_expectations(step))
            if is_interior is not TRUE and (stays_inside := self._may_overread(step)) is not None:
                is_interior = builder.all_of(has_lanes, stays_inside)
            builder.branch(
                is_interior,
                interior,
                lambda: builder.branch(has_lanes, lambda: self._run(body, step, self._mask(first))),
                expected=True,
            )
        else:
            edge = partial(self._run, body, step, TRUE)
            builder.branch(
                has_lanes,
                lambda: builder.branch(
                    self._meets_expectations(step), interior, edge, expected=True
                ),
            )

    def _may_overread(self, step: Poly) -> Value | None:
        """A loop that only fills registers may read past its row, if it stays in the tensor."""
        geometry, index = self._place.context.geometry, self._loop.indices[-1]
        match self._loop.body:
            case (Load(buffer=source) as load, Store(buffer=tile)) if (
                tile in self._tiles
                and source.role is Role.INPUT
                and geometry.is_adjacent(load, index)
            ):
                if (size := geometry.packed_bytes(source)) is None:
                    return None
                ends = (geometry.offset(load).at({index: end}) for end in self._ends(step))
                inside = (
                    self._builder.relate(Opcode.IN_RANGE, self._scalar.mapped(end), size)
                    for end in ends
                )
                return self._builder.all_of(*inside)
        return None

    def _mask(self, first: Poly) -> Value:
        builder, spread = self._builder, self._spread
        lanes = lane_numbers(builder, Elem.I32, spread.width, self._lane_step)
        left = builder.relate(Opcode.MIN, self._length - first, spread.width * self._lane_step)
        mask = builder.compute(Opcode.LT, lanes, builder.cast(left, Elem.I32))
        if spread.peel is None or builder.facts.nonnegative(first):
            return mask
        skipped = builder.cast(builder.relate(Opcode.MAX, -first, 0), Elem.I32)
        return builder.all_of(mask, builder.compute(Opcode.LE, skipped, lanes))

    def _run(self, body: Block, step: Poly, mask: Value, is_interior: bool = False) -> None:
        spread, first, index = self._spread, self._first(step), self._loop.indices[-1]
        lane = Poly.of(lane_numbers(self._builder, Elem.I64, spread.width))
        anchor = None
        if spread.peel is not None:
            position = self._scalar.mapped(spread.peel.start) + first * spread.peel.size
            anchor = Anchor(position, spread.width * spread.peel.size)
        slot = step * spread.width + lane
        registers = {
            tile: Storage(self._place.storage[tile].memory, (ZERO,), slot * tile.elem.size)
            for tile in self._tiles
        }
        known = Step(
            granted=frozenset(self._expected if is_interior else ()),
            registers=registers,
            anchor=anchor,
            streamed=spread.streamed if mask is TRUE else frozenset(),
            planes=self._planes(first) if uses_planes(self._loop) else None,
            is_typical=is_interior,
        )
        vectoriser = Vectoriser(self._place, spread.width, mask, known)
        if spread.width > 1:
            vectoriser.varying = varying(body, [index], self._vector_cells)
        vectoriser.bind([index], [first + lane * self._lane_step])
        vectoriser.inline(body)
        for load in spread.prefetched if is_interior else ():
            self._scalar.bind([index], [first])
            self._scalar.prefetch(load, spread.width)

    def _planes(self, first: Poly) -> Planes:
        builder, lane = self._builder, low_part(self._builder, self._column, PLANE)
        present = builder.relate(Opcode.MIN, self._length - (first - lane), PLANE)
        if not self._place.context.target.is_gpu:
            return VectorPlanes(builder, builder.cast(present, Elem.I32))
        return WarpPlanes(
            builder, *(builder.cast(v, Elem.I32) for v in (builder.index(lane), present))
        )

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

    def _in_order(self, op: Prefix | Accumulate, step: Poly) -> None:
        """Every thread takes part in the scan, so the body is cut in two around it."""
        builder, width, operator = self._builder, self._spread.width, op.operator
        combine = partial(self._scalar.combine, operator)
        at = self._loop.body.index(op)
        before, after = self._loop.body[:at], self._loop.body[at + 1 :]
        cells = [builder.declare(identity, "term", width) for identity in operator.identity]
        self._vector_cells += cells
        sets = tuple(map(Set, cells, op.values))
        self._guarded(before + sets + (() if isinstance(op, Prefix) else after), step)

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
            self._guarded(before + tuple(map(Get, op.results, cells)) + after, step)

    def _set(self, cells: Sequence[Cell], values: Values) -> None:
        for cell, value in zip(cells, values, strict=True):
            self._builder.set(cell, value)


def _expected_ranges(loop: Forall) -> list[Compute]:
    """The `IN_RANGE` tests that hold for a whole vector if they hold at both its ends."""
    local, index = defined_in(loop.body), loop.indices[-1]
    expected = []
    for op in find(loop.body, Compute):
        if op.opcode is Opcode.IN_RANGE:
            subscript, extent = map(Poly.of, op.args)
            slope = subscript.slope(index)
            is_gentle = slope is not None and 0 < abs(slope.constant or 0) < 1 << 32
            is_outside = local.isdisjoint([*subscript.values(), *extent.values()])
            if is_gentle and is_outside and not extent.mentions(index):
                expected.append(op)
    return expected
