"""Decides who runs the iterations of a `Forall`: each a group of workers, or each a lane.

The choice follows memory, not the keyword: lanes should touch neighbouring addresses.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from klc.compiler.passes.cost import cost
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.serialise import in_order, serialise
from klc.compiler.schedule.lane_tiles import lane_tile_shape, tile_too_large
from klc.compiler.schedule.loops import (
    accesses_in,
    is_ordered,
    is_pinned,
    outermost_loops,
    replace_loops,
    tiles_in,
    uses_planes,
)
from klc.compiler.schedule.ops import LaneLoop
from klc.lang.errors import CompileError
from klc.lang.ir.ops import Accessor, Block, Compute, For, Forall, Load, Store
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import defined_in, find, operands, walk
from klc.lang.ir.values import Value

Assignee = Literal["lanes", "groups"]
"""Who gets each iteration of a loop. A group spreads the loops inside it over its own lanes."""


def flatten_nest(loop: Forall, context: Scheduling) -> Forall:
    """One loop for a nest with nothing between its levels but a few scalars."""
    if not loop.body or not isinstance(inner := loop.body[-1], Forall):
        return loop
    prelude, inner = loop.body[:-1], flatten_nest(inner, context)
    local = {*loop.indices, *defined_in(prelude)}
    is_rectangle = not any(value in local for extent in inner.extents for value in extent.values())
    is_free = all(
        isinstance(op, Compute) or (isinstance(op, Load) and op.buffer.is_read_only)
        for op in prelude
    )
    if is_pinned(loop) or is_ordered(loop) or is_ordered(inner) or not (is_rectangle and is_free):
        return loop
    is_cheap = cost(prelude) <= context.policy.cheap_prelude
    if not context.choose("flatten", loop.span, SWITCH, is_cheap):
        return loop
    return replace(
        inner,
        indices=loop.indices + inner.indices,
        extents=loop.extents + inner.extents,
        body=prelude + inner.body,
        simd=inner.simd or loop.simd,
        label=loop.label,
    )


def legal_mappings(loop: Forall, context: Scheduling) -> tuple[Assignee, ...]:
    inner, tiles = find(loop.body, Forall), tiles_in(loop.body)
    large = next((t for t in tiles if lane_tile_shape(t, context.assumptions) is None), None)
    if is_pinned(loop):
        if large is not None:
            raise CompileError([tile_too_large(large, loop)])
        return ("lanes",)
    if large is not None or any(map(is_pinned, inner)) or (inner and loop.simd is not None):
        return ("groups",)
    return ("lanes", "groups") if inner else ("lanes",)


def preferred_mapping(loop: Forall, context: Scheduling, in_group: bool = False) -> Assignee:
    """For a loop with others inside it: whichever leaves the fewer gathers and scatters."""
    policy, inner = context.policy, find(loop.body, Forall)
    short = policy.short_loop_in_group if in_group else policy.short_loop
    long = [each for each in inner if not context.assumptions.at_most(product(each.extents), short)]
    if not long:
        return "lanes"
    leaves = [each for each in long if not any(other in long for other in find(each.body, Forall))]
    # Only the first pass over a buffer counts: a group keeps what it has read.
    first = {op.buffer: each for each in reversed(leaves) for op in accesses_in(each.body)}
    passes = {
        each: [op for op in accesses_in(each.body) if first[op.buffer] is each] for each in leaves
    }
    inward = sum(_best_axis(each, accesses, context)[0] for each, accesses in passes.items())
    outward, axis = _best_axis(loop, [op for each in passes.values() for op in each], context)
    if inward != outward:
        return "groups" if inward < outward else "lanes"
    few = policy.few_iterations_in_group if in_group else policy.few_iterations
    suits_groups = (
        loop.construct == "parallel"
        or context.assumptions.at_most(product(loop.extents), few)
        or context.assumptions.at_most(loop.extents[axis], policy.short_loop)
    )
    return "groups" if suits_groups else "lanes"


def group_body(loop: Forall, context: Scheduling) -> Block:
    """The body of `loop` for a group to run: each `Forall` in it is a lane loop."""

    def assign(inner: Forall) -> Block:
        inner = flatten_nest(inner, context)
        simd, legal = inner.simd or loop.simd, legal_mappings(inner, context)
        default = legal[0] if len(legal) == 1 else preferred_mapping(inner, context, in_group=True)
        if context.choose("mapping", inner.span, legal, default) == "groups":
            return group_body(replace(inner, body=in_order(inner, context), simd=simd), context)
        return (lane_loop(inner if uses_planes(inner) else replace(inner, simd=simd), context),)

    return replace_loops(loop.body, assign)


def lane_loop(loop: Forall, context: Scheduling) -> LaneLoop:
    """`loop` with its best axis for lanes last, and a body that one lane can run."""
    loop = replace(loop, body=remove_dead_code(serialise(loop.body, context)))
    if not is_pinned(loop):
        loop = with_lane_axis_last(loop, context)
    if not uses_planes(loop):
        loop = _merge_packed_axes(loop, context)
    if not is_pinned(loop) and len(loop.indices) > 1 and _serialises_last_axis(loop, context):
        last = replace(loop, indices=loop.indices[-1:], extents=loop.extents[-1:])
        body = in_order(last, context)
        loop = replace(loop, indices=loop.indices[:-1], extents=loop.extents[:-1], body=body)
    return LaneLoop(
        loop.indices, loop.extents, loop.body, loop.span, simd=loop.simd, label=loop.label
    )


def with_lane_axis_last(loop: Forall, context: Scheduling) -> Forall:
    axes = range(len(loop.indices))
    best = _best_axis(loop, accesses_in(loop.body), context)[1]
    chosen = context.choose("lane_axis", loop.span, axes, best)
    order = [*(axis for axis in axes if axis != chosen), chosen]
    return replace(
        loop,
        indices=tuple(loop.indices[axis] for axis in order),
        extents=tuple(loop.extents[axis] for axis in order),
    )


def _best_axis(loop: Forall, accesses: list[Accessor], context: Scheduling) -> tuple[int, int]:
    """The price of the gathers and scatters that remain along the best axis, and that axis."""
    local = defined_in(loop.body) - _loop_indices(loop.body)

    def price(access: Accessor, index: Value) -> int:
        offset = context.geometry.offset(access)
        is_uniform = offset.slope(index) == 0 and local.isdisjoint(offset.values())
        if is_uniform or context.geometry.is_adjacent(access, index):
            return 0
        is_store = isinstance(access, Store)
        return context.policy.scatter_cost if is_store else context.policy.gather_cost

    prices = [sum(price(access, index) for access in accesses) for index in loop.indices]
    best = min(reversed(range(len(prices))), key=prices.__getitem__)
    return prices[best], best


def _loop_indices(block: Block) -> set[Value]:
    indices = {index for loop in find(block, Forall) for index in loop.indices}
    return indices | {loop.index for loop in find(block, For)}


def _serialises_last_axis(loop: Forall, context: Scheduling) -> bool:
    at_most, tiny = context.assumptions.at_most, context.policy.tiny_axis
    rows, columns = loop.extents[-2:]
    is_tiny = at_most(columns, tiny) and not at_most(rows, tiny)
    return context.choose("serial_last_axis", loop.span, SWITCH, is_tiny)


def _merge_packed_axes(loop: Forall, context: Scheduling) -> Forall:
    """Makes one axis of the last two, while only addresses use them and none can tell."""
    if len(loop.indices) < 2:
        return loop
    (outer, inner), (rows, columns) = loop.indices[-2:], loop.extents[-2:]
    for op in walk(loop.body):
        if isinstance(op, Accessor):
            across, along = (context.geometry.step(op, index) for index in (outer, inner))
            if across is None or along is None or across != along * columns:
                return loop
            op = replace(op, index=())
        if any(Poly.of(v).mentions(i) for v in operands(op) for i in (outer, inner)):
            return loop
    if not all(context.assumptions.facts.nonnegative(extent) for extent in (rows, columns)):
        return loop
    if not context.choose("merge_axes", loop.span, SWITCH, True):
        return loop
    merger = Rewriter()
    with merger.like(loop, (*loop.extents[:-2], rows * columns)) as indices:
        merger.bind(loop.indices, [*indices[:-1], ZERO, indices[-1]])
        merger.inline(loop.body)
    return _merge_packed_axes(next(outermost_loops(tuple(merger.builder.ops)), loop), context)
