"""Decides who runs the iterations of a `Forall`: each a group of workers, or each a lane.

The choice follows memory, not the keyword: lanes should touch neighbouring addresses.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal

from klc.compiler.passes.cost import UNKNOWN_TRIPS, cost
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.lane_tensors import keep_in_registers, lane_rows
from klc.compiler.schedule.distribute.register_blocks import block_in_registers
from klc.compiler.schedule.distribute.row_walks import unroll_row_walks
from klc.compiler.schedule.distribute.serialise import in_order, serialise
from klc.compiler.schedule.distribute.short_axes import jam_lists, jam_taps
from klc.compiler.schedule.distribute.staged_terms import with_staged_loops
from klc.compiler.schedule.distribute.trips import Trips
from klc.compiler.schedule.lane_tiles import lane_tile_shape, tile_too_large
from klc.compiler.schedule.loops import (
    accesses_in,
    combines,
    is_ordered,
    is_pinned,
    outermost_loops,
    reductions,
    replace_loops,
    tiles_in,
    uses_planes,
)
from klc.compiler.schedule.ops import LaneLoop
from klc.compiler.schedule.sliding import slides
from klc.compiler.schedule.widths import typical_length
from klc.lang.analysis.places import axes
from klc.lang.errors import CompileError
from klc.lang.ir.ops import Accessor, Atomic, Block, Compute, For, Forall, Load, Store, While
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, defined_in, find, operands, walk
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


def without_unit_axes(loop: Forall) -> Forall:
    """Those of extent 1, as `keepdims` leaves them, would seem the best of all for lanes."""
    kept = {index: extent for index, extent in axes(loop).items() if extent != 1}
    if is_pinned(loop) or len(kept) in (0, len(loop.indices)):
        return loop
    copier = Rewriter()
    copier.bind(loop.indices, [ZERO] * len(loop.indices))
    with copier.like(loop, tuple(kept.values()), [index.name for index in kept]) as indices:
        copier.bind(kept, indices)
        copier.inline(loop.body)
    return next(outermost_loops(tuple(copier.builder.ops)), loop)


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


def preferred_mapping(loop: Forall, context: Scheduling, group: Forall | None = None) -> Assignee:
    """For a loop with others inside it: whichever leaves the fewer gathers and scatters.

    `group` is the loop of the group that it stands in, if it does.
    """
    policy, trips, in_group = context.policy, Trips(loop), group is not None
    short = policy.short_loop_in_group if in_group else policy.short_loop
    if any((product(tile.shape).constant or 0) > policy.group_tile for tile in tiles_in(loop.body)):
        return "groups"

    def is_small(inner: Forall) -> bool:
        return trips.over(inner.indices) <= policy.small_tensor

    def is_short(inner: Forall) -> bool:
        """A window is, if no stretch of it in memory is any longer."""
        if context.assumptions.at_most(product(inner.extents), short):
            return True
        if group and len(inner.extents) == 1 and (typical := typical_length(inner, group, context)):
            return typical <= min(short, policy.small_tensor)
        return is_small(inner) and all(
            _run_length(inner, axis, trips, context) <= short for axis in range(len(inner.indices))
        )

    long = [each for each in find(loop.body, Forall) if not is_short(each)]
    leaves = [each for each in long if not any(other in long for other in find(each.body, Forall))]
    if all(map(is_small, long)) and (
        _is_mostly_outside(loop, leaves, trips) or (not in_group and _counts(loop, context))
    ):
        return "lanes"
    if not in_group and _has_many_windows(loop, long, context):
        return "lanes"
    if not in_group and all(map(is_small, long)) and _are_few_recurrences(loop, leaves, context):
        return "groups"
    # Only the first pass over a buffer counts: a group keeps what it has read.
    first = {op.buffer: each for each in reversed(leaves) for op in accesses_in(each.body)}
    rows, inward, weights = lane_rows(loop, context), 0, {}
    for leaf in leaves:
        accesses = [op for op in accesses_in(leaf.body) if first[op.buffer] is leaf]
        price = _best_axis(leaf, dict.fromkeys(accesses, 1), context, trips)[0]
        if is_small(leaf) and combines(leaf):
            # Lanes take about as long to combine a few values as to compute them.
            has_tuples = any(len(cells) > 1 for cells in reductions(leaf))
            price += policy.tuple_combining_cost if has_tuples else 1
        inward += price * _repeats(trips.around[leaf], trips)
        for op in accesses:
            # A lane reads a small row of its own just once.
            moving = trips.moving(leaf, op.index) if op in rows else trips.around[leaf]
            weights[op] = _repeats(moving, trips)
    outward, axis = _best_axis(loop, weights, context)
    few = policy.few_iterations_in_group if in_group else policy.few_iterations
    if inward != outward:
        # Lanes that gather need many others to hide the wait.
        is_starved = (
            outward > 0 and not in_group and context.assumptions.at_most(product(loop.extents), few)
        )
        suits_groups = inward < outward or (is_starved and loop.construct == "parallel")
    else:
        suits_groups = (
            loop.construct == "parallel"
            or context.assumptions.at_most(product(loop.extents), few)
            or context.assumptions.at_most(loop.extents[axis], policy.short_loop)
        )
    return "groups" if suits_groups else "lanes"


def _are_few_recurrences(loop: Forall, leaves: list[Forall], context: Scheduling) -> bool:
    """Whether a GPU has too few long serial loops for a thread each, and threads can share one."""
    assumptions, policy = context.assumptions, context.policy
    serial = [op for op in loop.body if isinstance(op, For) and any(e in op.body for e in leaves)]
    return (
        context.target.is_gpu
        and any(assumptions.exceeds(Poly.of(op.count), policy.short_loop_in_group) for op in serial)
        and assumptions.at_most(product(loop.extents), policy.few_long_lanes // 2)
    )


def _counts(loop: Forall, context: Scheduling) -> bool:
    """Whether it updates a small atomic tensor, of which only lanes get private copies."""
    targets = (op.buffer for op in loop.body if isinstance(op, Atomic))
    sizes = (product(each.shape) * each.elem.size for each in targets)
    return any(context.assumptions.at_most(n, context.policy.atomic_copy_bytes) for n in sizes)


def _has_many_windows(loop: Forall, inner: list[Forall], context: Scheduling) -> bool:
    """Whether each of many elements has a window of its own size, which is then likely small."""
    local = {*loop.indices, *defined_in(loop.body)}
    return (
        loop.construct != "parallel"
        and all(len(each.extents) > 1 or slides(each.extents[0], loop) for each in inner)
        and all(not local.isdisjoint(n.values()) for each in inner for n in each.extents)
        and context.assumptions.exceeds(product(loop.extents), context.policy.few_long_lanes)
    )


def _repeats(indices: Iterable[Value], trips: Trips) -> int:
    return math.prod(min(trips.most[index], UNKNOWN_TRIPS) for index in indices)


def _is_mostly_outside(loop: Forall, leaves: list[Forall], trips: Trips) -> bool:
    """Whether most of the work in `loop` is outside `leaves`, where a group cannot share it."""
    inside = set(walk(tuple(leaves)))
    work: Counter[bool] = Counter()
    for op, around in trips.around.items():
        work[op in inside] += 0 if op.nested else cost((op,)) * _repeats(around, trips)
    return work[False] >= work[True]


def _run_length(loop: Forall, axis: int, trips: Trips, context: Scheduling) -> int:
    """The most lanes along an axis of an inner loop, with any that `_merge_packed_axes` adds."""
    first = axis
    while first > 0 and _are_packed(loop, first, context):
        first -= 1
    return trips.over(loop.indices[first : axis + 1])


def group_body(loop: Forall, context: Scheduling) -> Block:
    """The body of `loop` for a group to run: each `Forall` in it is a lane loop."""

    def assign(inner: Forall) -> Block:
        inner = flatten_nest(inner, context)
        simd, legal = inner.simd or loop.simd, legal_mappings(inner, context)
        default = legal[0] if len(legal) == 1 else preferred_mapping(inner, context, loop)
        if context.choose("mapping", inner.span, legal, default) == "groups":
            return group_body(replace(inner, body=in_order(inner, context), simd=simd), context)
        return (lane_loop(inner if uses_planes(inner) else replace(inner, simd=simd), context),)

    return replace_loops(with_staged_loops(loop.body, context), assign)


def lane_loop(loop: Forall, context: Scheduling) -> LaneLoop:
    """`loop` with its best axis for lanes last, and a body that one lane can run."""
    if contains(loop.body, Forall, For, While):
        loop = block_in_registers(loop, _likely_lane_axis(loop, context), context)
    loop = replace(loop, body=remove_dead_code(serialise(loop.body, context)))
    if not is_pinned(loop):
        loop = jam_taps(with_lane_axis_last(jam_lists(loop, context), context), context)
    merged = loop if uses_planes(loop) else _merge_packed_axes(loop, context)
    if not is_pinned(loop) and len(merged.indices) > 1 and _serialises_last_axis(merged, context):
        # A merged subscript runs past its own axis, which only an address may do.
        kept = len(merged.indices) - 1
        last = replace(loop, indices=loop.indices[kept:], extents=loop.extents[kept:])
        body = in_order(last, context)
        loop = replace(loop, indices=loop.indices[:kept], extents=loop.extents[:kept], body=body)
    else:
        loop = merged
    loop = unroll_row_walks(keep_in_registers(loop, context), context)
    return LaneLoop(
        loop.indices, loop.extents, loop.body, loop.span, simd=loop.simd, label=loop.label
    )


def _likely_lane_axis(loop: Forall, context: Scheduling) -> int:
    """The best one, unless it is so short that each lane will take all of it."""
    best = _best_axis(loop, dict.fromkeys(accesses_in(loop.body), 1), context)[1]
    others = [axis for axis in range(len(loop.indices)) if axis != best]
    is_tiny = others and context.assumptions.at_most(loop.extents[best], context.policy.tiny_axis)
    return others[-1] if is_tiny else best


def with_lane_axis_last(loop: Forall, context: Scheduling) -> Forall:
    legal = range(len(loop.indices))
    best = _best_axis(loop, dict.fromkeys(accesses_in(loop.body), 1), context)[1]
    chosen = context.choose("lane_axis", loop.span, legal, best)
    order = [*(axis for axis in legal if axis != chosen), chosen]
    return replace(
        loop,
        indices=tuple(loop.indices[axis] for axis in order),
        extents=tuple(loop.extents[axis] for axis in order),
    )


def _best_axis(
    loop: Forall, weights: Mapping[Accessor, int], context: Scheduling, trips: Trips | None = None
) -> tuple[int, int]:
    """The price of the gathers and scatters that remain along the best axis, and that axis.

    With `trips`, an axis that is too short to fill a vector counts as if it gathered.
    """
    policy, local = context.policy, defined_in(loop.body) - _loop_indices(loop.body)

    def price(access: Accessor, axis: int) -> int:
        offset, size = context.geometry.offset(access), access.buffer.elem.size
        step = offset.slope(loop.indices[axis])
        if step == 0 and local.isdisjoint(offset.values()):
            return 0
        is_filled = not trips or _run_length(loop, axis, trips, context) > policy.tiny_axis
        apart = abs(step.constant or 0) if step is not None and is_filled else 0
        if 0 < apart <= policy.shuffled_stride * size:
            return int(apart != size)
        if isinstance(access, Store):
            return policy.scatter_cost
        repeats = context.geometry.repeats_neighbours(access, loop.indices[axis])
        return 0 if repeats else policy.gather_cost

    prices = [
        sum(price(access, axis) * weight for access, weight in weights.items())
        for axis in range(len(loop.indices))
    ]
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


def _are_packed(loop: Forall, axis: int, context: Scheduling) -> bool:
    """Whether every access goes on from the end of `axis` to the next step of the axis before."""
    for op in accesses_in(loop.body):
        across, along = (context.geometry.step(op, i) for i in loop.indices[axis - 1 : axis + 1])
        if across is None or along is None or across != along * loop.extents[axis]:
            return False
    return True


def _merge_packed_axes(loop: Forall, context: Scheduling) -> Forall:
    """Makes one axis of the last two, while only addresses use them and none can tell."""
    if len(loop.indices) < 2 or not _are_packed(loop, len(loop.indices) - 1, context):
        return loop
    (outer, inner), (rows, columns) = loop.indices[-2:], loop.extents[-2:]
    for op in walk(loop.body):
        if isinstance(op, Accessor):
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
    merged = next(outermost_loops(tuple(merger.builder.ops)), None)
    return loop if merged is None else _merge_packed_axes(merged, context)
