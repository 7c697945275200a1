"""Layouts for the loops that fill the operands of a GPU's products."""

from __future__ import annotations

from klc.compiler.abi.targets import WARP
from klc.compiler.lane.matrices import UNIT_BYTES
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.fragments import right_layout
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.linear import COLUMN, ROW, blocked, interleaved
from klc.compiler.schedule.layout.pipelines import filled_by
from klc.compiler.schedule.ops import Grid, LaneLoop, TileMove, TileProduct
from klc.compiler.schedule.runs import quotients_in
from klc.compiler.schedule.widths import adjacent_accesses
from klc.lang.ir.ops import If, Load, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Buffer


def held_operands(grid: Grid, context: Scheduling) -> dict[Buffer, LoopLayout]:
    """The operands that threads compute straight into their registers, with the layout for that."""
    held = {}
    for op in find(grid.body, TileProduct):
        fills = [loop for loop in find(grid.body, LaneLoop) if filled_by(loop, [op.right])]
        is_possible = op.takes_right_in_registers and all(_computes(e, op.right) for e in fills)
        if is_possible and context.choose("hold_operand", grid.span, SWITCH, True):
            held[op.right] = right_layout(op)
            for loop in fills:
                _learn_alignment(loop, context)
    return held


def _computes(loop: LaneLoop, tile: Buffer) -> bool:
    """Whether each iteration computes the element at its own indices."""
    places = {op.index for op in find(loop.body, Store) if op.buffer is tile}
    return not isinstance(loop, TileMove) and places == {tuple(map(Poly.of, loop.indices))}


def fill_layout(loop: LaneLoop, tile: Buffer, threads: int, context: Scheduling) -> LoopLayout:
    """Each thread takes whole units, unless the rows that it reads are not aligned."""
    is_copy = isinstance(loop, TileMove)
    rows, length = (extent.constant or 0 for extent in (tile.shape if is_copy else loop.extents))
    width = UNIT_BYTES // tile.elem.size
    columns = min(length // width, threads)
    patch = blocked(width, columns, threads // columns)
    # A place that takes divisions to find is better shared by a whole unit.
    if not (is_copy or _has_aligned_loads(loop, context) or divides_rows(loop)):
        width = min(width, max(length // WARP, 1))
        columns = min(length // width, threads)
        patch = interleaved(width, columns, threads // columns)
    turns = -(-rows // patch.extent(ROW))
    is_brisk = turns <= context.policy.straight_fill_rows and not contains(loop.body, If)
    is_straight = is_copy or is_brisk
    return LoopLayout(patch, width, turns if is_straight else None, length // patch.extent(COLUMN))


def divides_rows(loop: LaneLoop) -> bool:
    """Whether it divides its row's index, as a convolution does to find a pixel."""
    return any(each.numerator.mentions(loop.indices[0]) for each in quotients_in(loop))


def _learn_alignment(loop: LaneLoop, context: Scheduling) -> None:
    for load in find(loop.body, Load):
        context.geometry.learn_alignment(load, UNIT_BYTES, context.assumptions)


def _has_aligned_loads(loop: LaneLoop, context: Scheduling) -> bool:
    """Whether its rows start on whole units, whatever their address."""
    geometry, index = context.geometry, loop.indices[-1]
    loads = [op for op in adjacent_accesses(loop, context) if isinstance(op, Load)]
    _learn_alignment(loop, context)
    starts = (geometry.offset(load).split(index)[1] for load in loads)
    return all(context.assumptions.facts.divisor(start) % UNIT_BYTES == 0 for start in starts)
