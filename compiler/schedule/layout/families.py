"""How the threads of a GPU group share the loops over one extent, given its size and alignment."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.assumptions import powers_of_two, round_up_to_power_of_two
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.layout.layouts import Peel, Spread
from klc.compiler.schedule.loops import (
    Touch,
    is_ordered,
    reductions,
    tiles_in,
    touches,
    uses_planes,
)
from klc.compiler.schedule.widths import BLOCK_THREADS, WARP, adjacent_accesses, lane_width
from klc.lang.ir.ops import Atomic, Compute, Forall, Load, Opcode
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.traverse import contains, defined_in, find
from klc.lang.ir.values import Buffer

LARGEST_BLOCK = 1024
CLUSTER_BLOCK = 128
"""The least block of a cluster. Small ones let many rows, in different phases, run together."""
_MOST_STEPS = 10
_CHEAP = 96
_UNROLL = 4


def register_room(in_cluster: bool) -> int:
    """How many bytes of its rows a thread holds. A cluster's exchanges are slow, so there, more."""
    return 256 if in_cluster else 160


def families_of(grid: Forall, most_threads: int, context: Context) -> list[Family]:
    by_extent: dict[object, list[Forall]] = defaultdict(list)
    for loop in find(grid.body, Forall):
        is_row = len(loop.extents) == 1 and not uses_planes(loop)
        by_extent[(loop.extents, loop.simd) if is_row else loop].append(loop)
    uses: dict[Buffer, list[Touch]] = defaultdict(list)
    for access in touches(grid.body):
        uses[access.buffer].append(access)
    tiles = tiles_in(grid.body)
    families = []
    for loops in by_extent.values():
        own = {
            access
            for loop in loops
            for access in touches(loop.body)
            if access.index == (Poly.of(loop.indices[0]),)
            and access.buffer.shape == loop.extents
            and not isinstance(access, Atomic)
        }
        private = {tile for loop in loops for tile in tiles_in(loop.body)}
        held = [tile for tile in tiles if tile not in private and own.issuperset(uses[tile])]
        width = max(lane_width(loop, context) for loop in loops)
        families.append(Family(context, loops, held, width, most_threads))
    return families


