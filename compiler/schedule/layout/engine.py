"""Finds the loads and stores of a grid of products that Hopper's copy engine can make."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from klc.compiler.lane.engine import MAX_EXTENT, MAX_RANK, MAX_STRIDE
from klc.compiler.lane.matrices import FRAGMENT_ROWS, UNIT_BYTES
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.geometry import dot
from klc.compiler.schedule.layout.boxes import box_view, only_pads
from klc.compiler.schedule.layout.layouts import FIRST_ROW, EngineView
from klc.compiler.schedule.layout.pipelines import filled_by
from klc.compiler.schedule.loops import (
    accesses_in,
    combines,
    index_facts,
    outermost_loops,
    replace_loops,
)
from klc.compiler.schedule.ops import Grid, LaneLoop, TileCopy, TileMove, TileProduct
from klc.lang.ir.ops import (
    Access,
    Accessor,
    Allocate,
    Atomic,
    Block,
    Check,
    For,
    Forall,
    Index,
    Load,
    Store,
)
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import contains, defined_in, find
from klc.lang.ir.values import Buffer, Role, Value


def operand_views(
    grid: Grid, operands: Container[Buffer], context: Scheduling
) -> dict[TileMove, EngineView]:
    """A view for each loop that fills one of `operands`, or none unless all have one."""
    fills = [loop for loop in find(grid.body, LaneLoop) if filled_by(loop, operands)]
    copies = [loop for loop in fills if isinstance(loop, TileMove)]
    if len(copies) < len(fills) or not _can_run_ahead(grid):
        return {}
    views = {copy: view for copy in copies if (view := _operand_view(copy, grid, context))}
    return views if len(views) == len(copies) else {}


def _operand_view(copy: TileMove, grid: Grid, context: Scheduling) -> EngineView | None:
    [*others, load], [store] = find(copy.body, Load), find(copy.body, Store)
    rows, columns = (extent.constant or 0 for extent in store.buffer.shape)
    if isinstance(copy, TileCopy):
        return _view(load, copy.indices, copy.extents, rows, grid, context)
    if others or not only_pads(copy, load):
        return None
    view = box_view(load, copy, (rows, columns), rows, context)
    return view if view and _is_in_reach(view, load, context) else None


def _can_run_ahead(grid: Grid) -> bool:
    """Whether a producer can follow group scope by itself, and stops only if all threads do."""
    loops = tuple(outermost_loops(grid.body))
    scalars = replace_loops(grid.body, lambda loop: ())
    sources = (*scalars, *find(grid.body, TileMove))
    read = {op.buffer for op in accesses_in(sources) if op.effect.reads}
    return (
        read.isdisjoint(op.buffer for op in accesses_in(grid.body) if op.effect.writes)
        and not any(op.access.unordered for op in accesses_in(scalars))
        and not contains(scalars, Atomic)
        and not contains(loops, Check)
        and not any(map(combines, loops))
    )


def with_staged_output(
    grid: Grid, op: TileProduct, context: Scheduling
) -> tuple[Grid, Buffer, EngineView] | None:
    """The grid with its one result stored in a tile instead, and where that tile must then go.

    If data ends the rows, the engine cannot stop there, and takes only whole blocks.
    """
    if contains((*find(grid.body, For), *find(grid.body, Forall)), Check):
        return None
    users = [loop for loop in find(grid.body, LaneLoop) if _reads(loop, op.totals)]
    writes = [[each for each in accesses_in(loop.body) if each.effect.writes] for loop in users]
    if any(
        len(each) != 1 or each[0] not in loop.body for loop, each in zip(users, writes, strict=True)
    ):
        return None
    [store], reads = writes[-1], {each.buffer for each in find(grid.body, Load)}
    if not isinstance(store, Store) or store.buffer in reads:
        return None
    view = _view(store, users[-1].indices, op.rest[:2], FRAGMENT_ROWS, grid, context)
    view = view or _view_of_box(store, users[-1], op, context)
    if view is None and users[0].extents == op.totals.shape:
        users, view = users[:1], _view_of_whole(users[0], grid, context)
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


def _view_of_box(
    store: Store, loop: LaneLoop, op: TileProduct, context: Scheduling
) -> EngineView | None:
    """For a block with all its rows, and with columns that end where the tensor's do."""
    view = box_view(store, loop, op.shape[:2], FRAGMENT_ROWS, context)
    if view is None:
        return None
    fits = loop.extents[0] == op.shape[0] and view.corner[0] + op.rest[1] == view.extents[0]
    return view if fits and _is_in_reach(view, store, context) else None


