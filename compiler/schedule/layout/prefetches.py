"""Finds the loads that a CPU should ask for early, where its own prefetcher would not."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.pipelines import filled_by
from klc.compiler.schedule.ops import Grid, LaneLoop, TileProduct
from klc.compiler.schedule.widths import adjacent_accesses
from klc.lang.ir.ops import Load
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import defined_in, find
from klc.lang.ir.values import Value


def next_row_prefetches(
    grid: Grid, ahead: Value, context: Scheduling
) -> dict[LaneLoop, tuple[Load, ...]]:
    """Only the first pass over a row reads memory, so the longest later one asks for the next."""
    passes = [op for op in grid.body if isinstance(op, LaneLoop)]
    later = [loop for loop in passes[1:] if loop.extents == passes[0].extents]
    if not later or len(passes[0].extents) > 1 or grid.looks_back:
        return {}
    first, asker = passes[0], max(later, key=lambda loop: cost(loop.body))
    row, local = grid.indices[-1], defined_in(grid.body) - set(first.indices)
    next_row = {first.indices[0]: Poly.of(asker.indices[0]), row: Poly.of(row) + Poly.of(ahead)}

    def row_loads(loop: LaneLoop) -> list[Load]:
        return [
            load
            for load in adjacent_accesses(loop, context)
            if isinstance(load, Load)
            and load.buffer in context.geometry.addresses
            and context.geometry.offset(load).mentions(row)
        ]

    loads = tuple(
        _moved(load, next_row)
        for load in row_loads(first)
        if local.isdisjoint(context.geometry.offset(load).values())
    )
    if not (loads and context.assumptions.is_known(first.extents[0])):
        return {}
    sizes = context.policy.prefetched_row, context.policy.cached_row
    pays = context.assumptions.magnitude(first.extents[0], sizes) == sizes[1]
    # A quick pass that reads a row of its own keeps memory busy as it is.
    has_own_row = not {op.buffer for op in row_loads(asker)} <= {op.buffer for op in loads}
    pays &= not has_own_row or cost(asker.body) > context.policy.quick_body
    return {asker: loads} if context.choose("prefetch", grid.span, SWITCH, pays, False) else {}


def operand_prefetches(grid: Grid, context: Scheduling) -> dict[LaneLoop, tuple[Load, ...]]:
    """An operand takes a short run of each row, which ends before the hardware has caught on."""
    operands = {tile for op in find(grid.body, TileProduct) for tile in (op.left, op.right)}
    geometry, found = context.geometry, {}
    for loop in find(grid.body, LaneLoop):
        if len(loop.indices) != 2 or not filled_by(loop, operands):
            continue
        (row, column), local = loop.indices, defined_in(loop.body)
        later = {row: Poly.of(row) + context.policy.prefetched_rows}
        loads = tuple(
            _moved(load, later)
            for load in find(loop.body, Load)
            if load.buffer in geometry.addresses
            and (geometry.is_adjacent(load, column) or geometry.repeats_neighbours(load, column))
            and geometry.offset(load).slope(row) not in (None, ZERO)
            and local.isdisjoint(geometry.offset(load).values())
        )
        if loads and context.choose("prefetch", loop.span, SWITCH, True, regroups=False):
            found[loop] = loads
    return found


def _moved(load: Load, bindings: dict[Value, Poly]) -> Load:
    return replace(load, index=tuple(subscript.at(bindings) for subscript in load.index))