@dataclass
class Family:
    """Loops over one extent. They share a spread, so that tiles can pass in registers."""

    context: Context
    loops: list[Forall]
    tiles: list[Buffer]
    width: int
    most_threads: int
    interleaved: bool = False
    peel: Peel | None = None

    def align(self, grid: Forall, by_address: bool) -> None:
        """Chooses between narrower vectors, peeling and interleaving, if rows are not aligned."""
        geometry, assumptions = self.context.geometry, self.context.assumptions
        widest = self.context.target.vector_bytes
        starts: list[tuple[Touch, Poly]] = []
        for loop in self.loops:
            for access in adjacent_accesses(loop, self.context):
                geometry.learn_alignment(access, widest)
                if access.buffer not in self.tiles:
                    starts.append((access, geometry.offset(access).at({loop.indices[-1]: ZERO})))
        for value in self._length.values():
            assumptions.learn_divisor(value, self.width)

        def aligned_lanes(access: Touch, start: Poly) -> int:
            size = access.buffer.elem.size
            if by_address and access.buffer in geometry.addresses:
                start += Poly.of(geometry.addresses[access.buffer])
            if all(geometry.step(access, loop.indices[-1]) != size for loop in self.loops):
                start += size
            divisor = math.gcd(assumptions.facts.divisor(start), widest)
            return self.width if divisor >= min(widest, self.width * size) else divisor // size

        tiles = tiles_in(grid.body)
        in_memory = [pair for pair in starts if pair[0].buffer not in tiles]
        if self.loops[0].simd is not None:
            return
        if not in_memory:
            # Strided accesses coalesce best when neighbouring threads take neighbouring iterations.
            self.interleaved = not starts and not any(map(is_ordered, self.loops))
            return
        access, start = min(in_memory, key=lambda pair: aligned_lanes(*pair))
        lanes, size = aligned_lanes(access, start), access.buffer.elem.size
        if lanes == self.width or any(map(is_ordered, self.loops)):
            return
        if lanes * size >= widest // 2 and lanes > 1:
            self.width = lanes
        elif self._may_peel(grid, start, size):
            self.peel = Peel(start, size)
        else:
            self.interleaved = True

    def threads_wanted(self, is_few: bool) -> int:
        assumptions, loop, most = self.context.assumptions, self.loops[0], self.most_threads
        combines = any(reductions(each) or is_ordered(each) for each in self.loops)
        is_row_of_input = assumptions.is_known(self._length)
        if not self.tiles and not is_few:
            # The fewer rows are under way, the likelier that a second pass finds one in cache.
            most = LARGEST_BLOCK if len(self.loops) > 1 and is_row_of_input else BLOCK_THREADS

        def capacity(threads: int) -> int:
            if not (self.tiles or combines):
                return threads * self.width
            return threads * (4 * self.width if is_few else self._elements_held(threads))

        choices = {capacity(threads): threads for threads in powers_of_two(1, most)}
        total = product(self._rows_bound()) * (self._length + self._slack)
        size = assumptions.magnitude(total, choices)
        if size is not None:
            threads = choices[size]
        elif assumptions.exceeds(total, capacity(most)):
            threads = most
        else:
            threads = WARP if assumptions.follows_data(total) and not is_few else BLOCK_THREADS
        # Fewer than four threads would use only part of each line that they ask for.
        few = assumptions.magnitude(total, [self.width, 2 * self.width]) if threads < 4 else None
        return max(threads, few // self.width if few else 4, WARP if uses_planes(loop) else 1)

    def spread(self, threads: int) -> Spread:
        assumptions, loop, length = self.context.assumptions, self.loops[0], self._length
        columns = threads
        if len(loop.extents) > 1:
            least = WARP if uses_planes(loop) else 1
            classes = [count * self.width for count in powers_of_two(least, threads)]
            columns = (assumptions.magnitude(length, classes) or classes[-1]) // self.width
        span = columns * self.width
        most = max(_MOST_STEPS, self._elements_held(threads) // self.width) if self.tiles else 1
        bound = assumptions.bound(length + self._slack, range(span, span * most + 1, span))
        steps = None if bound is None else bound // span
        unroll = 1
        if steps is None and all(map(_gains_from_unrolling, self.loops)):
            unroll = (assumptions.magnitude(length, [2 * span]) or _UNROLL * span) // span
        return Spread(self.width, columns, steps, unroll, self.interleaved, self.peel)

    @property
    def _length(self) -> Poly:
        return self.loops[0].extents[-1]

    @property
    def _slack(self) -> int:
        return self.width - 1 if self.peel else 0

    def _rows_bound(self) -> list[Poly]:
        """The outer extents, with a constant in place of any that a chunk has cut."""
        interval = self.context.assumptions.facts.interval
        return [
            Poly.of(round_up_to_power_of_two(high))
            if (high := interval(rows)[1]) < 1 << 20
            else rows
            for rows in self.loops[0].extents[:-1]
        ]

    def registers_held(self, spread: Spread) -> int:
        return (spread.steps or 0) * self.width * self._live_bytes // 4 if self.tiles else 0

    def _elements_held(self, threads: int) -> int:
        """How many iterations each of so many threads can take."""
        room = register_room(threads > CLUSTER_BLOCK and self.most_threads > LARGEST_BLOCK)
        return max(room // self._live_bytes // self.width, 1) * self.width

    @cached_property
    def _live_bytes(self) -> int:
        """For each iteration, of the tiles that are live at once."""
        users = {
            tile: [
                at
                for at, loop in enumerate(self.loops)
                if any(access.buffer is tile for access in touches(loop.body))
            ]
            for tile in self.tiles
        }
        sizes = {tile: self._size_in_registers(tile) for tile in self.tiles}
        live = [
            sum(sizes[tile] for tile, at in users.items() if at and at[0] < gap <= at[-1])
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

    def _may_peel(self, grid: Forall, start: Poly, size: int) -> bool:
        """Peeling costs a vector for each row, and needs a start that every loop can compute."""
        return (
            len(self.loops[0].extents) == 1
            and self.width * size == self.context.target.vector_bytes
            and defined_in(grid.body).isdisjoint(start.values())
            and self.context.assumptions.exceeds(self._length, 64 * self.width)
        )


def _gains_from_unrolling(loop: Forall) -> bool:
    """Whether a thread would otherwise wait for each load in turn.

    Each thread chooses for itself between unrolled and single steps, so none may need another.
    """
    is_coupled = is_ordered(loop) or uses_planes(loop)
    return contains(loop.body, Load) and cost(loop.body) <= _CHEAP and not is_coupled
