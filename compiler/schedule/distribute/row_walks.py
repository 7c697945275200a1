"""Unrolls the serial loop in which each lane walks along a long row of its own.

One element at a time, that is a gather. Several neighbours are a record, which `lane.records` moves
as a vector: a GPU thread takes whole sectors, and a CPU transposes a square in its registers.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.extents import lesser, powers_of_two
from klc.compiler.schedule.loops import accesses_in, tiles_in
from klc.lang.analysis.uniformity import varying
from klc.lang.ir.ops import Atomic, Check, For, Forall, Op, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Cell, Value

_Loop = TypeVar("_Loop", bound=Forall)


def unroll_row_walks(loop: Forall, context: Scheduling) -> Forall:
    """For a loop whose last axis goes to lanes, and whose body has no parallel loop left."""
    serial = find(loop.body, For)
    differing = varying(loop.body, loop.indices[-1:]) if serial else set()
    factors = {each: _factor(each, loop, differing, context) for each in serial}
    return partly_unrolled(loop, factors)


def partly_unrolled(loop: _Loop, factors: Mapping[For, int]) -> _Loop:
    """With so many trips of some serial loops in each, and a second loop for the rest."""
    if all(factor == 1 for factor in factors.values()):
        return loop
    unroller = _PartialUnroller(factors)
    unroller.inline(loop.body)
    return replace(loop, body=tuple(unroller.builder.ops))


def _factor(walk: For, loop: Forall, differing: set[Value | Cell], context: Scheduling) -> int:
    """A check between two reads would keep them apart."""
    if walk.running or walk.count in differing or contains(walk.body, For, While, Check, Atomic):
        return 1
    geometry, policy, lane = context.geometry, context.policy, loop.indices[-1]
    own = tiles_in(loop.body)
    sizes = [
        op.buffer.elem.size
        for op in accesses_in(tuple(op for op in walk.body if not op.nested))
        if geometry.is_adjacent(op, walk.index)
        and not geometry.is_adjacent(op, lane)
        and (context.target.is_gpu or geometry.step(op, lane) != 0)
        and op.buffer not in own
    ]
    count = Poly.of(walk.count)
    if not sizes or context.assumptions.facts.interval(count)[1] <= policy.short_loop:
        return 1
    legal = powers_of_two(1, policy.longest_record)
    most = min(policy.record_bytes // min(sizes), policy.unrolled_walk // cost(walk.body))
    is_long = not context.assumptions.at_most(count, 2 * policy.short_loop)
    default = max((each for each in legal if each <= most and is_long), default=1)
    return context.choose("row_unroll", walk.span or loop.span, legal, default)


class _PartialUnroller(Rewriter):
    def __init__(self, factors: Mapping[For, int]) -> None:
        super().__init__()
        self._factors = factors

    def visit(self, op: Op) -> None:
        if not isinstance(op, For) or (factor := self._factors.get(op, 1)) == 1:
            self.copy(op)
            return
        builder, count = self.builder, Poly.of(self.mapped(op.count))
        whole = count // factor * factor
        with builder.loop(count // factor, span=op.span) as trip:
            for offset in range(factor):
                self.bind([op.index], [Poly.of(trip) * factor + offset])
                self.inline(op.body)
        # The minimum only matters for a negative count, which has no iterations.
        with builder.loop(lesser(builder, count - whole, count)) as rest:
            self.bind([op.index], [whole + Poly.of(rest)])
            self.inline(op.body)
