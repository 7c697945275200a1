"""One step of a lane loop: a vector of iterations for each thread.

A step has at most two versions. The *interior* one runs when all its lanes exist and every
expected `IN_RANGE` holds at both ends of the vector, so it has no masks and no such tests. The
*edge* one takes everything else: tails, peeled heads, padding and failing checks.
"""

from __future__ import annotations

from functools import partial

from klc.compiler.schedule.extents import greater, high_part, lesser, low_part
from klc.compiler.schedule.layout.layouts import Spread
from klc.compiler.schedule.loops import is_bulky, touches, uses_planes
from klc.compiler.schedule.lower.planes import Planes, VectorPlanes, WarpPlanes
from klc.compiler.schedule.lower.storage import Anchor, Storage
from klc.compiler.schedule.lower.vectorise import Step, Vectoriser, Workplace
from klc.compiler.schedule.lower.vectors import lane_numbers
from klc.compiler.schedule.widths import WARP
from klc.lang.analysis.uniformity import varying
from klc.lang.elements import Elem
from klc.lang.ir.ops import PLANE, Block, Compute, Forall, Load, Opcode, Store
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import defined_in, find
from klc.lang.ir.values import TRUE, Buffer, Cell, Role, Value

_GENTLE_SLOPE = 1 << 32
"""A steeper subscript could wrap between the two ends of a vector."""


class Steps:
    """The steps along one row."""

    def __init__(
        self,
        place: Workplace,
        loop: Forall,
        spread: Spread,
        column: Poly,
        tiles: list[Buffer],
        vector_cells: list[Cell],
    ) -> None:
        """`column` numbers the threads of the row, which keep `tiles` in registers.

        `vector_cells` are the cells outside the body that have a value for each lane.
        """
        self._place, self._loop, self._spread, self._column = place, loop, spread, column
        self._tiles, self._vector_cells = tiles, vector_cells
        self._builder, self._scalar = place.builder, Vectoriser(place)
        self._length = self._scalar.mapped(loop.extents[-1])
        self._lane_step = min(spread.columns, WARP) if spread.interleaved else 1
        self._expected = _expected_ranges(loop) if spread.width > 1 else []
        self._head = ZERO
        """How many lanes lie before the row."""
        if spread.peel is not None:
            start, size = self._scalar.mapped(spread.peel.start), spread.peel.size
            excess = low_part(self._builder, start, spread.width * size)
            self._head = high_part(self._builder, excess, size)

    def rounds(self, steps_each: int) -> Poly:
        span = self._spread.columns * self._spread.width
        return (self._length + self._head).ceil_div(span * steps_each)

    def is_interior(self, step: Poly) -> Value:
        return self._builder.all_of(self._is_whole(step), self._meets_expectations(step))

    def interior(self, body: Block, step: Poly) -> None:
        self._run(body, step, TRUE, is_interior=True)

    def take(self, body: Block, step: Poly) -> None:
        """Whichever version applies, if the step has any lanes."""
        builder, first = self._builder, self._first(step)
        interior = partial(self.interior, body, step)
        first_present = greater(builder, first, 0) if self._spread.peel else first
        has_lanes = builder.relate(Opcode.LT, first_present, self._length)

        def edge() -> None:
            self._run(body, step, self._mask(step))

        if not self._is_ragged():
            expected = partial(self._meets_expectations, step)
            builder.branch(
                has_lanes, lambda: builder.branch(expected(), interior, edge, expected=True)
            )
        elif self._has_one_version(body):
            builder.branch(has_lanes, edge)
        else:
            is_interior = self.is_interior(step)
            if is_interior is not TRUE and (stays_inside := self._may_overread(step)) is not None:
                is_interior = builder.all_of(has_lanes, stays_inside)
            builder.branch(
                is_interior, interior, lambda: builder.branch(has_lanes, edge), expected=True
            )

    def _is_ragged(self) -> bool:
        """Whether a vector can lie partly outside the row."""
        spread = self._spread
        is_uneven = self._builder.facts.divisor(self._length) % spread.width != 0
        return spread.width > 1 and (spread.peel is not None or spread.interleaved or is_uneven)

    def _has_one_version(self, body: Block) -> bool:
        """In registers a mask is cheap, and a warp on an edge would run both versions."""
        in_registers = bool(self._tiles) and all(op.buffer in self._tiles for op in touches(body))
        return in_registers or is_bulky(self._loop)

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

    def _may_overread(self, step: Poly) -> Value | None:
        """A loop that only fills registers may read past its row, if it stays in the tensor."""
        geometry, index = self._place.context.geometry, self._loop.indices[-1]
        match self._loop.body:
            case (Load(buffer=source) as load, Store(buffer=tile)) if (
                tile in self._tiles
                and source.role is Role.INPUT
                and geometry.is_adjacent(load, index)
                and (size := geometry.packed_bytes(source)) is not None
            ):
                offsets = (geometry.offset(load).at({index: end}) for end in self._ends(step))
                is_inside = partial(self._builder.relate, Opcode.IN_RANGE, right=size)
                return self._builder.all_of(*map(is_inside, map(self._scalar.mapped, offsets)))
        return None

    def _mask(self, step: Poly) -> Value:
        builder, spread, first = self._builder, self._spread, self._first(step)
        if not self._is_ragged() or self._is_whole(step) is TRUE:
            return TRUE
        lanes = lane_numbers(builder, Elem.I32, spread.width, self._lane_step)
        left = lesser(builder, self._length - first, spread.width * self._lane_step)
        mask = builder.compute(Opcode.LT, lanes, self._i32(left))
        if spread.peel is None or builder.facts.nonnegative(first):
            return mask
        skipped = self._i32(greater(builder, -first, 0))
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
        present = self._i32(lesser(builder, self._length - (first - lane), PLANE))
        if self._place.context.target.is_gpu:
            return WarpPlanes(builder, self._i32(lane), present)
        return VectorPlanes(builder, present)

    def _i32(self, small: Poly) -> Value:
        return self._builder.cast(self._builder.index(small), Elem.I32)


def _expected_ranges(loop: Forall) -> list[Compute]:
    """The `IN_RANGE` tests that hold for a whole vector if they hold at both its ends."""
    local, index = defined_in(loop.body), loop.indices[-1]
    expected = []
    for op in find(loop.body, Compute):
        if op.opcode is Opcode.IN_RANGE:
            subscript, extent = map(Poly.of, op.args)
            slope = subscript.slope(index)
            is_gentle = slope is not None and 0 < abs(slope.constant or 0) < _GENTLE_SLOPE
            is_outside = local.isdisjoint([*subscript.values(), *extent.values()])
            if is_gentle and is_outside and not extent.mentions(index):
                expected.append(op)
    return expected
