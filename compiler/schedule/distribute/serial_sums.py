"""Keeps a float reduction accurate where a serial loop in its body adds the terms.

Such a loop gets an accumulator of its own, whose total is one term of the reduction.
"""

from __future__ import annotations

from collections.abc import Iterable

from klc.compiler.schedule.accumulator import (
    RUN,
    Accumulator,
    drifts,
    flush_after_each_run,
    terms_in,
)
from klc.compiler.schedule.loops import reductions, replace_loops
from klc.lang.elements import Elem
from klc.lang.ir.ops import Accumulate, Block, For, Forall, Op, Operator, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Cell, constant

_Sums = dict[tuple[Cell, ...], Operator]


def compensate_serial_sums(block: Block) -> Block:
    def change(loop: Forall) -> Block:
        compensator = _Compensator()
        compensator.visit(loop)
        return tuple(compensator.builder.ops)

    return replace_loops(block, lambda loop: change(loop) if _has_serial_sum(loop) else (loop,))


def _has_serial_sum(outermost: Forall) -> bool:
    return any(
        _sums_in(serial, reductions(loop))
        for loop in find((outermost,), Forall)
        for serial in (*find(loop.body, For), *find(loop.body, While))
    )


def _sums_in(loop: Op, among: _Sums) -> _Sums:
    updates = find((loop,), Accumulate)
    return {op.cells: op.operator for op in updates if op.cells in among and drifts(op.operator)}


class _Compensator(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._regroupable: _Sums = {}
        """The reductions of the enclosing parallel loops. Any other sum must stay in order."""

    def visit(self, op: Op) -> None:
        if isinstance(op, Forall):
            outer, self._regroupable = self._regroupable, self._regroupable | reductions(op)
            self.copy(op)
            self._regroupable = outer
        elif isinstance(op, For | While) and (sums := _sums_in(op, self._regroupable)):
            self._with_own_sums(op, sums)
        else:
            self.copy(op)

    def _with_own_sums(self, loop: For | While, sums: _Sums) -> None:
        builder, terms = self.builder, terms_in((loop,))
        is_long = isinstance(loop, While) or (
            builder.facts.interval(Poly.of(self.mapped(loop.count)))[1] * terms > 2 * RUN
        )
        outer = {cell: self.mapped(cell) for (cell,) in sums}
        accumulators = [Accumulator(builder, operator, 1, is_long) for operator in sums.values()]
        self.replacements.update(zip(outer, (each.cells[0] for each in accumulators), strict=True))
        self._copy_flushing(loop, accumulators, terms)
        self.replacements.update(outer)
        for cell, each in zip(outer.values(), accumulators, strict=True):
            span = next(op.span for op in find((loop,), Accumulate))
            builder.emit(Accumulate(each.operator, (cell,), each.finish(), span))

    def _copy_flushing(
        self, loop: For | While, accumulators: Iterable[Accumulator], terms: int
    ) -> None:
        builder = self.builder
        if isinstance(loop, For):
            count, running = Poly.of(self.mapped(loop.count)), self.mapped(loop.running)
            with builder.loop(count, loop.index.name, running, loop.span) as index:
                self.replacements[loop.index] = index
                self.inline(loop.body)
                flush_after_each_run(builder, accumulators, Poly.of(index), terms)
            return
        trips = builder.declare(constant(Elem.I64, 0), "trips")

        def body() -> None:
            self.inline(loop.body)
            trip = Poly.of(builder.get(trips))
            builder.set(trips, builder.index(trip + 1))
            flush_after_each_run(builder, accumulators, trip, terms)

        builder.repeat(lambda: self.evaluate(loop.head, loop.condition), body, loop.span)