def _view_of_whole(loop: LaneLoop, grid: Grid, context: Scheduling) -> EngineView | None:
    """For a loop that stores a whole tile. It reaches as far as the tensor does."""
    [store], corner = find(loop.body, Store), dict.fromkeys(loop.indices, ZERO)
    axes = list(zip(store.index, store.buffer.shape, strict=True))
    rest = [n - at.at(corner) for index in loop.indices for at, n in axes if at.mentions(index)]
    is_plain = len(rest) == 2 and all(any(at.slope(i) == 1 for at, _ in axes) for i in loop.indices)
    return (
        _view(store, loop.indices, tuple(rest), FRAGMENT_ROWS, grid, context) if is_plain else None
    )


def _reads(loop: LaneLoop, tile: Buffer) -> bool:
    return any(load.buffer is tile for load in find(loop.body, Load))


def _view(
    access: Accessor,
    indices: tuple[Value, ...],
    rest: Index,
    rows: int,
    grid: Grid,
    context: Scheduling,
) -> EngineView | None:
    """For an access by a loop over a tile. `rest` leads from there to the tensor's far corner."""
    local, size = {*grid.indices, *defined_in(grid.body)}, access.buffer.elem.size

    def host_part(poly: Poly) -> Poly:
        return Poly(
            {m: f for m, f in poly.terms.items() if local.isdisjoint(Poly({m: 1}).values())}
        )

    def corner_along(index: Value, rest: Poly) -> Poly | None:
        """Counted from a place that the host knows, and that no tile lies before."""
        if index_facts((grid,)).nonnegative(corner := host_part(rest) - rest):
            return corner
        match [each for each in access.index if each.mentions(index)]:
            case [subscript] if subscript.slope(index) == 1:
                return subscript.at({index: ZERO})
        return None

    offset, (row, column) = context.geometry.offset(access), indices
    left, top = corner_along(column, rest[1]), corner_along(row, rest[0])
    pitch = offset.slope(row)
    if offset.slope(column) != size or pitch is None or left is None or top is None:
        return None
    axes = [(left + rest[1], Poly.of(size), left), (top + rest[0], pitch, top)]
    strides = context.geometry.strides(access.buffer)
    for extent, stride, subscript in zip(access.buffer.shape, strides, access.index, strict=True):
        is_batch = not any(map(subscript.mentions, indices)) and subscript != host_part(subscript)
        if is_batch and stride != 0:
            axes.append((extent, stride, subscript))
    extents, strides, corner = zip(*axes, strict=True)
    offset = offset.at({row: ZERO, column: ZERO}) - dot(corner, strides)
    if len(axes) > MAX_RANK or any(n != host_part(n) for n in (offset, *extents, *strides)):
        return None
    corner = corner[0], corner[1] + Poly.of(FIRST_ROW), *corner[2:]
    view = EngineView(access.buffer, offset, extents, strides[1:], corner, (rows,))
    return view if _is_in_reach(view, access, context) else None


def _is_in_reach(view: EngineView, access: Accessor, context: Scheduling) -> bool:
    """Whether its numbers are aligned, positive and small enough. If so, guards keep them so."""
    geometry, assumptions = context.geometry, context.assumptions
    geometry.learn_alignment(access, UNIT_BYTES, assumptions)
    start = view.offset + Poly.of(geometry.addresses.get(view.buffer, 0))
    limits = [(each, MAX_EXTENT) for each in view.extents]
    limits += [(each, MAX_STRIDE) for each in view.strides]
    # The engine cannot describe an empty tensor, from which a padded operand still takes zeros.
    positive = view.strides + view.extents
    return (
        all(assumptions.facts.divisor(each) % UNIT_BYTES == 0 for each in (start, *view.strides))
        and all(assumptions.bound(-number, [-1]) is not None for number in positive)
        and all(assumptions.bound(number, [most]) is not None for number, most in limits)
    )
