"""One step of a lane loop: a vector of iterations for each thread.

A step has at most two versions. The *interior* one runs when all its lanes exist, no seam lies
among them, and every expected `IN_RANGE` holds at both ends of the vector, for every tap. So it has
no masks and no such tests. The *edge* one takes the rest: tails, peeled heads, seams, padding and
failing checks.
"""

from __future__ import annotations

from functools import partial

from klc.compiler.schedule.extents import greater, high_part, lesser, low_part
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.linear import COLUMN
from klc.compiler.schedule.loops import range_tests, uses_planes
from klc.compiler.schedule.lower.planes import Planes, VectorPlanes, WarpPlanes
from klc.compiler.schedule.lower.positions import thread_position, vector_position
from klc.compiler.schedule.lower.seams import Agreement, agreement_between
from klc.compiler.schedule.lower.storage import Anchor, Storage
from klc.compiler.schedule.lower.vectorise import GroupScope, StepFacts, Vectoriser
from klc.compiler.schedule.lower.vectors import lane_numbers
from klc.compiler.schedule.ops import LaneLoop
from klc.compiler.schedule.sliding import Condition
from klc.lang.analysis.uniformity import varying
from klc.lang.elements import Elem
from klc.lang.ir.ops import PLANE, Block, Load, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import find
from klc.lang.ir.values import TRUE, Cell, Value


