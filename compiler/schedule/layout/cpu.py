"""Layouts for a CPU: one thread a group, and explicit vectors along each lane loop."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.extents import count_of, greater, lesser, powers_of_two
from klc.compiler.schedule.layout.layouts import GridLayout, LoopLayout, Panels, Peel, Tasks
from klc.compiler.schedule.layout.linear import blocked
from klc.compiler.schedule.layout.loop_bodies import fitted, legal_unrolls, with_shortcuts
from klc.compiler.schedule.layout.prefetches import (
    next_row_prefetches,
    strip_lookaheads,
    tile_prefetches,
)
from klc.compiler.schedule.layout.reuse import keep_rows
from klc.compiler.schedule.layout.tiles import place_tiles
from klc.compiler.schedule.loops import accesses_in, combines, longest, range_tests, uses_planes
from klc.compiler.schedule.ops import WIDEST_SQUARE, Grid, LaneLoop, TileProduct, TileTranspose
from klc.compiler.schedule.widths import (
    adjacent_accesses,
    gathers_short_rows,
    legal_widths,
    preferred_width,
)
from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import axes
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Accessor, Block, Forall, Load, Op, Opcode, Store
from klc.lang.ir.poly import ONE, ZERO, Poly, product
from klc.lang.ir.traverse import blocks, defined_in, find
from klc.lang.ir.values import Buffer, Value


def lay_out_for_cpu(host: Builder, grid: Grid, context: Scheduling) -> tuple[Grid, GridLayout]:
    """The grid with its rows kept in tiles, and its layout. The size of a task goes to `host`."""
    assumptions, policy = context.assumptions, context.policy

    def fits(length: Poly) -> bool:
        length = longest(length, grid)
        is_long = assumptions.follows_data(length) or assumptions.exceeds(length, policy.cached_row)
        return not is_long

    def is_scattered(load: Load, loop: Forall) -> bool:
        return not context.geometry.is_adjacent(load, loop.indices[-1])

    grid = keep_rows(grid, fits, is_scattered, context)
    read = {access.buffer for access in accesses_in(grid.body) if not isinstance(access, Store)}
    panels = {op.right: Panels(op.patch[1]) for op in find(grid.body, TileProduct)}
    loops = {
        loop: _loop_layout(loop, grid, read, panels, context) for loop in find(grid.body, LaneLoop)
    }
    ahead = Value(Elem.I64, "ahead")
    prefetches = next_row_prefetches(grid, ahead, context)
    lookaheads = strip_lookaheads(grid, context)
    for_tiles = tile_prefetches(grid, {op.left for op in lookaheads}, context)
    for loop, loads in (prefetches | for_tiles).items():
        loops[loop] = replace(loops[loop], prefetched=loads)
    groups = _groups_in_task(host, grid, bool(prefetches), context)
    # Neighbouring blocks of a product share their operands, and the last are the smallest.
    ascending = context.choose("ascending", grid.span, SWITCH, bool(panels), regroups=False)
    tasks = Tasks(groups, ahead if prefetches else None, ascending or grid.looks_back)
    tiles = place_tiles(grid, loops, policy.stack_bytes, context)
    tiles |= {tile: replace(tiles[tile], panels=each) for tile, each in panels.items()}
    return grid, GridLayout(tasks, loops, tiles, lookaheads=lookaheads)


def _groups_in_task(host: Builder, grid: Grid, prefetches: bool, context: Scheduling) -> Poly:
    """Enough to be worth handing to a thread."""
    policy, total = context.policy, count_of(host, grid.extents)
    if total == 1 or grid.looks_back:
        return ONE
    legal = powers_of_two(1, 4 * policy.task_cost)
    task_cost = context.choose("task_cost", grid.span, legal, policy.task_cost, regroups=False)
    groups = greater(host, Poly.of(task_cost) // greater(host, _group_cost(grid, context), 1), 1)
    share = total // (Poly.of(context.workers) * policy.tasks_per_thread)
    # Once there is work for two tasks, smaller ones let every thread have some.
    is_shared = host.relate(Opcode.LT, groups, total)
    smaller = lesser(host, groups, greater(host, share, groups.ceil_div(policy.task_parts)))
    groups = Poly.of(host.select(is_shared, host.index(smaller), host.index(groups)))
    least = lesser(host, share, policy.prefetched_groups) if prefetches else ONE
    return greater(host, groups, greater(host, least, 1))


def _group_cost(grid: Grid, context: Scheduling) -> Poly:
    """With the real length of each loop that the host knows."""
    assumptions, local = context.assumptions, {*grid.indices, *defined_in(grid.body)}

    def length(extent: Poly, loop: Op) -> Poly | int:
        if local.isdisjoint(extent.values()):
            return extent
        if isinstance(loop, LaneLoop) and not assumptions.follows_data(extent):
            return assumptions.facts.interval(extent)[1]
        return 1

    def lane_work(block: Block) -> Poly:
        work = ZERO
        for op in block:
            inner = (
                Poly.of(cost(op.body))
                if isinstance(op, LaneLoop)
                else lane_work(sum(blocks(op), ()))
            )
            work += inner * product(Poly.of(length(each, op)) for each in axes(op).values())
        return work

    return lane_work(grid.body) + cost(grid.body)


def _loop_layout(
    loop: LaneLoop, grid: Grid, read: set[Buffer], panels: dict[Buffer, Panels], context: Scheduling
) -> LoopLayout:
    if isinstance(loop, TileTranspose):
        size = find(loop.body, Store)[-1].buffer.elem.size
        side = min(context.target.vector_bytes // size, WIDEST_SQUARE)
        return fitted(LoopLayout(blocked(side), side), loop, context)
    is_short = loop.simd is None and gathers_short_rows(loop, grid, context)
    legal = legal_widths(loop, context)
    default = legal[0] if is_short else preferred_width(loop, context)
    for access in adjacent_accesses(loop, context):
        # Only then is a vector known to lie in one panel.
        if access.buffer in panels and panels[access.buffer].width in legal:
            default = panels[access.buffer].width
    width = context.choose("width", loop.span, legal, default)
    moving, shared = range_tests(loop)
    is_branchy = not moving and len(shared) >= context.policy.many_tests
    layout = LoopLayout(blocked(width), width, expects_shared_tests=is_branchy)
    if stores := _stores_to_stream(loop, read, context):
        layout = _streaming(layout, loop, stores, context)
    elif width > 1 and (plain := _row_stores(loop, context)):
        # Each unaligned vector of AVX-512 straddles two lines, which only a quick body notices.
        pays = context.target.has_mask_registers and cost(loop.body) <= context.policy.quick_body
        layout = replace(layout, peel=_peel(loop, plain[0], pays, context))
    if len(loop.extents) == 1 and width > 1 and layout.peel is None:
        layout = replace(layout, steps=_straight_steps(loop, width, context))
    if layout.steps is None:
        legal = legal_unrolls(loop, context)
        is_tiny = width == 1 and not stores and cost(loop.body) <= context.policy.cheap_step
        default = legal[-1] if is_tiny and not is_short else 1
        unroll = context.choose("unroll", loop.span, legal, default)
        layout = replace(layout, unroll=unroll)
    return with_shortcuts(fitted(layout, loop, context), loop, context)


def _straight_steps(loop: LaneLoop, width: int, context: Scheduling) -> int | None:
    """A short row takes its steps in a straight line, so that the next row can overlap it."""
    [length], longest = loop.extents, width * context.policy.straight_steps
    bound = context.assumptions.bound(length, range(width, longest + 1, width))
    if bound is None or not context.choose("straight_steps", loop.span, SWITCH, True):
        return None
    for value in length.values():
        context.assumptions.learn_divisor(value, width)
    return bound // width


def _stores_to_stream(loop: LaneLoop, read: set[Buffer], context: Scheduling) -> list[Accessor]:
    policy, exceeds = context.policy, context.assumptions.exceeds

    def pays(store: Accessor) -> bool:
        size = product(store.buffer.shape) * store.buffer.elem.size
        if store.access.cache == "streaming":
            return True
        return exceeds(size, policy.streamed_bytes) and (
            store.buffer not in effects(context.kernel.body).reads
            or exceeds(size, policy.streamed_bytes_if_reread)
        )

    return [
        store
        for store in _row_stores(loop, context)
        if store.buffer not in read
        and context.choose("stream", store.access.span, SWITCH, pays(store))
    ]


def _row_stores(loop: LaneLoop, context: Scheduling) -> list[Accessor]:
    """Those that fill a row of an argument or of scratch, from its start."""
    geometry, index, local = context.geometry, loop.indices[-1], defined_in(loop.body)
    return [
        access
        for access in adjacent_accesses(loop, context)
        if access in loop.body
        and not isinstance(access, Load)
        and access.buffer in geometry.addresses
        and geometry.step(access, index) == access.buffer.elem.size
        and local.isdisjoint(geometry.offset(access).values())
    ]


def _streaming(
    layout: LoopLayout, loop: LaneLoop, stores: list[Accessor], context: Scheduling
) -> LoopLayout:
    """Stores can bypass the caches only if they are aligned, or the row can be peeled until so."""
    geometry, assumptions, line = context.geometry, context.assumptions, context.target.line_bytes
    for store in stores:
        geometry.learn_alignment(store, line, assumptions)
    streaming = replace(layout, streamed=tuple(dict.fromkeys(store.buffer for store in stores)))
    if assumptions.facts.divisor(_row_start(loop, stores[0], context)) % line == 0:
        return streaming
    peel = _peel(loop, stores[0], True, context)
    return replace(streaming, peel=peel) if peel else layout


def _peel(loop: LaneLoop, store: Accessor, pays: bool, context: Scheduling) -> Peel | None:
    """One that aligns `store`, if it is legal and chosen."""
    assumptions = context.assumptions
    start, size = _row_start(loop, store, context), store.buffer.elem.size
    # Peeling by the address would let the address decide the order of a reduction.
    if combines(loop) or uses_planes(loop):
        return None
    pays = pays and not assumptions.at_most(loop.extents[-1] * size, context.policy.peeled_bytes)
    if not context.choose("peel", loop.span, SWITCH, pays, regroups=False):
        return None
    context.geometry.learn_alignment(store, size, assumptions)
    return None if assumptions.facts.divisor(start) % size else Peel(start, size)


def _row_start(loop: LaneLoop, store: Accessor, context: Scheduling) -> Poly:
    offset = context.geometry.offset(store).at({loop.indices[-1]: ZERO})
    return Poly.of(context.geometry.addresses[store.buffer]) + offset
