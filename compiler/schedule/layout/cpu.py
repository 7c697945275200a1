"""Layouts for a CPU: one thread a group, and explicit vectors along each lane loop."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.layout.layouts import Layout, Peel, Spread
from klc.compiler.schedule.layout.reuse import keep_rows
from klc.compiler.schedule.loops import is_ordered, reductions, touches, uses_planes
from klc.compiler.schedule.widths import CACHE_LINE, adjacent_accesses, lane_width
from klc.lang.elements import Elem
from klc.lang.ir.ops import Forall, Load, Store
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.traverse import defined_in, find
from klc.lang.ir.values import Buffer, Value

_KEPT_ROW = 1 << 18
"""A longer row would leave the cache, and is computed again instead."""
_STREAMED_BYTES = 24 << 20
"""A larger output will have left the caches before anyone reads it, so it bypasses them."""
_WORTH_PEELING = 1024
_TINY = 8
_UNROLL = 8
"""A scalar loop this cheap would spend half its time on counting."""
_PREFETCHED = (512, _KEPT_ROW)
"""Rows longer than the first and at most the second. The hardware keeps up with shorter ones."""
_SHORT_STEPS = 4


def cpu_layout(grid: Forall, context: Context) -> tuple[Forall, Layout]:
    def fits(length: Poly) -> bool:
        assumptions = context.assumptions
        return not (assumptions.follows_data(length) or assumptions.exceeds(length, _KEPT_ROW))

    def is_scattered(load: Load, loop: Forall) -> bool:
        return not context.geometry.is_adjacent(load, loop.indices[-1])

    grid = replace(grid, body=keep_rows(grid.body, fits, is_scattered))
    read = {access.buffer for access in touches(grid.body) if not isinstance(access, Store)}
    spreads = {
        loop: _unrolled(_spread(loop, read, context), loop, context)
        for loop in find(grid.body, Forall)
    }
    ahead = Value(Elem.I64, "ahead")
    prefetches = _prefetches(grid, ahead, context)
    for loop, loads in prefetches.items():
        spreads[loop] = replace(spreads[loop], prefetched=loads)
    return grid, Layout(spreads, ahead=ahead if prefetches else None)


def _prefetches(grid: Forall, ahead: Value, context: Context) -> dict[Forall, tuple[Load, ...]]:
    """Only the first pass over a row reads memory, so the longest later one asks for the next."""
    first, *later = [op for op in grid.body if isinstance(op, Forall)] or [grid]
    later = [loop for loop in later if loop.extents == first.extents]
    length, row, local = first.extents[-1], grid.indices[-1], defined_in(grid.body)
    is_row = len(first.extents) == 1 and context.assumptions.is_known(length)
    if not (later and is_row) or context.assumptions.magnitude(length, _PREFETCHED) != _KEPT_ROW:
        return {}
    host = max(later, key=lambda loop: cost(loop.body))
    moved = {first.indices[0]: Poly.of(host.indices[0]), row: Poly.of(row) + Poly.of(ahead)}
    loads = tuple(
        replace(load, index=tuple(subscript.at(moved) for subscript in load.index))
        for load in adjacent_accesses(first, context)
        if isinstance(load, Load)
        and load.buffer in context.geometry.addresses
        and context.geometry.offset(load).mentions(row)
        and all(
            v in first.indices or v not in local for v in context.geometry.offset(load).values()
        )
    )
    return {host: loads} if loads else {}


def _unrolled(spread: Spread, loop: Forall, context: Context) -> Spread:
    """A short row takes its steps in a straight line, so that the next row can overlap it."""
    length, width = loop.extents[-1], spread.width
    if len(loop.extents) > 1 or spread.peel or width == 1:
        return spread
    bound = context.assumptions.bound(length, range(width, width * _SHORT_STEPS + 1, width))
    if bound is None:
        return spread
    for value in length.values():
        context.assumptions.learn_divisor(value, width)
    return replace(spread, steps=bound // width)


def _spread(loop: Forall, read: set[Buffer], context: Context) -> Spread:
    geometry, assumptions = context.geometry, context.assumptions
    width, index, local = lane_width(loop, context), loop.indices[-1], defined_in(loop.body)
    stores = [
        access
        for access in adjacent_accesses(loop, context)
        if access in loop.body
        and not isinstance(access, Load)
        and access.buffer in geometry.addresses
        and access.buffer not in read
        and geometry.step(access, index) == access.buffer.elem.size
        and local.isdisjoint(geometry.offset(access).values())
        and (
            access.access.cache == "streaming"
            or assumptions.exceeds(
                product(access.buffer.shape) * access.buffer.elem.size, _STREAMED_BYTES
            )
        )
    ]
    if not stores:
        is_tiny = width == 1 and cost(loop.body) <= _TINY and not is_ordered(loop)
        return Spread(width, unroll=_UNROLL if is_tiny else 1)
    first, size = stores[0], stores[0].buffer.elem.size
    for store in stores:
        geometry.learn_alignment(store, CACHE_LINE)
    start = Poly.of(geometry.addresses[first.buffer]) + geometry.offset(first).at({index: ZERO})
    streamed = frozenset(store.buffer for store in stores)
    if assumptions.facts.divisor(start) % CACHE_LINE == 0:
        return Spread(width, streamed=streamed)
    # Peeling by the address would let the address decide the order of a reduction.
    may_peel = not (reductions(loop) or is_ordered(loop) or uses_planes(loop))
    is_long = not assumptions.at_most(loop.extents[-1] * size, _WORTH_PEELING)
    if may_peel and is_long and assumptions.facts.divisor(start) % size == 0:
        return Spread(width, peel=Peel(start, size), streamed=streamed)
    return Spread(width)
