"""Checks the scheduler's two forms: a distributed kernel, and one with its layouts."""

from __future__ import annotations

from klc.compiler.abi.targets import WARP, Target
from klc.compiler.lane.matrices import ROW_THREADS
from klc.compiler.schedule.layout.layouts import Blocks, GridLayout, LoopLayout, Schedule
from klc.compiler.schedule.layout.linear import COLUMN, ROW, Basis, blocked
from klc.compiler.schedule.loops import accesses_in, is_ordered, tiles_in, uses_planes
from klc.compiler.schedule.ops import (
    AwaitProduct,
    Grid,
    GroupBarrier,
    LaneLoop,
    ReleaseTile,
    RowLoop,
    TileProduct,
)
from klc.lang.ir import ops
from klc.lang.ir.ops import PLANE, KernelIR, Op
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import contains, find, split_preamble, state, walk
from klc.lang.ir.values import Cell, Value
from klc.lang.ir.verifier import Verifier, check_types, require

_ON_HOST = (
    ops.Compute | ops.Declare | ops.Get | ops.Set | ops.Accumulate | ops.Allocate | ops.Load
    | ops.If | ops.For | ops.While | ops.Check | ops.Assume | Grid
)  # fmt: skip
_IN_GRID = _ON_HOST | ops.Store | ops.Atomic | ops.Prefix | ops.Plane | ops.Print


def verify_grids(kernel: KernelIR, *given: Value) -> None:
    """`given` are the values that the host has beside the kernel's own."""
    _GridVerifier(given).kernel(kernel)


def verify_schedule(schedule: Schedule) -> None:
    _GridVerifier([schedule.workers]).kernel(schedule.kernel)
    for grid in find(schedule.kernel.body, Grid):
        require(grid in schedule.layouts, "a grid has no layout", grid)
        _check_grid(grid, schedule.layouts[grid], schedule.target)


class _GridVerifier(Verifier):
    narrow_opcodes = Verifier.narrow_opcodes | {ops.Opcode.MIN, ops.Opcode.MAX}

    def kernel(self, kernel: KernelIR) -> None:
        self._in_grid = {op for grid in find(kernel.body, Grid) for op in walk(grid.body)}
        # The caller's tensors are placed by their strides, so nothing need compute their shapes.
        self.visible |= dict.fromkeys(op.result for op in split_preamble(kernel)[0])
        super().kernel(kernel)

    def check(self, op: Op, parent: Op | None) -> None:
        check_types(op)
        if op not in self._in_grid:
            require(isinstance(op, _ON_HOST), "the host cannot run this", op)
        elif not isinstance(
            op, LaneLoop | RowLoop | GroupBarrier | TileProduct | AwaitProduct | ReleaseTile
        ):
            require(isinstance(op, _IN_GRID) and not isinstance(op, Grid), "not for a group", op)
        match op:
            case Grid():
                own = {each.cell for each in find(op.body, ops.Declare)}
                cells = {each for inner in walk(op.body) for each in state(inner)}
                is_closed = all(each in own for each in cells if isinstance(each, Cell))
                require(is_closed, "a grid mentions a cell from outside", op)
            case LaneLoop():
                waits = contains(op.body, ops.Forall, GroupBarrier, TileProduct)
                require(not waits, "a lane holds a parallel loop or a barrier", op)
            case RowLoop():
                is_flat = all(len(each.indices) == 1 for each in find((op,), ops.Forall))
                require(is_flat and not contains(op.body, RowLoop, TileProduct), "not a row", op)
            case ops.Prefix():
                has_one_axis = isinstance(parent, LaneLoop) and len(parent.indices) == 1
                require(has_one_axis, "a scan outside a lane loop with one axis", op)


def _check_grid(grid: Grid, layout: GridLayout, target: Target) -> None:
    blocks = layout.workers if isinstance(layout.workers, Blocks) else Blocks(threads=1)
    require(isinstance(layout.workers, Blocks) == target.is_gpu, "a layout of another device", grid)
    require(blocks.block_threads <= target.block_threads, "a block is too large", grid)
    require(blocks.cluster <= target.cluster_blocks, "a cluster is too large", grid)
    require(blocks.groups == 1 or blocks.threads <= WARP, "groups share a block's barrier", grid)
    if grid.looks_back or blocks.cluster > 1:
        is_alone = blocks.groups == 1 and not blocks.takes_turns
        require(is_alone, "a group that others wait for shares or takes turns", grid)
    require(layout.tiles.keys() == set(tiles_in(grid.body)), "a tile has no place", grid)
    shared = sum(tile.size or 0 for tile in layout.tiles.values() if tile.space == "shared")
    require(shared * blocks.groups <= target.shared_bytes, "tiles overfill shared memory", grid)
    shared += sum(tile.size or 0 for tile in layout.tiles.values() if tile.space == "staged")
    require(shared <= target.dynamic_shared_bytes, "operands overfill shared memory", grid)

    loops, rows = find(grid.body, LaneLoop), find(grid.body, RowLoop)
    require({*layout.loops, *layout.rows} == {*loops, *rows}, "a loop has no layout", grid)
    in_rows = {loop for row in rows for loop in find(row.body, LaneLoop)}
    for loop in loops:
        threads = ROW_THREADS if loop in in_rows else blocks.threads
        _check_loop(loop, layout.loops[loop], threads, target)
    registers = {tile for tile, home in layout.tiles.items() if home.space == "registers"}
    totals = {op.totals for op in layout.products}
    require(totals <= registers, "totals are not in registers", grid)
    for tile in registers - {tile for row in rows for tile in layout.rows[row].held}:
        own = [
            (layout.loops[loop], access)
            for loop in loops
            for access in accesses_in(loop.body)
            if access.buffer is tile and access.index == tuple(map(Poly.of, loop.indices))
        ]
        uses = [access for access in accesses_in(grid.body) if access.buffer is tile]
        require(len(own) == len(uses), f"a thread touches another's part of {tile.name!r}", grid)
        shapes = {(by.patch, by.width, by.turns, by.steps, by.peel, by.held) for by, _ in own}
        require(len(shapes) <= 1, f"{tile.name!r} changes its layout in registers", grid)


def _check_loop(loop: LaneLoop, layout: LoopLayout, threads: int, target: Target) -> None:
    patch, bits = layout.patch, layout.width.bit_length() - 1
    require(1 << len(patch.threads) == threads, "a patch does not use the group's threads", loop)
    vector = tuple(Basis(COLUMN, layout.lane_stride << bit) for bit in range(bits))
    require(patch.registers[:bits] == vector, "a vector does not lie evenly along a row", loop)
    require(len(loop.indices) > 1 or patch.extent(ROW) == 1, "rows in a loop with one axis", loop)
    require(layout.unroll == 1 or layout.vectors(COLUMN) == 1, "steps unrolled out of order", loop)
    if layout.held:
        has_rows = layout.turns is not None or len(loop.indices) == 1
        require(has_rows and layout.steps is not None, "registers are indexed in a loop", loop)
    if is_ordered(loop):
        in_order = patch == blocked(layout.width, threads) and not layout.peel
        require(in_order and layout.unroll == 1, "an ordered loop is laid out of order", loop)
    if uses_planes(loop):
        lanes = patch.threads if target.is_gpu else patch.registers
        plane = blocked(PLANE).registers
        require(lanes[: len(plane)] == plane and not layout.peel, "a plane is split", loop)
