"""Unrolls the serial loop in which each lane walks along a long row of its own.

One element at a time, that is a gather. Several neighbours are a record, which `lane.records` moves
as a vector: a GPU thread takes whole sectors, and a CPU transposes a square in its registers.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import TypeVar

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.extents import lesser, powers_of_two
from klc.compiler.schedule.loops import accesses_in, tiles_in
from klc.lang.analysis.uniformity import varying
from klc.lang.ir.ops import Atomic, Block, Check, For, Forall, Load, Op, While
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, contains, find, with_blocks
from klc.lang.ir.values import Cell, Value

_Loop = TypeVar("_Loop", bound=Forall)


def unroll_row_walks(loop: Forall, context: Scheduling) -> Forall:
    """For a loop whose last axis goes to lanes, and whose body has no parallel loop left."""
    serial = find(loop.body, For)
    differing = varying(loop.body, loop.indices[-1:]) if serial else set()
    factors = {each: _factor(each, loop, differing, context) for each in serial}
    loop = partly_unrolled(loop, factors)
    # Many lanes hide each other's waits, and what they all fetched ahead would not stay in cache.
    is_few = product(loop.extents).constant in range(context.policy.block_threads + 1)
    if context.target.is_gpu and is_few:
        loop = replace(loop, body=reading_ahead(loop.body, _walking_loads(loop, context)))
    return loop


def reading_ahead(block: Block, loads: Container[Load]) -> Block:
    """Each of `loads` takes a few sectors of a row, and its thread will wait for the next few."""
    return tuple(
        replace(op, access=replace(op.access, cache=op.access.cache or "ahead"))
        if isinstance(op, Load) and op in loads
        else with_blocks(op, [reading_ahead(each, loads) for each in blocks(op)])
        for op in block
    )


def _walking_loads(loop: Forall, context: Scheduling) -> set[Load]:
    geometry, near = context.geometry, context.target.line_bytes

    def is_near(op: Load, index: Value) -> bool:
        step = geometry.step(op, index)
        return step is not None and step.constant in range(1, near)

    return {
        op
        for walk in find(loop.body, For)
        for op in find(walk.body, Load)
        if is_near(op, walk.index)
        and not is_near(op, loop.indices[-1])
        and geometry.step(op, loop.indices[-1]) != 0
    }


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
