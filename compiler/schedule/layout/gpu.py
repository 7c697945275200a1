"""Layouts for a GPU: part of a warp, a block or a cluster for each group, by the size of its rows.

Nothing here depends on an address if the launch combines values, since that would let addresses
change the bits of a result.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.abi.targets import WARP
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.extents import powers_of_two
from klc.compiler.schedule.layout.barriers import insert_barriers
from klc.compiler.schedule.layout.families import Family, families_of
from klc.compiler.schedule.layout.layouts import Blocks, GridLayout, LoopLayout
from klc.compiler.schedule.layout.loop_bodies import fitted, with_shortcuts
from klc.compiler.schedule.layout.occupancy import choose_resident
from klc.compiler.schedule.layout.reuse import keep_rows
from klc.compiler.schedule.layout.tiles import place_tiles, shared_size
from klc.compiler.schedule.loops import (
    ARITHMETIC,
    accesses_in,
    combines,
    is_ordered,
    longest,
    reductions,
    uses_planes,
)
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.lang.elements import Elem
from klc.lang.ir.ops import Allocate, Atomic, Check, For, Op
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import contains, defined_in, find, walk


def lay_out_for_gpu(grid: Grid, context: Scheduling) -> tuple[Grid, GridLayout]:
    """The grid with its rows kept in tiles and its barriers, and its layout."""
    target, policy = context.target, context.policy
    may_cluster = _may_cluster(grid, context)
    most = (
        target.block_threads // 2 * target.cluster_blocks if may_cluster else target.block_threads
    )
    # Every warp of a group runs its scalar code.
    if _has_long_chain(grid, context) and not _has_few_groups(grid, context):
        most, may_cluster = WARP, False
    room = policy.held_bytes_in_cluster if may_cluster else policy.held_bytes

    def fits(length: Poly) -> bool:
        return context.assumptions.at_most(longest(length, grid), most * room // Elem.F32.size)

    grid = keep_rows(grid, fits, lambda load, loop: True, context)
    families = families_of(grid, most, context)
    threads = _threads(grid, families, most, context)
    layouts = {family: family.layout(threads) for family in families}
    blocks = _blocks(grid, layouts, threads, may_cluster, context)
    loops = {
        loop: with_shortcuts(fitted(layout, loop, context), loop, context)
        for family, layout in layouts.items()
        for loop in family.loops
    }
    shared = _room_for_tiles(context) // blocks.groups if blocks.cluster == 1 else 0
    tiles = place_tiles(grid, loops, shared, context)
    # A cluster makes each exchange just once, and a group that is waited for cannot queue.
    may_take_turns = blocks.cluster == 1 and not grid.looks_back
    if may_take_turns and any(tile.space == "scratch" for tile in tiles.values()):
        blocks = replace(blocks, scratch_bytes=policy.scratch_bytes)
    if threads > 1:
        own = {tile for tile, layout in tiles.items() if layout.space in ("registers", "private")}
        repeats = blocks.scratch_bytes is not None
        grid = replace(grid, body=insert_barriers(grid.body, own, repeats))
    if 1 < threads < WARP and blocks.block_threads % WARP == 0 and not blocks.takes_turns:
        blocks = replace(blocks, move_together=_all_take_one_path(grid))
    return grid, GridLayout(blocks, loops, tiles)


def _all_take_one_path(grid: Grid) -> bool:
    """Whether the host alone decides which exchanges each group makes."""
    local = {*grid.indices, *defined_in(grid.body)}

    def is_fixed(*polys: Poly) -> bool:
        return all(local.isdisjoint(poly.values()) for poly in polys)

    def is_shared(op: Op) -> bool:
        match op:
            case LaneLoop():
                return not is_ordered(op) or is_fixed(*op.extents)
            case For(running=None) if is_fixed(Poly.of(op.count)):
                return all(map(is_shared, op.body))
        return all(isinstance(each, ARITHMETIC) for each in walk((op,))) or not op.nested

    return all(map(is_shared, grid.body))


def _room_for_tiles(context: Scheduling) -> int:
    return context.target.shared_bytes - context.policy.exchange_bytes


def _threads(grid: Grid, families: list[Family], most: int, context: Scheduling) -> int:
    is_few = _has_few_groups(grid, context)
    # Threads that only slight work wants would stand idle through the rest, holding registers.
    slight = (
        max((family.work or 0 for family in families), default=0) // context.policy.slight_share
    )
    weighty = [family for family in families if family.work is None or family.work >= slight]
    default = max((family.threads_wanted(is_few) for family in weighty), default=1)
    block = context.target.block_threads
    if default > block and not all(family.can_hold_tiles(default) for family in families):
        default = block
    least = WARP if any(map(uses_planes, find(grid.body, LaneLoop))) else 1
    default = min(max(default, least), most)
    return context.choose("threads", grid.span, powers_of_two(least, most), default)


def _has_few_groups(grid: Grid, context: Scheduling) -> bool:
    return context.assumptions.at_most(product(grid.extents), context.policy.few_groups)


def _has_long_chain(grid: Grid, context: Scheduling) -> bool:
    """Whether group scope has a long serial loop with no work for lanes."""
    in_lanes = {op for loop in find(grid.body, LaneLoop) for op in find(loop.body, For)}
    chains = (op for op in find(grid.body, For) if not contains(op.body, LaneLoop))
    counts = (longest(Poly.of(op.count), grid) for op in chains if op not in in_lanes)
    assumptions, short = context.assumptions, context.policy.short_loop_in_group
    return not all(assumptions.follows_data(n) or assumptions.at_most(n, short) for n in counts)


def _blocks(
    grid: Grid,
    layouts: dict[Family, LoopLayout],
    threads: int,
    may_cluster: bool,
    context: Scheduling,
) -> Blocks:
    target, policy, span = context.target, context.policy, grid.span
    holds_tiles = any(layout.held for layout in layouts.values())
    loops = find(grid.body, LaneLoop)
    is_busy = sum(len(reductions(loop)) for loop in loops) >= policy.many_reductions
    is_split = holds_tiles and may_cluster and not (is_busy and threads <= policy.block_threads)
    block = policy.cluster_block_threads if is_split else target.block_threads
    largest = min(target.cluster_blocks, max(threads // WARP, 1)) if may_cluster else 1
    clusters = powers_of_two(max(threads // target.block_threads, 1), largest)
    cluster = context.choose("cluster", span, clusters, min(max(threads // block, 1), largest))

    is_alone = threads > WARP or product(grid.extents) == 1 or grid.looks_back
    usual = 1 if is_alone else policy.shared_block_threads // threads
    legal_groups = powers_of_two(1, 1 if is_alone else 2 * usual)
    in_registers = {tile for layout in layouts.values() for tile in layout.held}
    if usual > 1 and (size := shared_size(grid, in_registers, context)):
        with_room = [each for each in legal_groups if each * size <= _room_for_tiles(context)]
        usual = min(usual, max(with_room, default=usual))
    groups = context.choose("groups", span, legal_groups, usual)
    blocks = Blocks(threads, cluster, groups)
    resident = choose_resident(grid, layouts, blocks, is_busy, context)
    blocks = replace(blocks, resident=resident)

    # A thread that shuffles is apt to hold part of a row, and has no registers to spare.
    shuffles = threads > 1 and any(combines(loop) or uses_planes(loop) for loop in loops)
    legal, early = (0, policy.early_bytes), 0 if shuffles else policy.early_bytes
    return replace(blocks, early_bytes=context.choose("early_bytes", span, legal, early, False))


def _may_cluster(grid: Grid, context: Scheduling) -> bool:
    """A cluster makes each exchange just once, and no block may stop before the last one.

    A check before the first loop stops all of its blocks or none.
    """
    loops = find(grid.body, LaneLoop)
    places = [at for at, op in enumerate(grid.body) if isinstance(op, LaneLoop)]
    inside = {op for loop in loops for op in accesses_in(loop.body)}
    alone = [op for op in accesses_in(grid.body) if op not in inside]
    return (
        context.target.cluster_blocks > 1
        and not contains(grid.body, Allocate)
        and all(loop in grid.body for loop in loops)
        and not any(map(is_ordered, loops))
        and not (places and contains(grid.body[places[0] : places[-1] + 1], Check))
        and not any(isinstance(op, Atomic) or op.access.unordered for op in alone)
    )
