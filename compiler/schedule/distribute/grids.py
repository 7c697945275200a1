"""Spreads each device-scope `Forall` over the device, by rewriting tensor IR.

Afterwards there are two kinds of `Forall`. A *grid* (`construct == "parallel"`) stands in device
scope, gives each iteration to a group, and reduces into nothing outside it. A *lane loop* (any
other) holds no `Forall`, and spreads its last axis over the lanes of one group: the grid's, or
in device scope a single group of its own.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.abi.targets import PerDevice
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.assumptions import round_up_to_power_of_two
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.distribute.chained_scan import chained_scan
from klc.compiler.schedule.distribute.chunks import chunk, chunk_size
from klc.compiler.schedule.distribute.columns import split_columns
from klc.compiler.schedule.distribute.mapping import (
    flatten_nest,
    group_body,
    lane_loop,
    wants_groups,
)
from klc.compiler.schedule.distribute.partials import run_grid
from klc.compiler.schedule.distribute.private_atomics import small_atomics, with_private_copies
from klc.compiler.schedule.distribute.serialise import in_order
from klc.compiler.schedule.distribute.staging import stage_crosswise_loads
from klc.compiler.schedule.distribute.tensor_reductions import privatise_tensors
from klc.compiler.schedule.extents import lesser
from klc.compiler.schedule.loops import (
    is_ordered,
    is_pinned,
    ordered_step,
    reductions,
    replace_loops,
)
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Block, For, Forall, If, Prefix, While
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import contains, find, walk
from klc.lang.ir.values import Dimension

_REACH = 1 << 62
_SPLITS = 3
"""How often the partial results of a reduction down columns may be split again."""
_LONGER_WITH_COPIES = 16
_TOO_FEW_TO_SHARE = 1 << 16
"""So few long iterations need a thread each to fill a GPU."""
_FEW_LANES = PerDevice(cpu=8, gpu=512)
_LONG_LOOP = 4096
"""So few lanes, each with a longer loop than this, would leave the device idle."""
_FEW_GROUPS = 8
_LONG_ROW = PerDevice(cpu=1 << 18, gpu=1 << 21)
"""A few rows this long are better taken in turn by all of a CPU or a GPU."""


def distribute(block: Block, context: Context) -> Block:
    block = replace_loops(block, lambda loop: _within_reach(loop, context))
    return remove_dead_code(_spread(privatise_tensors(block, context), context))


def _within_reach(loop: Forall, context: Context) -> Block:
    """No run gets to the end of a longer axis, and cutting one into chunks could overflow."""
    builder, interval = Builder(), context.assumptions.facts.interval

    def is_unbounded(extent: Poly) -> bool:
        is_shape = all(isinstance(value, Dimension) for value in extent.values())
        return not is_shape and interval(extent)[1] > _REACH

    extents = tuple(
        lesser(builder, extent, _REACH) if is_unbounded(extent) else extent
        for extent in loop.extents
    )
    return (*builder.ops, replace(loop, extents=extents))


def _spread(block: Block, context: Context, may_split: int = _SPLITS) -> Block:
    return replace_loops(block, lambda loop: _launches(flatten_nest(loop), context, may_split))


def _launches(loop: Forall, context: Context, may_split: int) -> Block:
    if len(loop.extents) > 1 and context.assumptions.bound(product(loop.extents), [0]) is not None:
        return ()  # However many empty rows there are, they take no time.
    if wants_groups(loop, context):
        return _by_groups(loop, context)
    if may_split and (stages := split_columns(loop, context)) is not None:
        return _spread(privatise_tensors(stages, context), context, may_split - 1)
    if _starves_lanes(loop, context):
        return _by_groups(loop, context)
    return _by_lanes(loop, context)


def _by_groups(loop: Forall, context: Context) -> Block:
    if is_ordered(loop) or _has_few_long_rows(loop, context):
        return _spread(in_order(loop, context), context)
    builder = Builder()
    folds = run_grid(builder, replace(loop, body=group_body(loop, context), construct="parallel"))
    return (*builder.ops, *_spread(tuple(folds), context))


def _by_lanes(loop: Forall, context: Context) -> Block:
    builder = Builder()
    loop = lane_loop(loop, context)
    total = product(loop.extents)
    has_long_lanes = context.target.is_gpu and loop.simd is None and contains(loop.body, For)
    if has_long_lanes and context.assumptions.at_most(total, _TOO_FEW_TO_SHARE):
        loop = replace(loop, simd=1)
    size = chunk_size(loop, context)
    saves_launch = total.constant is not None or bool(reductions(loop)) or is_ordered(loop)
    if saves_launch and context.assumptions.at_most(total, size):
        return (loop,)
    if isinstance(ordered_step(loop), Prefix):
        clear, grid = chained_scan(builder, loop, size, context)
        return (*builder.ops, *_spread((clear,), context), grid)
    folds = run_grid(builder, _grid(builder, loop, size, context))
    return (*builder.ops, *(lane_loop(fold, context) for fold in folds))


def _grid(builder: Builder, loop: Forall, size: int, context: Context) -> Forall:
    if (staged := stage_crosswise_loads(loop, context)) is not None:
        return staged
    updates, worthwhile = small_atomics(loop, context)
    if not updates or context.assumptions.at_most(product(loop.extents), worthwhile):
        return chunk(builder, loop, size, context)
    size = round_up_to_power_of_two(max(_LONGER_WITH_COPIES * size, worthwhile))
    return with_private_copies(chunk(builder, loop, size, context), updates, context)


def _starves_lanes(loop: Forall, context: Context) -> bool:
    """Whether it has too few iterations to keep the device busy, with long loops inside them."""
    assumptions, inner = context.assumptions, find(loop.body, Forall)
    return (
        not is_pinned(loop)
        and any(assumptions.exceeds(product(each.extents), _LONG_LOOP) for each in inner)
        and assumptions.at_most(product(loop.extents), _FEW_LANES.on(context.target))
    )


def _has_few_long_rows(loop: Forall, context: Context) -> bool:
    """Loops under a condition are left to groups: in device scope the host might have to wait."""
    assumptions, long = context.assumptions, _LONG_ROW.on(context.target)
    inner = find(loop.body, Forall)
    return (
        assumptions.at_most(product(loop.extents), _FEW_GROUPS)
        and any(assumptions.exceeds(product(each.extents), long) for each in inner)
        and all(assumptions.is_known(extent) for each in inner for extent in each.extents)
        and not any(
            isinstance(op, If | While) and contains((op,), Forall) for op in walk(loop.body)
        )
    )