class Steps:
    """The steps along one row."""

    def __init__(
        self,
        scope: GroupScope,
        loop: LaneLoop,
        layout: LoopLayout,
        thread: Poly,
        turn: Poly,
        vector_cells: list[Cell],
    ) -> None:
        """`vector_cells` are the cells outside the body that have a value for each lane."""
        self._scope, self._loop, self._layout = scope, loop, layout
        self._turn, self._vector_cells = turn, vector_cells
        self._builder, self._scalar = scope.builder, Vectoriser(scope)
        self._length = self._scalar.mapped(loop.extents[-1])
        self._column = thread_position(self._builder, layout, COLUMN, thread)
        self._held = {tile: scope.storage[tile] for tile in layout.held if tile in scope.storage}
        moving, shared = range_tests(loop) if layout.width > 1 else ([], [])
        expected = shared if layout.expects_shared_tests else moving
        seams = layout.seams.tests if layout.seams else ()
        self._expected = [op for op in expected if op.result not in seams]
        self._conditions: list[Condition] = [
            (op.opcode, Poly.of(op.args[0]), Poly.of(op.args[1])) for op in self._expected
        ]
        self._conditions += layout.sliding.conditions if layout.sliding else ()
        self._head = ZERO
        """How many lanes lie before the row."""
        if layout.peel is not None:
            start, size = self._scalar.mapped(layout.peel.start), layout.peel.size
            excess = low_part(self._builder, start, layout.width * size)
            self._head = high_part(self._builder, excess, size)

    def rounds(self, steps_each: int) -> Poly:
        span, steps = self._layout.patch.extent(COLUMN), self._layout.vectors(COLUMN)
        return (self._length + self._head).ceil_div(span * steps_each) * steps

    def is_interior(self, step: Poly) -> Value:
        return self._builder.all_of(self._is_whole(step), self._meets_expectations(step))

    def interior(self, body: Block, step: Poly) -> None:
        self._run(body, step, TRUE, is_interior=True)

    def take(self, body: Block, step: Poly, always_masks: bool) -> None:
        """Whichever version applies, if the step has any lanes."""
        builder, first = self._builder, self._first(step)
        interior = partial(self.interior, body, step)
        first_present = greater(builder, first, 0) if self._layout.peel else first
        has_lanes = builder.relate(Opcode.LT, first_present, self._length)

        def edge() -> None:
            if self._layout.edge_width:
                self._in_parts(body, first, self._layout.edge_width)
            else:
                self._run(body, step, self._mask(step))

        if not self._is_ragged() and not (always_masks and self._expected):
            expected = partial(self._meets_expectations, step)
            builder.branch(
                has_lanes, lambda: builder.branch(expected(), interior, edge, expected=True)
            )
        elif always_masks:
            builder.branch(has_lanes, edge)
        else:
            is_interior = self.is_interior(step)
            if is_interior is not TRUE and self._layout.overreads:
                is_interior = builder.all_of(has_lanes, self._stays_in_tensor(step))
            builder.branch(
                is_interior, interior, lambda: builder.branch(has_lanes, edge), expected=True
            )

    def _is_ragged(self) -> bool:
        """Whether a vector can lie partly outside the row."""
        layout = self._layout
        is_uneven = self._builder.facts.divisor(self._length) % layout.width != 0
        return layout.width > 1 and (layout.peel is not None or layout.lane_stride > 1 or is_uneven)

    def _first(self, step: Poly) -> Poly:
        """The iteration that lane 0 of this thread takes."""
        return (
            vector_position(self._builder, self._layout, COLUMN, step) + self._column - self._head
        )

    def _ends(self, step: Poly) -> tuple[Poly, Poly]:
        first = self._first(step)
        return first, first + (self._layout.width - 1) * self._layout.lane_stride

    def _is_whole(self, step: Poly) -> Value:
        relate, (first, last) = self._builder.relate, self._ends(step)
        return self._builder.all_of(
            relate(Opcode.LE, 0, first), relate(Opcode.LT, last, self._length)
        )

    def _meets_expectations(self, step: Poly) -> Value:
        sliding, conditions = self._layout.sliding, []
        if sliding:
            self._scalar.inline(each.definition for each in sliding.prelude if each.definition)
        for end in self._ends(step) if self._conditions else ():
            self._scalar.bind(self._loop.indices[-1:], [end])
            for opcode, *sides in self._conditions:
                conditions.append(self._builder.relate(opcode, *map(self._scalar.mapped, sides)))
        return self._builder.all_of(*conditions, self._agreement(step).holds)

    def _agreement(self, step: Poly) -> Agreement:
        if not self._layout.seams:
            return Agreement(TRUE, {}, [])
        index = self._loop.indices[-1]
        return agreement_between(self._ends(step), index, self._layout.seams, self._scalar)

    def _stays_in_tensor(self, step: Poly) -> Value:
        """Whether the loop's one load does, though it may leave its row."""
        geometry, index = self._scope.context.geometry, self._loop.indices[-1]
        [load] = find(self._loop.body, Load)
        size = geometry.packed_bytes(load.buffer)
        assert size is not None
        offsets = (geometry.offset(load).at({index: end}) for end in self._ends(step))
        is_inside = partial(self._builder.relate, Opcode.IN_RANGE, right=size)
        return self._builder.all_of(*map(is_inside, map(self._scalar.mapped, offsets)))

    def _mask(self, step: Poly) -> Value:
        builder, layout, first = self._builder, self._layout, self._first(step)
        if not self._is_ragged() or self._is_whole(step) is TRUE:
            return TRUE
        lanes = lane_numbers(builder, Elem.I32, layout.width, layout.lane_stride)
        left = lesser(builder, self._length - first, layout.width * layout.lane_stride)
        mask = builder.compute(Opcode.LT, lanes, self._i32(left))
        if layout.peel is None or builder.facts.nonnegative(first):
            return mask
        skipped = self._i32(greater(builder, -first, 0))
        return builder.all_of(mask, builder.compute(Opcode.LE, skipped, lanes))

    def _run(self, body: Block, step: Poly, mask: Value, is_interior: bool = False) -> None:
        layout, first, index = self._layout, self._first(step), self._loop.indices[-1]
        lane = Poly.of(lane_numbers(self._builder, Elem.I64, layout.width))
        anchor = None
        if layout.peel is not None:
            position = self._scalar.mapped(layout.peel.start) + first * layout.peel.size
            anchor = Anchor(position, layout.width * layout.peel.size)
        slot = (self._turn * (layout.steps or 1) + step) * layout.width + lane
        registers = {
            tile: Storage(row.memory, (ZERO,) * len(tile.shape), row.origin + slot * tile.elem.size)
            for tile, row in self._held.items()
        }
        values, quotients = {}, {}
        if is_interior:
            agreed = self._agreement(step)
            values = agreed.tests | {op.result: TRUE for op in self._expected}
            values.update(layout.sliding.values if layout.sliding else ())
            quotients = {(start + lane) // n: start // n for start, n in agreed.divisions}
        known = StepFacts(
            values=values,
            quotients=quotients,
            registers=registers,
            anchor=anchor,
            streamed=layout.streamed if mask is TRUE else (),
            windowed=layout.windowed,
            planes=self._planes(first) if uses_planes(self._loop) else None,
            is_typical=is_interior,
        )
        vectoriser = Vectoriser(self._scope, layout.width, mask, known)
        if layout.width > 1:
            vectoriser.varying = varying(body, [index], self._vector_cells)
        vectoriser.bind([index], [first + lane * layout.lane_stride])
        vectoriser.inline(body)
        for load in layout.prefetched if is_interior else ():
            self._scalar.bind([index], [first])
            self._scalar.prefetch(load, layout.width)

    def _in_parts(self, body: Block, first: Poly, width: int) -> None:
        builder, index = self._builder, self._loop.indices[-1]
        count = lesser(builder, self._length - first, self._layout.width)
        with builder.loop(count.ceil_div(width), "part") as part:
            done, is_whole = Poly.of(part) * width, builder.facts.divisor(self._length) % width == 0
            lanes = lane_numbers(builder, Elem.I32, width)
            mask = TRUE if is_whole else builder.compute(Opcode.LT, lanes, self._i32(count - done))
            vectoriser = Vectoriser(self._scope, width, mask, StepFacts(is_typical=False))
            vectoriser.varying = varying(body, [index])
            lane = Poly.of(lane_numbers(builder, Elem.I64, width))
            vectoriser.bind([index], [first + done + lane])
            vectoriser.inline(body)

    def _planes(self, first: Poly) -> Planes:
        builder, lane = self._builder, low_part(self._builder, self._column, PLANE)
        is_whole = builder.facts.divisor(self._length) % PLANE == 0
        rest = Poly.of(PLANE) if is_whole else self._length - (first - lane)
        present = self._i32(lesser(builder, rest, PLANE))
        if self._scope.context.target.is_gpu:
            return WarpPlanes(builder, self._i32(lane), present)
        return VectorPlanes(builder, present)

    def _i32(self, small: Poly) -> Value:
        return self._builder.cast(self._builder.index(small), Elem.I32)
