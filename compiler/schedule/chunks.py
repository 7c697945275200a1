"""Cuts a device-wide lane loop into chunks, one for each group.

Chunk sizes depend on the loop and its shape alone, never on the number of threads, so a
reduction always combines in the same order.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.assumptions import powers_of_two, round_up_to_power_of_two
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.loops import ordered_step, reductions
from klc.compiler.schedule.widths import BLOCK_THREADS, lane_width
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import PLANE, Forall, Index, Opcode
from klc.lang.ir.poly import ONE, Poly, product, unflatten
from klc.lang.ir.rewriter import Rewriter

TASK_COST = 1 << 18
"""The work of one CPU task, in the units of `cost`: enough to hide handing it out."""
_LARGEST_CPU_CHUNK = 1 << 15
_GPU_REDUCTION_STEPS = 16
_GPU_SCAN_CHUNK = 4096


def chunk_size(loop: Forall, context: Context) -> int:
    """How many iterations of a lane loop one group takes: a power of two, and whole planes."""
    width = lane_width(loop, context)
    if not context.target.is_gpu:
        size = round_up_to_power_of_two(TASK_COST // max(cost(loop.body), 1))
        return max(min(size, _LARGEST_CPU_CHUNK), PLANE, width)
    if (ordered := ordered_step(loop)) is not None:
        return _GPU_SCAN_CHUNK * 4 // max(4, *(e.size for e in ordered.operator.elems))
    return BLOCK_THREADS * width * (_GPU_REDUCTION_STEPS if reductions(loop) else 1)


def clipped(builder: Builder, size: Poly | int, piece: Poly, whole: Poly) -> Poly:
    """The length of piece number `piece`, when `whole` is cut into pieces of `size`."""
    return Poly.of(builder.relate(Opcode.MIN, size, whole - piece * size))


def count_of(builder: Builder, extents: Index) -> Poly:
    """How many indices lie inside `extents`, of which any may be negative."""
    return product(Poly.of(builder.relate(Opcode.MAX, extent, 0)) for extent in extents)


def chunk(builder: Builder, loop: Forall, size: int, context: Context) -> Forall:
    """A grid whose groups each run a lane loop over about `size` iterations of `loop`.

    Long rows are cut; short ones are taken several at a time. Scalars go to `builder`.
    """
    *leading, columns = loop.extents
    rows = count_of(builder, tuple(leading))
    rows_each = _rows_per_chunk(builder, columns, size, context) if leading else ONE
    takes_whole_rows = context.target.is_gpu and rows_each != 1
    grid = rows.ceil_div(rows_each), ONE if takes_whole_rows else columns.ceil_div(size)
    copier = Rewriter(builder)
    with builder.block():
        row, column = builder.indices(grid, ("row", "chunk"))
        first = Poly.of(0) if takes_whole_rows else Poly.of(column) * size
        extents: Index = (
            columns if takes_whole_rows else clipped(builder, size, Poly.of(column), columns),
        )
        if rows_each != 1:
            extents = (clipped(builder, rows_each, Poly.of(row), rows), *extents)
        with copier.like(loop, extents) as indices:
            position = Poly.of(row) * rows_each + sum(map(Poly.of, indices[:-1]))
            outer = unflatten(position, tuple(leading))
            copier.bind(loop.indices, [*outer, first + Poly.of(indices[-1])])
            copier.inline(loop.body)
        body = tuple(builder.ops)
    return replace(loop, indices=(row, column), extents=grid, body=body, construct="parallel")


def _rows_per_chunk(builder: Builder, columns: Poly, size: int, context: Context) -> Poly:
    if context.target.is_gpu:
        return Poly.of(size // (context.assumptions.bound(columns, powers_of_two(1, size)) or size))
    length = Poly.of(builder.relate(Opcode.MAX, columns, 1))
    return Poly.of(builder.relate(Opcode.MAX, Poly.of(size) // length, 1))
