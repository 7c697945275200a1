"""Finds the loads and stores of a grid of products that Hopper's copy engine can make."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.lane.engine import MAX_EXTENT, MAX_RANK, MAX_STRIDE
from klc.compiler.lane.matrices import UNIT_BYTES
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.layouts import EngineView
from klc.compiler.schedule.loops import accesses_in, replace_loops
from klc.compiler.schedule.ops import Grid, LaneLoop, TileCopy, TileProduct
from klc.lang.ir.ops import Access, Accessor, Allocate, Block, Forall, Index, Load, Store
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import defined_in, find
from klc.lang.ir.values import Buffer, Role, Value

Views = tuple[tuple[Buffer, EngineView], ...]


def operand_views(grid: Grid, operands: int, context: Scheduling) -> Views:
    """A view for each of the grid's `operands` tiles, or none unless all have one."""
    views = []
    for copy in find(grid.body, TileCopy):
        [load], [store] = find(copy.body, Load), find(copy.body, Store)
        if view := _view(load, copy.indices, copy.extents, grid, context):
            views.append((store.buffer, view))
    return tuple(views) if len(views) == operands else ()


def with_staged_output(
    grid: Grid, op: TileProduct, context: Scheduling
) -> tuple[Grid, Buffer, EngineView] | None:
    """The grid with its one result stored in a tile instead, and where that tile must then go."""
    users = [loop for loop in find(grid.body, LaneLoop) if _reads(loop, op.totals)]
    writes = [[each for each in accesses_in(loop.body) if each.effect.writes] for loop in users]
    if any(
        len(each) != 1 or each[0] not in loop.body for loop, each in zip(users, writes, strict=True)
    ):
        return None
    [store], reads = writes[-1], {each.buffer for each in find(grid.body, Load)}
    if not isinstance(store, Store) or store.buffer in reads or store.access.unordered:
        return None
    view = _view(store, users[-1].indices, op.rest[:2], grid, context)
    if view is None:
        return None
    tile = Buffer(store.buffer.name, store.buffer.elem, op.totals.shape, Role.LOCAL, grid.span)

    def redirect(loop: Forall) -> Block:
        if loop not in users:
            return (loop,)
        index, access = tuple(map(Poly.of, loop.indices)), Access(store.access.span)
        body = (
            Store(tile, index, e.value, access) if isinstance(e, Store) else e for e in loop.body
        )
        return (replace(loop, body=tuple(body)),)

    return replace(grid, body=(Allocate(tile), *replace_loops(grid.body, redirect))), tile, view


def _reads(loop: LaneLoop, tile: Buffer) -> bool:
    return any(load.buffer is tile for load in find(loop.body, Load))


def _view(
    access: Accessor, indices: tuple[Value, ...], rest: Index, grid: Grid, context: Scheduling
) -> EngineView | None:
    """For an access by a loop over a tile. `rest` leads from there to the tensor's far corner."""
    local, size = {*grid.indices, *defined_in(grid.body)}, access.buffer.elem.size

    def host_part(poly: Poly) -> Poly:
        return Poly(
            {m: f for m, f in poly.terms.items() if local.isdisjoint(Poly({m: 1}).values())}
        )

    offset, (row, column) = context.geometry.offset(access), indices
    if offset.slope(column) != size or (pitch := offset.slope(row)) is None:
        return None
    extents = [host_part(each) for each in reversed(rest)]
    corner = [extent - each for extent, each in zip(extents, reversed(rest), strict=True)]
    offset = offset.at({row: ZERO, column: ZERO}) - corner[0] * size - corner[1] * pitch
    strides = [pitch]
    for index, extent in zip(grid.indices, grid.extents, strict=True):
        if (stride := offset.slope(index)) is not None and stride != 0:
            offset = offset.at({index: ZERO})
            extents, strides, corner = (
                [*extents, extent],
                [*strides, stride],
                [*corner, Poly.of(index)],
            )
    if len(extents) > MAX_RANK or any(each != host_part(each) for each in (offset, *strides)):
        return None
    view = EngineView(access.buffer, offset, tuple(extents), tuple(strides), tuple(corner))
    return view if _is_in_reach(view, access, context) else None


def _is_in_reach(view: EngineView, access: Accessor, context: Scheduling) -> bool:
    """Whether its numbers are aligned, positive and small enough. If so, guards keep them so."""
    geometry, assumptions = context.geometry, context.assumptions
    geometry.learn_alignment(access, UNIT_BYTES, assumptions)
    start = view.offset + Poly.of(geometry.addresses.get(view.buffer, 0))
    limits = [(each, MAX_EXTENT) for each in view.extents]
    limits += [(each, MAX_STRIDE) for each in view.strides]
    return all(
        assumptions.facts.divisor(each) % UNIT_BYTES == 0 for each in (start, *view.strides)
    ) and all(
        assumptions.bound(-number, [-1]) is not None
        and assumptions.bound(number, [most]) is not None
        for number, most in limits
    )
