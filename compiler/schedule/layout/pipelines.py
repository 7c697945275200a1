"""Finds the operands that a GPU's loop can fill some trips before it multiplies them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from klc.compiler.schedule.layout.layouts import Pipeline
from klc.compiler.schedule.ops import Grid, LaneLoop, TileProduct
from klc.lang.analysis.effects import State, effects
from klc.lang.ir.ops import Block, Check, Compute, For, If, Op, Store
from klc.lang.ir.traverse import blocks, contains, defined_in, find, free_values
from klc.lang.ir.values import Buffer, Value


def pipelines_of(grid: Grid, operands: Container[Buffer]) -> dict[Value, Pipeline]:
    """By the index of their loop, which has no other with products inside."""
    changed = {op.buffer for op in find(grid.body, Store)} | {*effects(grid.body).writes}
    loops = [loop for loop in find(grid.body, For) if not loops_with_products(loop.body)]
    found = {loop.index: _pipeline(loop, operands, changed) for loop in loops}
    return {index: each for index, each in found.items() if each.tiles}


def loops_with_products(block: Block) -> list[For]:
    return [loop for loop in find(block, For) if contains(loop.body, TileProduct)]


def filled_by(loop: LaneLoop, operands: Container[Buffer]) -> Buffer | None:
    return next((op.buffer for op in find(loop.body, Store) if op.buffer in operands), None)


def _filled_in_versions(op: Op, operands: Container[Buffer]) -> Buffer | None:
    """The tile that a lane loop fills, or that each side of a branch does by nothing else."""
    match op:
        case LaneLoop():
            return filled_by(op, operands)
        case If():
            sides = (
                [each for each in side if not isinstance(each, Compute)] for side in blocks(op)
            )
            tiles = {
                _filled_in_versions(side[0], operands) if len(side) == 1 else None for side in sides
            }
            return tiles.pop() if len(tiles) == 1 else None
    return None


def _pipeline(loop: For, operands: Container[Buffer], changed: set[State]) -> Pipeline:
    fills = Counter(tile for op in loop.body for tile in {e.buffer for e in find((op,), Store)})
    late: set[Value] = set()
    ahead: list[Op] = []
    tiles = []
    # A product that comes before its fill takes what the trip before left.
    multiplied: set[Buffer] = set()
    for op in () if loop.running else loop.body:
        is_ready = late.isdisjoint(free_values((op,))) and changed.isdisjoint(effects((op,)).reads)
        tile = _filled_in_versions(op, operands)
        multiplied.update(side for e in find((op,), TileProduct) for side in e.sides)
        if is_ready and tile and fills[tile] == 1 and tile not in multiplied:
            tiles.append(tile)
        elif not (is_ready and isinstance(op, Compute)):
            if contains((op,), Check):
                break  # Later loads may rely on it.
            late |= defined_in((op,))
            continue
        ahead.append(op)
    rest = [op for op in loop.body if op not in ahead]
    only_multiplies = all(
        isinstance(op, TileProduct) and op.adds and {*op.sides} <= {*tiles} for op in rest
    )
    is_alike = only_multiplies and len({op.shape for op in find(loop.body, TileProduct)}) == 1
    return Pipeline(tuple(tiles), tuple(ahead), is_alike)
