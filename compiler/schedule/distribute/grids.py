"""Distribution: spreads each device-scope `Forall` over the device, by rewriting tensor IR.

Afterwards device scope holds only grids and what the host computes, and each `Forall` inside a grid
is a lane loop.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from klc.compiler.passes.calls import inline_exponentials
from klc.compiler.passes.corner_checks import check_at_corners, hoist_checks
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.passes.producers import in_device_scope
from klc.compiler.passes.rows import nest_reductions
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.chained_scan import chained_scan
from klc.compiler.schedule.distribute.chunks import chunk, chunk_size
from klc.compiler.schedule.distribute.column_scans import split_column_scan
from klc.compiler.schedule.distribute.column_walks import chunk_in_bands
from klc.compiler.schedule.distribute.columns import split_columns
from klc.compiler.schedule.distribute.contractions import implicit_product, with_depth_in_units
from klc.compiler.schedule.distribute.divided_axes import split_divided_axes
from klc.compiler.schedule.distribute.interchange import interchange_loops
from klc.compiler.schedule.distribute.mapping import (
    flatten_nest,
    group_body,
    lane_loop,
    legal_mappings,
    preferred_mapping,
    without_unit_axes,
)
from klc.compiler.schedule.distribute.masked_stores import store_always
from klc.compiler.schedule.distribute.measured_tiles import measure_tiles
from klc.compiler.schedule.distribute.owned_rows import with_row_owners
from klc.compiler.schedule.distribute.partials import run_grid
from klc.compiler.schedule.distribute.private_atomics import small_atomics, with_private_copies
from klc.compiler.schedule.distribute.products.blocks import choose_blocking, oriented_for_target
from klc.compiler.schedule.distribute.products.boxes import with_rows_in_boxes
from klc.compiler.schedule.distribute.products.conditions import with_unconditional_product
from klc.compiler.schedule.distribute.products.nests import product_nest
from klc.compiler.schedule.distribute.products.tile_programs import tile_program
from klc.compiler.schedule.distribute.products.tiling import block_product, block_ragged_product
from klc.compiler.schedule.distribute.register_blocks import block_in_registers
from klc.compiler.schedule.distribute.residency import place_scalars
from klc.compiler.schedule.distribute.rows.blocking import block_rows
from klc.compiler.schedule.distribute.rows.nesting import with_product_apart
from klc.compiler.schedule.distribute.serial_sums import compensate_serial_sums
from klc.compiler.schedule.distribute.serialise import in_order
from klc.compiler.schedule.distribute.short_axes import jam_channels
from klc.compiler.schedule.distribute.staged_terms import with_staged_terms
from klc.compiler.schedule.distribute.staging import stage_crosswise_loads
from klc.compiler.schedule.distribute.tensor_reductions import privatise_tensors
from klc.compiler.schedule.distribute.transposed_copies import transpose_operands
from klc.compiler.schedule.extents import lesser, round_up_to_power_of_two
from klc.compiler.schedule.loops import combines, is_ordered, ordered_step, replace_loops
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Block, For, Forall, If, KernelIR, Op, Prefix, While
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import contains, find, walk
from klc.lang.ir.values import Dimension

_REACH = 1 << 62


def distribute(context: Scheduling) -> KernelIR:
    body = in_device_scope(context.kernel.body, partial(block_rows, context=context))
    kernel = interchange_loops(inline_exponentials(replace(context.kernel, body=body)), context)
    body = nest_reductions(kernel.body, partial(_nests_columns, context=context))
    body = replace_loops(body, lambda loop: _within_reach(loop, context))
    body = replace_loops(body, lambda loop: (replace(loop, body=hoist_checks(loop.body)),))
    context.assumptions.note_loops(body)
    body = privatise_tensors(compensate_serial_sums(body), context)
    body = place_scalars(
        remove_dead_code(_spread(body, context)),
        kernel.span,
        launches_stop_at_failure=not context.target.is_gpu,
    )
    return replace(kernel, body=body)


def _nests_columns(producer: Forall, consumer: Forall, context: Scheduling) -> bool:
    """Whether each lane should reduce a column and then use it, while it is still in cache."""
    assumptions, policy = context.assumptions, context.policy
    if producer.extents[-1] != consumer.extents[-1]:
        return False
    lengths = (product(each.extents) for each in find(producer.body, Forall))
    pays = (
        assumptions.exceeds(product(producer.extents), policy.busy_lanes // 2)
        and assumptions.exceeds(producer.extents[-1], policy.short_column)
        and all(assumptions.at_most(each, policy.cached_column) for each in lengths)
    )
    return context.choose("nest_columns", consumer.span, SWITCH, pays)


def _within_reach(loop: Forall, context: Scheduling) -> Block:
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


def _spread(block: Block, context: Scheduling, splits: int = 0) -> Block:
    """`splits` counts how often `block` has come from splitting a reduction down columns."""
    return replace_loops(
        block, lambda loop: _launches(flatten_nest(loop, context), context, splits)
    )


def _launches(loop: Forall, context: Scheduling, splits: int) -> Block:
    if len(loop.extents) > 1 and context.assumptions.bound(product(loop.extents), [0]) is not None:
        return ()  # However many empty rows there are, they take no time.
    checks, unchecked = check_at_corners(loop)
    if stages := with_depth_in_units(unchecked, context):
        return (*checks, *_spread(stages, context, splits))
    nest = product_nest(with_unconditional_product(unchecked), context.geometry)
    nest = nest or implicit_product(unchecked, context)
    nest = nest and with_rows_in_boxes(oriented_for_target(nest, context), context)
    if nest and (blocking := choose_blocking(nest, context)):
        before, launch, after = block_product(nest, blocking, context)
        return (*checks, *_spread(before, context), *launch, *_spread(after, context, splits))
    if grid := tile_program(loop, context):
        return _launched(grid, context)
    if ragged := block_ragged_product(loop, context):
        before, launch = ragged
        return (*_spread(before, context), *launch)
    if (stages := with_product_apart(loop)) and _runs_apart(stages[-1], context):
        return _spread(stages, context, splits)
    loop = without_unit_axes(loop)
    if stages := jam_channels(loop, context):
        return _spread(stages, context, splits)
    if owners := with_row_owners(loop, context):
        return _by_groups(owners, context, splits)
    if stages := with_staged_terms(loop, context):
        return replace_loops(stages, lambda groups: _by_groups(groups, context, splits))
    loop = split_divided_axes(store_always(loop, context), context)
    legal = legal_mappings(loop, context)
    if "lanes" in legal and (stages := transpose_operands(loop, context)):
        return _spread(stages, context, splits)
    preferred = legal[0] if len(legal) == 1 else preferred_mapping(loop, context)
    if preferred == "lanes":
        if splits < context.policy.column_splits and (stages := split_columns(loop, context)):
            return _spread(stages, context, splits + 1)
        if not splits and (stages := split_column_scan(loop, context)):
            return _spread(stages, context, context.policy.column_splits)
        if "groups" in legal and _starves_lanes(loop, context):
            preferred = "groups"
    mapping = context.choose("mapping", loop.span, legal, preferred)
    return _by_groups(loop, context, splits) if mapping == "groups" else _by_lanes(loop, context)


def _runs_apart(loop: Op, context: Scheduling) -> bool:
    """Whether this product is chosen to run after the rows that lead to it, and not in them."""
    assert isinstance(loop, Forall)
    if (nest := product_nest(loop, context.geometry)) is None:
        return False
    pays = all(context.assumptions.exceeds(n, context.policy.fused_side) for n in nest.shape)
    return context.choose("product_apart", loop.span, SWITCH, pays)


def _by_groups(loop: Forall, context: Scheduling, splits: int) -> Block:
    if is_ordered(loop) or _takes_rows_in_turn(loop, context):
        return _spread(in_order(loop, context), context, splits)
    loop = block_in_registers(loop, None, context)
    grid = Grid(loop.indices, loop.extents, group_body(loop, context), loop.span, label=loop.label)
    return _launched(grid, context)


def _launched(grid: Grid, context: Scheduling) -> Block:
    """`grid`, between the loops that measure its tiles and those that finish its reductions."""
    measuring, builder = Builder(), Builder()
    folds = run_grid(builder, replace(grid, longest=measure_tiles(measuring, grid, context)))
    return (*_spread(tuple(measuring.ops), context), *builder.ops, *_spread(tuple(folds), context))


def _by_lanes(outer: Forall, context: Scheduling) -> Block:
    builder, assumptions = Builder(), context.assumptions
    loop = lane_loop(outer, context)
    total = product(loop.extents)
    if context.target.is_gpu and loop.simd is None and contains(loop.body, For):
        is_few = assumptions.at_most(total, context.policy.few_long_lanes)
        if context.choose("thread_each", loop.span, SWITCH, is_few):
            loop = replace(loop, simd=1)
    if banded := chunk_in_bands(builder, loop, context):
        return (*builder.ops, banded)
    size = chunk_size(loop, context)
    saves_launch = total.constant is not None or combines(loop)
    if saves_launch and context.choose(
        "one_group", loop.span, SWITCH, assumptions.at_most(total, size)
    ):
        return (loop,)
    if isinstance(ordered_step(loop), Prefix):
        clearing, grid = chained_scan(builder, loop, size, context)
        return (*builder.ops, *_spread(clearing, context), grid)
    folds = run_grid(builder, _grid(builder, loop, size, context))
    return (*builder.ops, *(lane_loop(fold, context) for fold in folds))


def _grid(builder: Builder, loop: LaneLoop, size: int, context: Scheduling) -> Grid:
    if (staged := stage_crosswise_loads(loop, context)) is not None:
        return staged
    updates, worthwhile = small_atomics(loop, context)
    pays = bool(updates) and not context.assumptions.at_most(product(loop.extents), worthwhile)
    if not (updates and context.choose("private_atomics", loop.span, SWITCH, pays)):
        return chunk(builder, loop, size, context)
    size = round_up_to_power_of_two(max(context.policy.atomic_chunks * size, worthwhile))
    return with_private_copies(chunk(builder, loop, size, context), updates, context)


def _starves_lanes(loop: Forall, context: Scheduling) -> bool:
    """Whether it has too few iterations to keep the device busy, with long loops inside them."""
    assumptions, policy = context.assumptions, context.policy
    lengths = (product(each.extents) for each in find(loop.body, Forall))
    has_long_loop = any(assumptions.exceeds(each, policy.long_inner_loop) for each in lengths)
    return has_long_loop and assumptions.at_most(product(loop.extents), policy.few_lanes)


def _takes_rows_in_turn(loop: Forall, context: Scheduling) -> bool:
    """Loops under a condition are left to groups: in device scope the host might have to wait."""
    assumptions, inner = context.assumptions, find(loop.body, Forall)
    is_possible = (
        assumptions.at_most(product(loop.extents), context.policy.few_rows)
        and all(assumptions.is_known(extent) for each in inner for extent in each.extents)
        and not any(
            isinstance(op, If | While) and contains((op,), Forall) for op in walk(loop.body)
        )
    )
    if not (inner and is_possible):
        return False
    long = context.policy.long_row
    is_long = any(assumptions.exceeds(product(each.extents), long) for each in inner)
    return context.choose("rows_in_turn", loop.span, SWITCH, is_long)
