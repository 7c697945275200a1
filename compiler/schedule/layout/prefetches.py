"""Finds the loads that a CPU should ask for early, where its own prefetcher would not."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.layouts import Lookahead
from klc.compiler.schedule.layout.pipelines import filled_by
from klc.compiler.schedule.ops import Grid, LaneLoop, TileProduct, TileTranspose
from klc.compiler.schedule.widths import adjacent_accesses
from klc.lang.ir.ops import For, Load
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import defined_in, find
from klc.lang.ir.values import Buffer, Value


def next_row_prefetches(
    grid: Grid, ahead: Value, context: Scheduling
) -> dict[LaneLoop, tuple[Load, ...]]:
    """Only the first pass over a row reads memory, so the longest later one asks for the next."""
    passes = [op for op in grid.body if isinstance(op, LaneLoop)]
    later = [loop for loop in passes[1:] if loop.extents == passes[0].extents]
    if not later or len(passes[0].extents) > 1 or grid.looks_back:
        return {}
    first, asker = passes[0], max(later, key=lambda loop: cost(loop.body))
    assumptions, policy, [length] = context.assumptions, context.policy, first.extents
    if not assumptions.is_known(length):
        return {}
    row, local = grid.indices[-1], defined_in(grid.body) - {each.indices[0] for each in passes}

    def row_loads(*loops: LaneLoop) -> list[Load]:
        """Each just once, as the asker would make it."""
        moved = (
            _moved(load, {loop.indices[0]: Poly.of(asker.indices[0])})
            for loop in loops
            for load in adjacent_accesses(loop, context)
            if isinstance(load, Load)
            and load.buffer in context.geometry.addresses
            and context.geometry.offset(load).mentions(row)
            and local.isdisjoint(context.geometry.offset(load).values())
        )
        return list({(load.buffer, load.index): load for load in moved}.values())

    loads, distance = row_loads(first), Poly.of(ahead)
    if assumptions.at_most(length, policy.short_row):
        # The next few rows come too soon, and no pass is long enough to start a stream of its own.
        loads = row_loads(first, *later)
        distance = Poly.of(policy.prefetched_elements) // (length + 1)
        pays = True
    else:
        # A quick pass that reads a row of its own keeps memory busy as it is.
        is_busy = (
            len(row_loads(first, asker)) > len(loads) and cost(asker.body) <= policy.quick_body
        )
        pays = assumptions.at_most(length, policy.cached_row) and not is_busy
    if not (loads and context.choose("prefetch", grid.span, SWITCH, pays, False)):
        return {}
    return {asker: tuple(_moved(op, {row: Poly.of(row) + distance}) for op in loads)}


def strip_lookaheads(grid: Grid, context: Scheduling) -> dict[TileProduct, Lookahead]:
    """Packing would wait for memory, which stands idle while the strip before is multiplied."""
    geometry, found = context.geometry, {}
    for strips in find(grid.body, For):
        products = (op for op in strips.body if isinstance(op, TileProduct))
        by_left = {op.left: op for op in products if op.top.mentions(strips.index)}
        for fill in (op for op in strips.body if isinstance(op, LaneLoop)):
            tile, loads = filled_by(fill, by_left), _row_loads(fill, context)
            is_plain = len(loads) == 1 and geometry.is_adjacent(loads[0], fill.indices[-1])
            if tile and is_plain and context.choose("look_ahead", fill.span, SWITCH, True, False):
                later = _moved(loads[0], {strips.index: Poly.of(strips.index) + 1})
                found[by_left[tile]] = Lookahead(later, fill.indices)
    return found


def tile_prefetches(
    grid: Grid, asked_for: Container[Buffer], context: Scheduling
) -> dict[LaneLoop, tuple[Load, ...]]:
    """A tile takes a short run of each row, which ends before the hardware has caught on."""
    operands = {tile for op in find(grid.body, TileProduct) for tile in op.sides}
    found = {}
    for loop in find(grid.body, LaneLoop):
        is_fill = isinstance(loop, TileTranspose) or filled_by(loop, operands)
        loads = _row_loads(loop, context) if is_fill and not filled_by(loop, asked_for) else []
        if loads and context.choose("prefetch", loop.span, SWITCH, True, regroups=False):
            later = {loop.indices[0]: Poly.of(loop.indices[0]) + context.policy.prefetched_rows}
            found[loop] = tuple(_moved(load, later) for load in loads)
    return found


def _row_loads(loop: LaneLoop, context: Scheduling) -> list[Load]:
    """Those that go along evenly spaced rows of the caller's tensors."""
    if len(loop.indices) != 2:
        return []
    geometry, (row, column), local = context.geometry, loop.indices, defined_in(loop.body)
    return [
        load
        for load in find(loop.body, Load)
        if load.buffer in geometry.addresses
        and (geometry.is_adjacent(load, column) or geometry.repeats_neighbours(load, column))
        and geometry.offset(load).slope(row) not in (None, ZERO)
        and local.isdisjoint(geometry.offset(load).values())
    ]


def _moved(load: Load, bindings: dict[Value, Poly]) -> Load:
    return replace(load, index=tuple(subscript.at(bindings) for subscript in load.index))
