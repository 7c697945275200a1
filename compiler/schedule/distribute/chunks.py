"""Cuts a device-wide lane loop into chunks, one for each group.

Chunk sizes depend on the loop and its shape alone, never on the number of threads, so a
reduction always combines in the same order.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.assumptions import powers_of_two, round_up_to_power_of_two
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.extents import clipped, count_of, greater
from klc.compiler.schedule.loops import is_pinned, ordered_step, reductions
from klc.compiler.schedule.widths import BLOCK_THREADS, lane_width, shares_rows
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import PLANE, Forall, Index, While
from klc.lang.ir.poly import ONE, Poly, unflatten
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains

TASK_COST = 1 << 18
"""The work of one CPU task, in the units of `cost`: enough to hide handing it out."""
_LARGEST_CPU_CHUNK = 1 << 15
_GPU_REDUCTION_STEPS = 16
_HALO_ROWS = 8
"""A block takes this many rows of a stencil, so that its first-level cache serves the overlap."""
_PATCH_COLUMNS = 8
"""A warp waits for its slowest thread, and those of a compact patch tend to agree."""
_UNEVEN_STEPS = 2
"""A thread takes several iterations of a column, and works out what they share just once."""
_GPU_SCAN_BYTES = 16 * 1024


def chunk_size(loop: Forall, context: Context) -> int:
    """How many iterations of a lane loop one group takes: a power of two, and whole planes."""
    width = lane_width(loop, context)
    if not context.target.is_gpu:
        size = round_up_to_power_of_two(TASK_COST // max(cost(loop.body), 1))
        return max(min(size, _LARGEST_CPU_CHUNK), PLANE, width)
    if (ordered := ordered_step(loop)) is not None:
        return _GPU_SCAN_BYTES // max(4, *(elem.size for elem in ordered.operator.elems))
    steps = _GPU_REDUCTION_STEPS if reductions(loop) else 1
    return BLOCK_THREADS * width * (_UNEVEN_STEPS if _takes_patches(loop) else steps)


def chunk(builder: Builder, loop: Forall, size: int, context: Context) -> Forall:
    """A grid whose groups each run a lane loop over about `size` iterations of `loop`.

    Long rows are cut; short ones are taken several at a time. Scalars go to `builder`.
    """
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
    return replace(loop, indices=(row, column), extents=grid, body=body, construct="parallel")


def _chunk_shape(
    builder: Builder, loop: Forall, size: int, context: Context
) -> tuple[Poly, int | None]:
    """The rows and the columns of a chunk. No columns means whole rows."""
    columns = loop.extents[-1]
    if len(loop.extents) == 1:
        return ONE, size
    if not context.target.is_gpu:
        length = greater(builder, columns, 1)
        return greater(builder, Poly.of(size) // length, 1), size
    widest = size // _HALO_ROWS if shares_rows(loop, context) else size
    if _takes_patches(loop):
        widest = _PATCH_COLUMNS
    short = context.assumptions.bound(columns, powers_of_two(1, widest // 2))
    return (Poly.of(size // short), None) if short else (Poly.of(size // widest), widest)


def _takes_patches(loop: Forall) -> bool:
    return len(loop.extents) > 1 and contains(loop.body, While) and not is_pinned(loop)
