"""Decides who runs the iterations of a `Forall`: each a group of workers, or each a lane.

The choice follows memory, not the keyword: lanes should touch neighbouring addresses.
"""

from __future__ import annotations

import math
from dataclasses import replace

from klc.compiler.abi.targets import PerDevice
from klc.compiler.passes.cost import cost
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.distribute.serialise import in_order, serialise
from klc.compiler.schedule.loops import (
    Touch,
    is_ordered,
    is_pinned,
    outermost_loops,
    replace_loops,
    tiles_in,
    touches,
    uses_planes,
)
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.errors import CompileError
from klc.lang.ir.ops import Block, Compute, For, Forall, Load, Store
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import defined_in, find, operands, walk
from klc.lang.ir.values import Buffer, Value

LANE_TILE_BYTES = 16 * 1024
"""The largest tile that a lane keeps to itself."""
_SHORT = 8
"""A loop no longer than this is not worth spreading over lanes."""
_SHORT_IN_GPU_GROUP = 256
"""Nor is this, when the threads of a block would have to meet after each short loop."""
_TINY = 3
"""A last axis this short would waste most of a vector."""
_FEW = PerDevice(cpu=64, gpu=64 * 1024)
"""Too few iterations to keep a device's lanes busy."""
_GATHER, _SCATTER = 2, 3
_CHEAP_PRELUDE = 8


def flatten_nest(loop: Forall) -> Forall:
    """One loop for a nest with nothing between its levels but a few scalars."""
    if not loop.body or not isinstance(inner := loop.body[-1], Forall):
        return loop
    prelude, inner = loop.body[:-1], flatten_nest(inner)
    local = {*loop.indices, *defined_in(prelude)}
    is_rectangle = not any(value in local for extent in inner.extents for value in extent.values())
    is_free = all(
        isinstance(op, Compute) or (isinstance(op, Load) and op.buffer.is_read_only)
        for op in prelude
    )
    if is_pinned(loop) or is_ordered(loop) or is_ordered(inner):
        return loop
    if not (is_rectangle and is_free and cost(prelude) <= _CHEAP_PRELUDE):
        return loop
    return replace(
        inner,
        indices=loop.indices + inner.indices,
        extents=loop.extents + inner.extents,
        body=prelude + inner.body,
        simd=inner.simd or loop.simd,
        label=loop.label,
    )


def wants_groups(loop: Forall, context: Context, in_group: bool = False) -> bool:
    """Whether the loops inside `loop`, rather than `loop` itself, should be spread over lanes."""
    inner = find(loop.body, Forall)
    tiles = tiles_in(loop.body)
    large = next((tile for tile in tiles if lane_tile_shape(tile, context) is None), None)
    if is_pinned(loop):
        if large is not None:
            raise CompileError([_tile_too_large(large, loop)])
        return False
    if large is not None or any(map(is_pinned, inner)) or (inner and loop.simd is not None):
        return True
    short = _SHORT_IN_GPU_GROUP if in_group and context.target.is_gpu else _SHORT
    long = [each for each in inner if not context.assumptions.at_most(product(each.extents), short)]
    if not long:
        return False
    leaves = [each for each in long if not any(other in long for other in find(each.body, Forall))]
    # Only the first pass over a buffer counts: a group keeps what it has read.
    first = {op.buffer: each for each in reversed(leaves) for op in touches(each.body)}
    passes = {
        each: [op for op in touches(each.body) if first[op.buffer] is each] for each in leaves
    }
    inward = sum(_best_axis(each, accesses, context)[0] for each, accesses in passes.items())
    outward, axis = _best_axis(loop, [op for each in passes.values() for op in each], context)
    if inward != outward:
        return inward < outward
    few = _FEW.cpu if in_group else _FEW.on(context.target)
    return (
        loop.construct == "parallel"
        or context.assumptions.at_most(product(loop.extents), few)
        or context.assumptions.at_most(loop.extents[axis], _SHORT)
    )


def group_body(loop: Forall, context: Context) -> Block:
    """The body of `loop` for a group to run: each `Forall` in it is a lane loop."""

    def assign(inner: Forall) -> Block:
        inner = flatten_nest(inner)
        simd = inner.simd or loop.simd
        if wants_groups(inner, context, in_group=True):
            return group_body(replace(inner, body=in_order(inner, context), simd=simd), context)
        return (lane_loop(inner if uses_planes(inner) else replace(inner, simd=simd), context),)

    return replace_loops(loop.body, assign)


