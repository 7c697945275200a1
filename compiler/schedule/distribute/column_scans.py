"""Cuts a scan down columns into pieces, when the columns alone are too few to fill the device.

The total of each piece is found, those are scanned, and a piece then starts from what precedes it.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import Partials
from klc.compiler.schedule.extents import clipped, count_of, greater, lesser, powers_of_two
from klc.compiler.schedule.loops import is_pinned, ordered_step, reductions
from klc.lang.analysis.effects import effects
from klc.lang.ir.ops import Accumulate, Block, Compute, Forall, Load, Prefix
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import defined_in
from klc.lang.ir.values import Value


def split_column_scan(loop: Forall, context: Scheduling, most: int | None = None) -> Block | None:
    """Loops that do the work of `loop` with more lanes, if each iteration is one long scan.

    The scan of the pieces' totals may be cut again, into at `most` so many.
    """
    inner = loop.body[-1] if loop.body else None
    if not (isinstance(inner, Forall) and isinstance(scan := ordered_step(inner), Prefix)):
        return None
    local, written = {*loop.indices, *defined_in(loop.body)}, effects(loop.body).writes
    is_free = all(
        isinstance(op, Compute) or (isinstance(op, Load) and op.buffer not in written)
        for op in loop.body[:-1]
    )
    is_even = local.isdisjoint(inner.extents[0].values())
    if is_pinned(loop) or reductions(inner) or scan.seed or not (is_free and is_even):
        return None
    legal = powers_of_two(1, most or context.policy.busy_lanes)
    wanted = min(_pieces_wanted(loop, inner, context), legal[-1])
    pieces = context.choose("pieces", loop.span, legal, wanted)
    if pieces == 1:
        return None
    *reducing, of_totals, seeded = _in_pieces(loop, inner, scan, pieces, context)
    assert isinstance(of_totals, Forall)
    fewer = max(pieces // context.policy.shortest_piece, 1)
    return *reducing, *(split_column_scan(of_totals, context, fewer) or (of_totals,)), seeded


def _pieces_wanted(loop: Forall, inner: Forall, context: Scheduling) -> int:
    """A second pass pays only if the device would be mostly idle."""
    assumptions, policy = context.assumptions, context.policy
    lanes = assumptions.magnitude(product(loop.extents), powers_of_two(1, policy.busy_lanes // 16))
    if lanes is None or not assumptions.exceeds(inner.extents[0], policy.short_scan):
        return 1
    return min(policy.busy_lanes // lanes, policy.scan_pieces)


def _in_pieces(loop: Forall, inner: Forall, scan: Prefix, most: int, context: Scheduling) -> Block:
    copier, operator = Rewriter(), scan.operator
    builder = copier.builder
    length = count_of(builder, inner.extents)
    pieces = lesser(builder, greater(builder, length // context.policy.shortest_piece, 1), most)
    shape, each = (pieces, *loop.extents), length.ceil_div(pieces)
    totals, starts = (Partials(builder, operator, shape, loop.span) for _ in range(2))

    def run(piece: Poly, body: Block) -> None:
        copier.inline(loop.body[:-1])
        with copier.like(inner, (clipped(builder, each, piece, length),)) as (index,):
            copier.bind(inner.indices, [piece * each + Poly.of(index)])
            copier.inline(body)

    with copier.like(loop, shape) as indices:
        copier.bind(loop.indices, indices[1:])
        cells = tuple(map(builder.declare, operator.identity))
        terms = inner.body[: inner.body.index(scan)]
        run(Poly.of(indices[0]), (*terms, Accumulate(operator, cells, scan.values, scan.span)))
        totals.store(tuple(map(Poly.of, indices)), map(builder.get, cells))
    with copier.like(loop, loop.extents) as columns, copier.like(inner, (pieces,)) as earlier:
        index, results = tuple(map(Poly.of, earlier + columns)), tuple(map(Value, operator.elems))
        builder.emit(replace(scan, results=results, values=totals.load(index), exclusive=True))
        starts.store(index, results)
    with copier.like(loop, shape) as indices:
        copier.bind(loop.indices, indices[1:])
        index = tuple(map(Poly.of, indices))
        seeded = replace(scan, seed=starts.load(index))
        run(index[0], tuple(seeded if op is scan else op for op in inner.body))
    return tuple(builder.ops)
