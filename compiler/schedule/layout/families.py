"""How the threads of a GPU group share the loops over one shape.

Such loops form a *family*, and get one layout, so that tiles can pass between them in registers.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property

from klc.compiler.abi.targets import WARP
from klc.compiler.passes.cost import cost
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.extents import MODEST_EXTENT, powers_of_two, round_up_to_power_of_two
from klc.compiler.schedule.layout.alignment import choose_vectors
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.linear import COLUMN, ROW, blocked, fragment, interleaved
from klc.compiler.schedule.layout.loop_bodies import legal_unrolls
from klc.compiler.schedule.loops import (
    accesses_in,
    combines,
    longest,
    reductions,
    tiles_in,
    uses_planes,
)
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.compiler.schedule.widths import typical_length
from klc.lang.ir.ops import Atomic, Compute, Load, Opcode
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Buffer


def families_of(grid: Grid, most_threads: int, context: Scheduling) -> list[Family]:
    by_shape: dict[Hashable, list[LaneLoop]] = defaultdict(list)
    for loop in find(grid.body, LaneLoop):
        by_shape[loop if uses_planes(loop) else (loop.extents, loop.simd)].append(loop)
    families = []
    for loops in by_shape.values():
        tiles = _holdable_tiles(loops, grid)
        if len(loops[0].extents) == 1 or (
            tiles and context.choose("hold_tiles", loops[0].span, SWITCH, False)
        ):
            families.append(Family(loops, tiles, grid, most_threads, context))
        else:
            families += [Family([loop], [], grid, most_threads, context) for loop in loops]
    return families


def _holdable_tiles(loops: list[LaneLoop], grid: Grid) -> list[Buffer]:
    """The group's tiles that only `loops` touch, and only at each iteration's own element."""
    own = {
        access
        for loop in loops
        for access in accesses_in(loop.body)
        if access.index == tuple(map(Poly.of, loop.indices))
        and access.buffer.shape == loop.extents
        and not isinstance(access, Atomic)
    }
    excluded = {access.buffer for access in accesses_in(grid.body) if access not in own}
    excluded.update(tile for loop in loops for tile in tiles_in(loop.body))
    visited = {access.buffer for access in own}
    return [tile for tile in tiles_in(grid.body) if tile in visited - excluded]


class Family:
    def __init__(
        self,
        loops: list[LaneLoop],
        tiles: list[Buffer],
        grid: Grid,
        most_threads: int,
        context: Scheduling,
    ) -> None:
        """`tiles` go in registers if there is room."""
        self.loops, self._tiles = loops, tiles
        self._most_threads, self._context = most_threads, context
        self._groups, self._typical = product(grid.extents), typical_length(loops[0], grid, context)
        self._vectors = choose_vectors(loops, tiles, grid, context)
        self._length = longest(loops[0].extents[-1], grid)
        self._length += self._vectors.width - 1 if self._vectors.peel else 0
        """With the lanes that peeling may put before the row."""
        self.carries = bool(tiles) and len({loop in grid.body for loop in loops}) > 1
        """Whether its tiles last through a serial loop, as the totals of many rows do."""

    def threads_wanted(self, is_few: bool) -> int:
        """`is_few` says that the grid has too few groups to fill the device."""
        assumptions, policy = self._context.assumptions, self._context.policy
        most, each = self._most_threads, self._vectors.neighbours
        if not self._tiles and not is_few:
            # The fewer rows are under way, the likelier that a second pass finds one in cache.
            is_reread = len(self.loops) > 1 and assumptions.is_known(self._length)
            most = self._context.target.block_threads if is_reread else policy.block_threads
            if assumptions.is_known(self._length):
                most = max(most, self._threads_to_fill_device())

        def capacity(threads: int) -> int:
            if not (self._tiles or any(map(combines, self.loops))):
                return threads * each
            return threads * (4 * each if is_few else self._elements_held(threads))

        by_capacity: dict[int, int] = {}
        for count in powers_of_two(1, most):
            by_capacity.setdefault(capacity(count), count)
        total = product(self._rows_bound()) * self._length
        size = assumptions.magnitude(total, by_capacity)
        if size is not None:
            threads = by_capacity[size]
        elif assumptions.exceeds(total, capacity(most)):
            threads = most
        elif self._typical and not is_few:
            # A loop of several axes likely has as many rows, which want a whole block.
            rank = len(self.loops[0].extents)
            largest = WARP if rank == 1 else policy.block_threads
            threads = max(min(self._typical**rank // policy.uneven_share, largest), 1)
        else:
            threads = (
                WARP if assumptions.follows_data(total) and not is_few else policy.block_threads
            )
        # Fewer than four threads would use only part of each line that they ask for.
        few = assumptions.magnitude(total, [each, 2 * each]) if threads < 4 else None
        threads = max(threads, few // each if few else 4, WARP if uses_planes(self.loops[0]) else 1)
        # Narrow vectors need more to fill a sector, as long as each still has enough to do.
        while (
            self._tiles
            and 4 <= threads < policy.sector_bytes // self._vector_bytes
            and assumptions.exceeds(total, threads * policy.least_share * 2)
        ):
            threads *= 2
        return threads

    @property
    def _vector_bytes(self) -> int:
        """Of the narrowest tensor."""
        sizes = (op.buffer.elem.size for loop in self.loops for op in accesses_in(loop.body))
        return min(sizes, default=4) * self._vectors.neighbours

    @property
    def work(self) -> int | None:
        """The cost of all its iterations, if their number is a constant and they hold no tile."""
        count = None if self._tiles else product(self.loops[0].extents).constant
        return count and count * sum(cost(loop.body) for loop in self.loops)

    def can_hold_tiles(self, threads: int) -> bool:
        longest = threads * self._vectors.width * self._most_steps(threads)
        return not self._tiles or self._context.assumptions.at_most(self._length, longest)

    def layout(self, threads: int) -> LoopLayout:
        layout = self._patch(threads)
        turns, steps = self._turns(layout), self._steps(layout, threads)
        is_straight = steps is not None and (turns is not None or len(self.loops[0].extents) == 1)
        return LoopLayout(
            layout.patch,
            layout.width,
            turns,
            steps,
            unroll=self._unroll(layout) if steps is None else 1,
            peel=self._vectors.peel,
            windowed=self._vectors.windowed,
            held=tuple(self._tiles) if is_straight else (),
        )

    def registers_held(self, layout: LoopLayout) -> int:
        elements = (layout.turns or 1) * (layout.steps or 0) * layout.width
        return elements * (self._live_bytes + self._hoisted_bytes) // 4 if layout.held else 0

    @property
    def _hoisted_bytes(self) -> int:
        """Of the rows that are the same on each trip of a serial loop, which LLVM loads once."""
        rows = {
            op.buffer
            for loop in self.loops
            for op in find(loop.body, Load)
            if op.buffer.is_read_only and op.index == (Poly.of(loop.indices[-1]),)
        }
        return sum(each.elem.size for each in rows) if self.carries else 0

    def _threads_to_fill_device(self) -> int:
        """For each group, if only more than the usual number would keep memory busy."""
        policy, largest = self._context.policy, self._context.target.block_threads
        sizes = reversed(powers_of_two(2 * policy.block_threads, largest))
        by_groups = {policy.busy_threads // threads: threads for threads in sizes}
        assumptions = self._context.assumptions
        threads = by_groups.get(assumptions.magnitude(self._groups, by_groups) or 0, 1)
        is_long = threads == largest and assumptions.exceeds(self._length, policy.cluster_row)
        return self._most_threads if is_long else threads

    def _patch(self, threads: int) -> LoopLayout:
        context, loop, vectors = self._context, self.loops[0], self._vectors
        count, columns = product(loop.extents).constant, threads
        if count and loop.simd is None and not (vectors.peel or vectors.windowed):
            # Threads that would stand idle may as well take some of the others' lanes.
            width = min(vectors.width, round_up_to_power_of_two(-(-count // threads)))
            vectors = replace(vectors, width=width, neighbours=width)
        if len(loop.extents) > 1:
            is_free = threads >= WARP and loop.simd is None and vectors.width > 1
            if is_free and context.choose("fragments", loop.span, SWITCH, False):
                return LoopLayout(fragment(threads // WARP), width=2)
            legal = powers_of_two(WARP if uses_planes(loop) else 1, threads)
            spans = [count * vectors.neighbours for count in legal]
            length = Poly.of(self._typical) if self._typical else self._length
            span = context.assumptions.magnitude(length, spans) or spans[-1]
            columns = context.choose("columns", loop.span, legal, span // vectors.neighbours)
        arrange = interleaved if vectors.is_interleaved else blocked
        return LoopLayout(arrange(vectors.neighbours, columns, threads // columns), vectors.width)

    def _turns(self, layout: LoopLayout) -> int | None:
        context, (*leading, _) = self._context, self.loops[0].extents
        height = layout.patch.extent(ROW)
        if not leading or (height == 1 and not self._tiles):
            return None
        rows = math.prod(max(context.assumptions.facts.interval(each)[1], 0) for each in leading)
        turns = -(-rows // height) * layout.vectors(ROW)
        is_short = turns <= context.policy.straight_rows
        is_straight = is_short and context.choose("straight_rows", self.loops[0].span, SWITCH, True)
        return turns if is_straight else None

    def _steps(self, layout: LoopLayout, threads: int) -> int | None:
        if layout.vectors(COLUMN) > 1:
            return None  # Its vectors are narrow because its body is too long to repeat.
        context, span = self._context, layout.patch.extent(COLUMN)
        longest = span * self._most_steps(threads)
        bound = context.assumptions.bound(self._length, range(span, longest + 1, span))
        if bound is None or not context.choose("straight_steps", self.loops[0].span, SWITCH, True):
            return None
        return bound // span

    def _most_steps(self, threads: int) -> int:
        if not self._tiles:
            return 1
        held = self._elements_held(threads) // self._vectors.neighbours
        return max(self._context.policy.straight_steps, held)

    def _unroll(self, layout: LoopLayout) -> int:
        """More than 1 if a thread would otherwise wait for each load in turn."""
        context, span = self._context, layout.patch.extent(COLUMN)
        legal = min((legal_unrolls(loop, context) for loop in self.loops), key=len)
        if len(legal) == 1 or layout.vectors(COLUMN) > 1:
            return 1
        default, cheap = 1, context.policy.cheap_step
        loading = [loop for loop in self.loops if contains(loop.body, Load)]
        if loading and all(cost(loop.body) <= cheap for loop in self.loops):
            is_short = self._typical and self._typical <= 2 * span
            is_short = is_short or context.assumptions.at_most(self._length, 2 * span)
            default = 2 if is_short else legal[-1]
        return context.choose("unroll", self.loops[0].span, legal, default)

    def _rows_bound(self) -> list[Poly]:
        """The outer extents, with a constant in place of any that a chunk has cut."""
        interval = self._context.assumptions.facts.interval
        return [
            Poly.of(round_up_to_power_of_two(high))
            if (high := interval(rows)[1]) < MODEST_EXTENT
            else rows
            for rows in self.loops[0].extents[:-1]
        ]

    def _elements_held(self, threads: int) -> int:
        """How many iterations each of so many threads can take."""
        policy, each = self._context.policy, self._vectors.neighbours
        may_cluster = self._most_threads > self._context.target.block_threads
        in_cluster = may_cluster and threads > policy.cluster_block_threads
        room = policy.held_bytes_in_cluster if in_cluster else policy.held_bytes
        is_busy = sum(len(reductions(loop)) for loop in self.loops) >= policy.many_reductions
        is_cheap = sum(cost(loop.body) for loop in self.loops) <= policy.cheap_step
        if is_busy and is_cheap and self._live_bytes > 4 and not self.carries:
            room = policy.held_bytes_if_busy
        if self.carries and threads == policy.block_threads and any(map(combines, self.loops)):
            room = policy.carried_bytes
        return max(room // self._live_bytes // each, 1) * each

    @cached_property
    def _live_bytes(self) -> int:
        """For each iteration, of the tiles that are live at once."""
        users = {
            tile: [
                at
                for at, loop in enumerate(self.loops)
                if any(access.buffer is tile for access in accesses_in(loop.body))
            ]
            for tile in self._tiles
        }
        sizes = {tile: self._size_in_registers(tile) for tile in self._tiles}
        live = [
            sum(sizes[tile] for tile, at in users.items() if at[0] < gap <= at[-1])
            for gap in range(len(self.loops))
        ]
        return max(live) or 4

    def _size_in_registers(self, tile: Buffer) -> int:
        """What several loops widen is widened once, and then kept wide."""
        loads = {
            op.result for loop in self.loops for op in find(loop.body, Load) if op.buffer is tile
        }
        widenings = sum(
            op.opcode is Opcode.CAST and op.args[0] in loads
            for loop in self.loops
            for op in find(loop.body, Compute)
        )
        return max(tile.elem.size, 2 if widenings <= 1 else 4)
