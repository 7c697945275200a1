"""Cuts a device-wide lane loop into chunks, one for each group.

Chunk sizes depend on the loop and its shape alone, never on the number of threads, so a
reduction always combines in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.extents import (
    clipped,
    count_of,
    greater,
    powers_of_two,
    round_up_to_power_of_two,
)
from klc.compiler.schedule.loops import combines, is_pinned, ordered_step, reductions, uses_planes
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.compiler.schedule.widths import preferred_width, shares_rows
from klc.lang.analysis.uniformity import varying
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import PLANE, For, Forall, Index, Load, While
from klc.lang.ir.poly import ONE, Poly, product, unflatten
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Role, Value

_LARGEST_CHUNK = 1 << 20


def chunk_size(loop: LaneLoop, context: Scheduling) -> int:
    """How many iterations of a lane loop one group takes: a power of two, and whole planes."""
    policy, width = context.policy, loop.simd or preferred_width(loop, context)
    if not context.target.is_gpu:
        size = round_up_to_power_of_two(policy.task_cost // max(cost(loop.body), 1))
        size = min(size, policy.largest_cpu_chunk)
        size = max(size // (1 if combines(loop) else policy.chunk_parts), PLANE, width)
    elif (ordered := ordered_step(loop)) is not None:
        # A group holds what it loads, which may be narrower than what it adds up.
        held = [op.buffer.elem for op in find(loop.body, Load)] or ordered.operator.elems
        size = policy.gpu_scan_bytes // max(4, *(elem.size for elem in held))
    else:
        steps = policy.reduction_steps if reductions(loop) else 1
        size = policy.block_threads * width * (policy.uneven_steps if _is_uneven(loop) else steps)
        if loop.simd == 1 and contains(loop.body, For):
            size = min(size, _spreading_size(loop, context))
    return context.choose("chunk", loop.span, powers_of_two(PLANE, _LARGEST_CHUNK), size)


def _spreading_size(loop: LaneLoop, context: Scheduling) -> int:
    """Few long iterations go in small blocks, so that every multiprocessor gets some."""
    policy, total = context.policy, product(loop.extents)
    for size in powers_of_two(PLANE, policy.block_threads // 2):
        if context.assumptions.at_most(total, size * policy.busy_blocks):
            return size
    return _LARGEST_CHUNK


def chunk(builder: Builder, loop: LaneLoop, size: int, context: Scheduling) -> Grid:
    """A grid whose groups each run a lane loop over about `size` iterations of `loop`.

    Long rows are cut; short ones are taken several at a time. Scalars go to `builder`.
    """
    if whole := _whole_axes(loop, size, context):
        return _chunk_of_slabs(builder, loop, size, whole)
    *leading, columns = loop.extents
    rows = count_of(builder, tuple(leading))
    rows_each, columns_each = _chunk_shape(builder, loop, size, context)
    grid = rows.ceil_div(rows_each), columns.ceil_div(columns_each) if columns_each else ONE
    copier = Rewriter(builder)
    with builder.block():
        row, column = builder.indices(grid, ("row", "chunk"))
        length = (
            clipped(builder, columns_each, Poly.of(column), columns) if columns_each else columns
        )
        extents: Index = (length,)
        if rows_each != 1:
            extents = (clipped(builder, rows_each, Poly.of(row), rows), length)
        with copier.like(loop, extents) as indices:
            position = Poly.of(row) * rows_each + sum(map(Poly.of, indices[:-1]))
            along = Poly.of(column) * (columns_each or 0) + Poly.of(indices[-1])
            copier.bind(loop.indices, [*unflatten(position, tuple(leading)), along])
            copier.inline(loop.body)
        body = tuple(builder.ops)
    return Grid((row, column), grid, body, loop.span, label=loop.label)


def _whole_axes(loop: LaneLoop, size: int, context: Scheduling) -> int:
    """How many of the last axes a CPU's chunk takes whole, if its rows have several subscripts.

    Nested loops then walk its short rows, where each row's number would have to be divided.
    """
    assumptions = context.assumptions
    if context.target.is_gpu or len(loop.extents) < 3:
        return 0
    if not assumptions.at_most(loop.extents[-1], context.policy.short_row):
        return 0
    counts = range(len(loop.extents) - 1, 0, -1)
    return next((n for n in counts if assumptions.at_most(product(loop.extents[-n:]), size)), 0)


def _chunk_of_slabs(builder: Builder, loop: LaneLoop, size: int, whole: int) -> Grid:
    """Each takes a few steps along the axis before the whole ones."""
    (*leading, slabs), slab = loop.extents[:-whole], loop.extents[-whole:]
    each = greater(builder, Poly.of(size) // greater(builder, count_of(builder, slab), 1), 1)
    grid, copier = (*leading, slabs.ceil_div(each)), Rewriter(builder)
    with builder.block():
        *outer, piece = builder.indices(grid)
        with copier.like(loop, (clipped(builder, each, Poly.of(piece), slabs), *slab)) as indices:
            position = Poly.of(piece) * each + Poly.of(indices[0])
            copier.bind(loop.indices, [*outer, position, *indices[1:]])
            copier.inline(loop.body)
        body = tuple(builder.ops)
    return Grid((*outer, piece), grid, body, loop.span, label=loop.label)


def _chunk_shape(
    builder: Builder, loop: Forall, size: int, context: Scheduling
) -> tuple[Poly, int | None]:
    """The rows and the columns of a chunk. No columns means whole rows."""
    columns = loop.extents[-1]
    if len(loop.extents) == 1:
        return ONE, size
    if not context.target.is_gpu:
        length = greater(builder, columns, 1)
        is_short = context.assumptions.at_most(columns, min(size, context.policy.short_row))
        return greater(builder, Poly.of(size) // length, 1), None if is_short else size
    policy = context.policy
    widest, taps = size, [op.index for op in find(loop.body, For) if op.count.constant]
    if _is_uneven(loop):
        widest = policy.uneven_columns
    elif shares_rows(loop, context) or _shifts_rows(loop, taps):
        widest = size // policy.halo_rows
    elif _shifts_rows(loop, loop.indices[-1:]):
        widest = min(policy.slanted_columns, size)
    legal = powers_of_two(PLANE if uses_planes(loop) else 2, size)
    widest = context.choose("chunk_columns", loop.span, legal, max(widest, legal[0]))
    short = context.assumptions.bound(columns, powers_of_two(1, widest // 2))
    return (Poly.of(size // short), None) if short else (Poly.of(size // widest), widest)


def _shifts_rows(loop: Forall, shifters: Sequence[Value]) -> bool:
    """Whether arithmetic on its own row and on `shifters` picks the row that some load reads."""
    loads = [op for op in find(loop.body, Load) if op.buffer.role is not Role.TABLE]
    by_row, by_shift, by_data = (
        varying(loop.body, seeds)
        for seeds in (loop.indices[-2:-1], shifters, [op.result for op in loads])
    )
    rows = ({*op.index[-2].values()} for op in loads if len(op.index) > 1)
    return any(row & by_row and row & by_shift and not row & by_data for row in rows)


def _is_uneven(loop: Forall) -> bool:
    """Whether its iterations differ in length, so that a block should take a compact chunk."""
    return len(loop.extents) > 1 and contains(loop.body, While) and not is_pinned(loop)
