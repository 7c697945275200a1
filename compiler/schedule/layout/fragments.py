"""Layouts that follow a product's totals: their own, and those of the row loops around them.

A tile stays in registers if each of its elements is touched only by the threads that hold the
totals in that place. A tile of one axis has a copy in each thread of its row.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from klc.compiler.abi.targets import WARP, WARPGROUP
from klc.compiler.lane.matrices import ROW_THREADS, UNIT_BYTES
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.layouts import LoopLayout, TileLayout
from klc.compiler.schedule.layout.linear import COLUMN, ROW, LinearLayout, blocked, fragment
from klc.compiler.schedule.loops import accesses_in, is_ordered, tiles_in
from klc.compiler.schedule.ops import Grid, LaneLoop, RowLoop, TileProduct, side_bound, tile_side
from klc.lang.ir.ops import Accessor, Atomic, Load
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer

_ALONG_ROW = LoopLayout(blocked(2, ROW_THREADS), width=2)
_STEP = _ALONG_ROW.patch.extent(COLUMN)


def totals_layout(op: TileProduct) -> LoopLayout:
    (rows, columns, _), (height, width) = op.shape, op.patch
    if op.unit == "fma" and width < columns:
        return _straight(*_fma_patch(op))
    return _fragments(rows, columns, height, width, WARPGROUP // WARP if op.unit == "wgmma" else 1)


def _fragments(rows: int, columns: int, height: int, width: int, warps: int = 1) -> LoopLayout:
    """Each `warps` hold a patch of `height` by `width`."""
    patch = fragment(warps).in_registers(COLUMN, width // _STEP)
    patch = patch.in_registers(ROW, height // patch.extent(ROW))
    return _straight(patch.in_threads(COLUMN, columns // width).in_threads(ROW, rows // height), 2)


def right_layout(op: TileProduct) -> LoopLayout:
    """For the loop that fills a right operand in registers. A thread has a run of each column."""
    (_, columns, depth), width = op.shape, op.patch[1]
    patch = blocked(depth // ROW_THREADS, ROW_THREADS, _STEP).in_registers(ROW, width // _STEP)
    layout = _straight(patch.in_threads(ROW, columns // width), depth // ROW_THREADS)
    return replace(layout, held=(op.right,))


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


def _straight(patch: LinearLayout, width: int) -> LoopLayout:
    layout = LoopLayout(patch, width)
    return replace(layout, turns=layout.vectors(ROW), steps=layout.vectors(COLUMN))


class HeldRows:
    """The tiles of a grid that its row loops keep in registers."""

    def __init__(self, grid: Grid, threads: int, context: Scheduling) -> None:
        self._warps, self._context = threads // WARP, context
        self._heights: dict[Buffer, set[int]] = defaultdict(set)
        self._lengths: dict[Buffer, list[Poly]] = defaultdict(list)
        own = {access for loop in find(grid.body, RowLoop) for access in self._own(loop)}
        excluded = {access.buffer for access in accesses_in(grid.body) if access not in own}
        for op in find(grid.body, TileProduct):
            excluded |= {op.right} if op.takes_left_in_registers else {*op.sides}
            self._heights[op.totals].add(op.shape[0])
        self.tiles = {
            tile: TileLayout("registers", size)
            for tile in tiles_in(grid.body)
            if tile not in excluded and (size := self._size(tile))
        }

    def row_layout(self, loop: RowLoop) -> LoopLayout:
        rows = self._height(loop)
        layout = _fragments(rows, _STEP, rows // self._warps, _STEP)
        return replace(layout, held=self._held_in(loop))

    def lane_layout(self, loop: LaneLoop) -> LoopLayout:
        """For a loop in a row loop."""
        held = tuple(tile for tile in self._held_in(loop) if len(tile.shape) == 2)
        return replace(_ALONG_ROW, steps=self._steps(loop.extents[0]) if held else None, held=held)

    def _held_in(self, loop: RowLoop | LaneLoop) -> tuple[Buffer, ...]:
        touched = dict.fromkeys(access.buffer for access in accesses_in(loop.body))
        return tuple(tile for tile in touched if tile in self.tiles)

    def _own(self, loop: RowLoop) -> list[Accessor]:
        """Its accesses to elements that the thread would hold."""
        row, own = Poly.of(loop.indices[0]), list[Accessor]()
        lanes = {op: each for each in find(loop.body, LaneLoop) for op in accesses_in(each.body)}
        for op in accesses_in(loop.body):
            inner = lanes.get(op)
            if inner and op.index == (row, Poly.of(inner.indices[0])) and not is_ordered(inner):
                self._lengths[op.buffer].append(inner.extents[0])
            elif op.index != (row,) or (inner and not isinstance(op, Load)):
                continue
            self._heights[op.buffer].add(self._height(loop))
            if not isinstance(op, Atomic):
                own.append(op)
        return own

    def _size(self, tile: Buffer) -> int | None:
        """Of one thread's part."""
        steps = [self._steps(length) for length in (*self._lengths[tile], *tile.shape[1:])]
        if len(self._heights[tile]) != 1 or None in steps:
            return None
        [rows] = self._heights[tile]
        turns = rows * ROW_THREADS // (self._warps * WARP)
        return turns * max((2 * (each or 1) for each in steps), default=1) * tile.elem.size

    def _height(self, loop: RowLoop) -> int:
        return tile_side(self._context.assumptions.facts.interval(loop.extents[0])[1])

    def _steps(self, length: Poly) -> int | None:
        assumptions = self._context.assumptions
        if side_bound(length, assumptions) is None:
            return None
        return max(-(-assumptions.facts.interval(length)[1] // _STEP), 1)
