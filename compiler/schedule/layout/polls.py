"""Finds the loops that must watch the failure record, so that a call can be stopped.

A CPU's must if they may run long, since Ctrl-C sets the record. A GPU's must only where groups wait
for each other, since one that has failed will never answer. Its record lies across the bus, and a
look at it costs more than a whole group's work.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.ops import Grid, LaneLoop, TileProduct
from klc.lang.ir.ops import Accumulate, Atomic, Block, Check, For, Op, Prefix, While
from klc.lang.ir.poly import ONE, ZERO, Poly, product
from klc.lang.ir.traverse import blocks, contains, find, walk
from klc.lang.ir.values import Dimension


def polled_loops(block: Block, context: Scheduling) -> Iterator[Op]:
    """Those of a kernel's body, in device scope and in its grids."""
    yield from _long_loops(block, context)
    for grid in find(block, Grid):
        if not context.target.is_gpu:
            yield from _long_loops(grid.body, context)
            if _fills_long_tasks(grid, context):
                yield grid
        elif grid.looks_back:
            yield from _waits_in_vain(grid)


def _waits_in_vain(grid: Grid) -> list[While]:
    """The loops that wait for another group, if that one can fail before it has answered."""
    ops = list(walk(grid.body))
    waits = [op for op in ops if isinstance(op, While) and contains(op.head, Atomic)]
    earlier = ops[: ops.index(waits[0])] if waits else []
    return waits if any(isinstance(op, Check) for op in earlier) else []


def _long_loops(block: Block, context: Scheduling) -> Iterator[Op]:
    if _is_brief(block, context):
        return
    for op in block:
        if isinstance(op, For | While | LaneLoop):
            if _is_brief((op,), context):
                continue
            yield op
        for inner in _code_in(op):
            yield from _long_loops(inner, context)


def _is_brief(block: Block, context: Scheduling) -> bool:
    work = _work(block, context)
    return work is not None and context.assumptions.at_most(work, context.policy.brief_work)


def _fills_long_tasks(grid: Grid, context: Scheduling) -> bool:
    """A task's size rests on `cost`, which can only guess how long a serial loop is."""
    if all(loop.count.constant is not None for loop in find(grid.body, For)):
        return False
    work, groups = _work(grid.body, context), context.policy.task_cost // max(cost(grid.body), 1)
    return work is None or not context.assumptions.at_most(work * groups, context.policy.brief_work)


def _code_in(op: Op) -> tuple[Block, ...]:
    """The blocks that the same worker runs for `op`."""
    if isinstance(op, Accumulate | Prefix):
        return (op.operator.body,)
    return () if isinstance(op, Grid) else blocks(op)


def _work(block: Block, context: Scheduling) -> Poly | None:
    """A bound on the iterations of the innermost loops, or None if one need not end."""
    total = ZERO
    for op in block:
        inner = [_work(each, context) for each in _code_in(op)]
        if isinstance(op, While) or any(each is None for each in inner):
            return None
        work = sum((each for each in inner if each is not None), ZERO)
        if isinstance(op, TileProduct):
            work = Poly.of(math.prod(op.shape) // op.patch[1])
        elif isinstance(op, For | LaneLoop):
            extents = (Poly.of(op.count),) if isinstance(op, For) else op.extents
            trips = product(_bound(extent, context) for extent in extents)
            work = trips * (ONE if work == 0 else work)
        total += work
    return total


def _bound(extent: Poly, context: Scheduling) -> Poly:
    """In terms of dimensions alone, since a scalar's value is not worth a guard."""
    extent = context.assumptions.ceiling(extent)
    if all(isinstance(value, Dimension) for value in extent.values()):
        return extent
    return Poly.of(max(context.assumptions.facts.interval(extent)[1], 0))
