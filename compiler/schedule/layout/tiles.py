"""Places tiles: in registers, in shared memory or on the stack, or else in scratch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set

from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.extents import MODEST_EXTENT, powers_of_two
from klc.compiler.schedule.lane_tiles import lane_tile_shape
from klc.compiler.schedule.layout.layouts import LoopLayout, TileLayout
from klc.compiler.schedule.loops import is_ordered, tiles_in
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer

_ALIGNMENT = 16


def place_tiles(
    grid: Grid,
    loops: Mapping[LaneLoop, LoopLayout],
    room: int,
    context: Scheduling,
    settled: Mapping[Buffer, TileLayout] | None = None,
) -> dict[Buffer, TileLayout]:
    """`room` is the shared memory of one group, or the stack of one CPU thread."""
    on_gpu, placed = context.target.is_gpu, dict(settled or {})
    for loop, layout in loops.items():
        elements = (layout.turns or 1) * (layout.steps or 1) * layout.width
        for tile in layout.held:
            placed.setdefault(tile, TileLayout("registers", elements * tile.elem.size))
        for tile in tiles_in(loop.body):
            shape = lane_tile_shape(tile, context.assumptions)
            assert shape is not None, "the mapping gives large tiles to groups"
            size = max(math.prod(shape), 1) * tile.elem.size * layout.width
            needed = 0 if on_gpu else size * _copies_of_body(loop, layout)
            if needed <= room:
                placed[tile], room = TileLayout("private", size, shape), room - needed
            else:
                placed[tile] = TileLayout("scratch", size, shape)
    for tile in tiles_in(grid.body):
        if tile not in placed:
            placed[tile] = _group_tile(tile, room, context)
            room -= placed[tile].size or 0
    return placed


def shared_size(grid: Grid, in_registers: Set[Buffer], context: Scheduling) -> int:
    """The bytes of the tiles that a group's threads share, as far as they have a bound."""
    own = in_registers | {t for loop in find(grid.body, LaneLoop) for t in tiles_in(loop.body)}
    return sum(_bounded_size(tile, context) or 0 for tile in tiles_in(grid.body) if tile not in own)


def _copies_of_body(loop: LaneLoop, layout: LoopLayout) -> int:
    """At most. Each has private tiles of its own, so that one's masks do not spill another's."""
    versions = 4 if is_ordered(loop) else 2
    return versions * (layout.steps or layout.unroll)


def _group_tile(tile: Buffer, room: int, context: Scheduling) -> TileLayout:
    size = _bounded_size(tile, context)
    if size is None or size > room:
        return TileLayout("scratch")
    near = TileLayout("shared" if context.target.is_gpu else "private", size)
    spaces = near.space, "scratch"
    is_near = context.choose("space", tile.span, spaces, near.space, regroups=False) == near.space
    return near if is_near else TileLayout("scratch")


def _bounded_size(tile: Buffer, context: Scheduling) -> int | None:
    assumptions, size = context.assumptions, tile.elem.size
    # A CPU's scratch is as quick as its stack, and is not worth a guard.
    classes = powers_of_two(16, context.target.shared_bytes)
    for extent in tile.shape:
        most = assumptions.facts.interval(extent)[1]
        if (bound := most if most <= MODEST_EXTENT else assumptions.bound(extent, classes)) is None:
            return None
        size *= max(bound, 1)
    return size + -size % _ALIGNMENT
