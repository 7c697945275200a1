"""Gives a loop a total of its own, if its terms are cheaper to take than the reduction's.

`argmin` and `argmax` need not compare positions that ascend. Those positions, and sums of small
integers, often fit 32 bits. No result changes.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from klc.compiler.schedule.assumptions import Assumptions
from klc.compiler.schedule.loops import axis_facts, reductions, replace_loops
from klc.compiler.schedule.ops import Grid
from klc.lang.analysis.places import axes
from klc.lang.elements import Elem, int_range
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.intervals import interval_of
from klc.lang.ir.operators import ascending_extremum, builtin
from klc.lang.ir.ops import Accumulate, Block, Extremum, Forall, Opcode, Operator
from klc.lang.ir.poly import ONE, ZERO, Poly, product
from klc.lang.ir.traverse import defined_in, find
from klc.lang.ir.values import Value

_NARROW_LIMIT = int_range(Elem.I32)[1]
_SMALL_TERM = 1 << 16
"""Larger terms would leave room for so few that calls of other lengths would need other code."""


def own_totals_in_lanes(grid: Grid, assumptions: Assumptions) -> Grid:
    facts = axis_facts(grid)

    def change(loop: Forall) -> Block:
        before, loop, after = with_own_totals(loop, facts, assumptions)
        return (*before, loop, *after)

    return replace(grid, body=replace_loops(grid.body, change))


def with_own_totals(
    loop: Forall, facts: Facts, assumptions: Assumptions
) -> tuple[Block, Forall, Block]:
    """What goes before, the loop, and what goes after. Each worker must then keep its order."""
    writer = _TotalWriter(loop, facts, assumptions)
    updates = Counter(op.cells for op in find(loop.body, Accumulate))
    sole = {cells for cells in reductions(loop) if updates[cells] == 1}
    for op in loop.body:
        if not (isinstance(op, Accumulate) and op.cells in sole and writer.replaces(op)):
            writer.body.emit(op)
    if not writer.before.ops:
        return (), loop, ()
    body = tuple(writer.body.ops)
    return tuple(writer.before.ops), replace(loop, body=body), tuple(writer.after.ops)


class _TotalWriter:
    def __init__(self, loop: Forall, facts: Facts, assumptions: Assumptions) -> None:
        self._loop, self._facts, self._assumptions = loop, facts, assumptions
        self.before, self.body, self.after = Builder(), Builder(), Builder()

    def replaces(self, op: Accumulate) -> bool:
        """Writes a cheaper form of `op`, if there is one."""
        kind, step = op.operator.kind, op.values[-1].definition
        if isinstance(kind, Extremum) and step and step.opcode is Opcode.CAST:
            return self._first_best(op, kind, Poly.of(step.args[0]))
        return kind is Opcode.ADD and op.operator.elems == (Elem.I64,) and self._narrow_sum(op)

    def _first_best(self, op: Accumulate, kind: Extremum, position: Poly) -> bool:
        loop, body, after = self._loop, self.body, self.after
        if not self._ascends(position):
            return False
        first = position.at(dict.fromkeys(loop.indices, ZERO))
        last = position.at({index: extent - 1 for index, extent in axes(loop).items()})
        elem = Elem.U32 if self._assumptions.bound(last - first, [_NARROW_LIMIT]) else Elem.U64
        terms = op.values[0], body.cast(body.index(position - first), elem)
        best, offset = self._total(ascending_extremum(kind, terms[0].elem, elem), terms, op)
        found = after.cast(after.index(first + Poly.of(after.cast(offset, Elem.I64))), Elem.U64)
        has_terms = after.all_of(*(after.relate(Opcode.LT, 0, each) for each in loop.extents))
        found = after.select(has_terms, found, op.operator.identity[1])
        after.emit(replace(op, values=(best, found)))
        return True

    def _narrow_sum(self, op: Accumulate) -> bool:
        [term] = op.values
        size, count = max(*map(abs, interval_of(term)), 1), product(self._loop.extents)
        if size > _SMALL_TERM or not self._assumptions.bound(count, [_NARROW_LIMIT // size]):
            return False
        [total] = self._total(builtin(Opcode.ADD, Elem.I32), (self.body.cast(term, Elem.I32),), op)
        self.after.emit(replace(op, values=(self.after.cast(total, Elem.I64),), factors=None))
        return True

    def _total(self, operator: Operator, terms: tuple[Value, ...], op: Accumulate) -> list[Value]:
        cells = tuple(self.before.declare(each, "own") for each in operator.identity)
        self.body.emit(Accumulate(operator, cells, terms, op.span))
        return list(map(self.after.get, cells))

    def _ascends(self, position: Poly) -> bool:
        """Whether each iteration's is greater than that of the iteration before."""
        loop, span = self._loop, ONE
        if not defined_in(loop.body).isdisjoint(position.values()):
            return False
        for index, extent in reversed(axes(loop).items()):
            slope = position.slope(index)
            if slope is None or any(map(slope.mentions, loop.indices)):
                return False
            if not self._facts.nonnegative(slope - span):
                return False
            span += slope * (extent - 1)
        return True