def lane_loop(loop: Forall, context: Context) -> Forall:
    """`loop` with its best axis for lanes last, and a body that one lane can run."""
    loop = replace(loop, body=remove_dead_code(serialise(loop.body, context)))
    if not is_pinned(loop):
        loop = with_lane_axis_last(loop, context)
    if not uses_planes(loop):
        loop = _merge_packed_axes(loop, context)
    if not is_pinned(loop) and len(loop.indices) > 1 and _is_last_axis_short(loop, context):
        last = replace(loop, indices=loop.indices[-1:], extents=loop.extents[-1:])
        body = in_order(last, context)
        loop = replace(loop, indices=loop.indices[:-1], extents=loop.extents[:-1], body=body)
    return replace(loop, construct="elementwise")


def with_lane_axis_last(loop: Forall, context: Context) -> Forall:
    _, best = _best_axis(loop, touches(loop.body), context)
    order = [*(axis for axis in range(len(loop.indices)) if axis != best), best]
    return replace(
        loop,
        indices=tuple(loop.indices[axis] for axis in order),
        extents=tuple(loop.extents[axis] for axis in order),
    )


def _best_axis(loop: Forall, accesses: list[Touch], context: Context) -> tuple[int, int]:
    """The price of the gathers and scatters that remain along the best axis, and that axis."""
    local = defined_in(loop.body) - _loop_indices(loop.body)

    def price(access: Touch, index: Value) -> int:
        offset = context.geometry.offset(access)
        is_uniform = offset.slope(index) == 0 and local.isdisjoint(offset.values())
        if is_uniform or context.geometry.is_adjacent(access, index):
            return 0
        return _SCATTER if isinstance(access, Store) else _GATHER

    prices = [sum(price(access, index) for access in accesses) for index in loop.indices]
    best = min(reversed(range(len(prices))), key=prices.__getitem__)
    return prices[best], best


def _loop_indices(block: Block) -> set[Value]:
    indices = {index for loop in find(block, Forall) for index in loop.indices}
    return indices | {loop.index for loop in find(block, For)}


def _is_last_axis_short(loop: Forall, context: Context) -> bool:
    at_most = context.assumptions.at_most
    rows, columns = loop.extents[-2:]
    return at_most(columns, _TINY) and not at_most(rows, _TINY)


def _merge_packed_axes(loop: Forall, context: Context) -> Forall:
    """Makes one axis of the last two, while only addresses use them and none can tell."""
    if len(loop.indices) < 2:
        return loop
    (outer, inner), (rows, columns) = loop.indices[-2:], loop.extents[-2:]
    for op in walk(loop.body):
        if isinstance(op, Touch):
            across, along = (context.geometry.step(op, index) for index in (outer, inner))
            if across is None or along is None or across != along * columns:
                return loop
            op = replace(op, index=())
        if any(Poly.of(v).mentions(i) for v in operands(op) for i in (outer, inner)):
            return loop
    if not all(context.assumptions.facts.nonnegative(extent) for extent in (rows, columns)):
        return loop
    merger = Rewriter()
    with merger.like(loop, (*loop.extents[:-2], rows * columns)) as indices:
        merger.bind(loop.indices, [*indices[:-1], ZERO, indices[-1]])
        merger.inline(loop.body)
    return _merge_packed_axes(next(outermost_loops(tuple(merger.builder.ops)), loop), context)


def lane_tile_shape(tile: Buffer, context: Context) -> list[int] | None:
    """Constant extents that hold `tile`, if they are small enough for one lane."""
    shape = []
    for extent in tile.shape:
        bound = extent.constant
        if bound is None and (bound := context.assumptions.bound(extent, [_SHORT])) is None:
            return None
        shape.append(bound)
    return shape if math.prod(shape) * tile.elem.size <= LANE_TILE_BYTES else None


def _tile_too_large(tile: Buffer, loop: Forall) -> Diagnostic:
    return Diagnostic(
        "lane-tile-size",
        f"a lane can hold only tensors of constant shape, up to {LANE_TILE_BYTES} bytes",
        (
            Label(tile.span, "this must be held in memory"),
            Label(loop.span, "`simd` or a plane operation gives each iteration one lane"),
        ),
        "drop `simd`, or do this work in a `parallel` body",
    )
