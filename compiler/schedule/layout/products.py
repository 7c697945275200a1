"""Layouts for a GPU's grid of products: totals in registers, and operands in swizzled stages."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from klc.compiler.abi.targets import WARP, WARPGROUP
from klc.compiler.lane.matrices import PANEL_BYTES, UNIT_BYTES
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.barriers import insert_barriers
from klc.compiler.schedule.layout.engine import Views, operand_views, with_staged_output
from klc.compiler.schedule.layout.layouts import (
    Blocks,
    GridLayout,
    LoopLayout,
    Panels,
    Pipeline,
    TileLayout,
)
from klc.compiler.schedule.layout.linear import (
    COLUMN,
    ROW,
    LinearLayout,
    blocked,
    fragment,
    interleaved,
)
from klc.compiler.schedule.layout.loop_bodies import fitted
from klc.compiler.schedule.layout.tiles import place_tiles
from klc.compiler.schedule.loops import accesses_in, combines, tiles_in
from klc.compiler.schedule.ops import LEAST_STAGES, Grid, LaneLoop, TileCopy, TileProduct
from klc.compiler.schedule.widths import adjacent_accesses
from klc.lang.ir.ops import Check, For, Load
from klc.lang.ir.poly import product
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Buffer


def lay_out_products(grid: Grid, context: Scheduling) -> tuple[Grid, GridLayout]:
    """The grid with its barriers, and its layout. All its products have one shape and unit."""
    products = find(grid.body, TileProduct)
    totals = replace(_totals_layout(products[0]), held=tuple(op.totals for op in products))
    operands = dict.fromkeys(tile for op in products for tile in (op.left, op.right))
    stage, least = sum(map(_bytes, operands)), LEAST_STAGES[products[0].unit]
    views = _engine_views(grid, products[0], len(operands), context)
    blocks = Blocks(1 << len(totals.patch.threads), has_producer=bool(views))
    blocks = replace(blocks, resident=_resident(blocks, totals, 3 * stage, context))
    room = (
        context.target.dynamic_shared_bytes // blocks.resident - context.policy.product_spare_bytes
    )

    outputs: Views = ()
    if views and (found := with_staged_output(grid, products[0], context)):
        staging, tile, view = found
        fits = (
            least * stage + _bytes(tile) <= room
            and tile.elem.size * products[0].shape[1] >= PANEL_BYTES
        )
        if fits and context.choose("stage_output", grid.span, SWITCH, True, regroups=False):
            grid, outputs, room = staging, ((tile, view),), room - _bytes(tile)
    legal = range(least, min(room // stage, 2 * context.policy.most_stages) + 1)
    default = min(legal[-1], context.policy.most_stages)
    stages = context.choose("stages", grid.span, legal, default, regroups=False)

    loops = {
        loop: _loop_layout(loop, operands, totals, outputs, context)
        for loop in find(grid.body, LaneLoop)
    }
    tiles = place_tiles(grid, loops, 0, context)
    for tile, copies in (
        *((each, stages) for each in operands),
        *((each, 1) for each, _ in outputs),
    ):
        tiles[tile] = TileLayout("staged", copies * _bytes(tile), panels=_panels(tile))
    grid = replace(grid, body=insert_barriers(grid.body, tiles.keys(), repeats=False))
    [trips] = (each for each in find(grid.body, For) if products[0] in each.body)
    return grid, GridLayout(blocks, loops, tiles, {trips: Pipeline(stages, totals, views)})


def _engine_views(grid: Grid, op: TileProduct, operands: int, context: Scheduling) -> Views:
    """With a producer, no thread may stop early or wait for the whole block."""
    touched = [each for each in accesses_in(grid.body) if each.buffer not in tiles_in(grid.body)]
    written = {each.buffer for each in touched if each.effect.writes}
    sources = {load.buffer for copy in find(grid.body, TileCopy) for load in find(copy.body, Load)}
    is_possible = (
        op.unit == "wgmma"
        and not contains(grid.body, Check)
        and not any(map(combines, find(grid.body, LaneLoop)))
        and written.isdisjoint(sources)
    )
    views = operand_views(grid, operands, context) if is_possible else ()
    return views if views and context.choose("engine", grid.span, SWITCH, True, False) else ()


def _loop_layout(
    loop: LaneLoop,
    operands: Container[Buffer],
    totals: LoopLayout,
    outputs: Views,
    context: Scheduling,
) -> LoopLayout:
    touched = [op.buffer for op in accesses_in(loop.body)]
    if filled := [tile for tile in touched if tile in operands]:
        layout = _fill_layout(loop, filled[0], 1 << len(totals.patch.threads), context)
    else:
        layout = replace(totals, outputs=tuple(each for each in outputs if each[0] in touched))
    for access in adjacent_accesses(loop, context):
        vector = min(layout.width * access.buffer.elem.size, context.target.vector_bytes)
        context.geometry.learn_alignment(access, vector, context.assumptions)
    layout = fitted(layout, loop, context)
    # Only a block on the edge is ragged, and its code is long enough as it is.
    return layout if filled else replace(layout, always_masks=True)


def _totals_layout(op: TileProduct) -> LoopLayout:
    (rows, columns, _), (height, width) = op.shape, op.patch
    if op.unit == "fma":
        patch, vector = _fma_patch(op)
    else:
        warps = WARPGROUP // WARP if op.unit == "wgmma" else 1
        patch, vector = fragment(warps).in_registers(COLUMN, width // 8), 2
        patch = patch.in_registers(ROW, height // patch.extent(ROW))
        patch = patch.in_threads(COLUMN, columns // width).in_threads(ROW, rows // height)
    layout = LoopLayout(patch, vector)
    return replace(layout, turns=layout.vectors(ROW), steps=layout.vectors(COLUMN))


def _fma_patch(op: TileProduct) -> tuple[LinearLayout, int]:
    """A thread holds neighbours only along a side whose tile has them side by side, so that it
    reads whole units, and a warp's reads fall in different banks."""
    (rows, columns, _), (height, width) = op.shape, op.patch
    unit = UNIT_BYTES // op.left.elem.size
    down, across = (
        1 if axis else min(unit, n) for axis, n in zip(op.depth_axes, op.patch, strict=True)
    )
    patch = LinearLayout(2).in_registers(COLUMN, across).in_registers(ROW, down)
    patch = patch.in_threads(COLUMN, 8).in_threads(ROW, 4)
    patch = patch.in_threads(COLUMN, columns // width // 8).in_threads(ROW, rows // height // 4)
    return patch.in_registers(COLUMN, width // across).in_registers(ROW, height // down), across


def _fill_layout(loop: LaneLoop, tile: Buffer, threads: int, context: Scheduling) -> LoopLayout:
    """Each thread takes whole units, unless the rows that it reads are not aligned."""
    is_copy = isinstance(loop, TileCopy)
    rows, length = (extent.constant or 0 for extent in (tile.shape if is_copy else loop.extents))
    width = UNIT_BYTES // tile.elem.size
    columns = min(length // width, threads)
    patch = blocked(width, columns, threads // columns)
    if not is_copy and not _has_aligned_loads(loop, context):
        width = min(width, max(length // WARP, 1))
        patch = interleaved(width, length // width, max(threads * width // length, 1))
    turns = -(-rows // patch.extent(ROW))
    return LoopLayout(patch, width, turns, steps=length // patch.extent(COLUMN))


def _has_aligned_loads(loop: LaneLoop, context: Scheduling) -> bool:
    """Whether its rows start on whole units, whatever their address."""
    geometry, index = context.geometry, loop.indices[-1]
    loads = [op for op in adjacent_accesses(loop, context) if isinstance(op, Load)]
    for load in loads:
        geometry.learn_alignment(load, UNIT_BYTES, context.assumptions)
    starts = (geometry.offset(load).split(index)[1] for load in loads)
    return all(context.assumptions.facts.divisor(start) % UNIT_BYTES == 0 for start in starts)


def _resident(blocks: Blocks, totals: LoopLayout, shared: int, context: Scheduling) -> int:
    """Two if there is room, since they hide each other's first loads and epilogues."""
    target, policy = context.target, context.policy
    held = sum(tile.elem.size // 4 for tile in totals.held) << len(totals.patch.registers)
    # Without copies to address, a thread needs few registers beside its totals.
    each = held + (policy.roomy_registers if blocks.has_producer else held)
    has_room = 2 * (shared + policy.product_spare_bytes) <= target.dynamic_shared_bytes
    return 2 if has_room and 2 * blocks.block_threads * each <= target.registers else 1


def _bytes(tile: Buffer) -> int:
    return (product(tile.shape).constant or 0) * tile.elem.size


def _panels(tile: Buffer) -> Panels:
    return Panels(min(tile.shape[1].constant or 0, PANEL_BYTES // tile.elem.size), is_swizzled=True)
