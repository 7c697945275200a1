"""The running value of a reduction, kept accurate however long it runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from klc.compiler.schedule.extents import low_part, round_up_to_power_of_two
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Accumulate, Block, Opcode, Operator
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Value, constant

RUN = 64
"""How many terms a float sum adds one after another before it flushes them to its total."""


def drifts(operator: Operator) -> bool:
    """Whether its error grows with the number of terms that it takes one after another."""
    return operator.kind is Opcode.ADD and operator.elems[0].is_float


def terms_in(body: Block) -> int:
    """The most terms that `body` adds to any one float sum, as a power of two."""
    counts = Counter(op.cells for op in find(body, Accumulate) if drifts(op.operator))
    return round_up_to_power_of_two(max(counts.values(), default=1))


def two_sum(builder: Builder, left: Value, right: Value) -> tuple[Value, Value]:
    """The rounded sum, and exactly what the rounding lost (Knuth)."""
    compute = builder.compute
    total = compute(Opcode.ADD, left, right)
    right_kept = compute(Opcode.SUB, total, left)
    left_lost = compute(Opcode.SUB, left, compute(Opcode.SUB, total, right_kept))
    return total, compute(Opcode.ADD, left_lost, compute(Opcode.SUB, right, right_kept))


def corrected(builder: Builder, value: Value, error: Value) -> Value:
    """`value + error`, unless the error is NaN, as it is once a total has been infinite."""
    size = builder.compute(Opcode.ABS, error)
    is_finite = builder.compute(Opcode.LT, size, constant(error.elem, math.inf))
    return builder.select(is_finite, builder.compute(Opcode.ADD, error, value), value)


class Accumulator:
    """Terms go into `cells`. A long float sum moves them, now and then, to a compensated total.

    Its error is then that of `RUN` additions whatever the length, for a few operations a run.
    """

    def __init__(self, builder: Builder, operator: Operator, lanes: int, is_long: bool) -> None:
        self._builder = builder
        self.operator = operator.merge or operator
        """Joins what it has to other partial results."""
        self.cells = tuple(builder.declare(each, "partial", lanes) for each in operator.identity)
        self._is_compensated = is_long and drifts(operator)
        if self._is_compensated:
            self._total = builder.declare(operator.identity[0], "total", lanes)
            self._error = builder.declare(operator.identity[0], "error", lanes)

    def flush(self) -> None:
        if not self._is_compensated:
            return
        builder = self._builder
        total, lost = two_sum(builder, builder.get(self._total), builder.get(self.cells[0]))
        builder.set(self._error, builder.compute(Opcode.ADD, builder.get(self._error), lost))
        builder.set(self._total, total)
        builder.set(self.cells[0], self.operator.identity[0])

    def finish(self) -> tuple[Value, ...]:
        builder = self._builder
        values = tuple(map(builder.get, self.cells))
        if not self._is_compensated:
            return values
        rest = corrected(builder, values[0], builder.get(self._error))
        return (builder.compute(Opcode.ADD, builder.get(self._total), rest),)


def flush_after_each_run(
    builder: Builder, accumulators: Iterable[Accumulator], round_number: Poly, terms_each: int
) -> None:
    """For the end of a loop that takes `terms_each` terms a round, a power of two."""
    rounds = max(RUN // terms_each, 1)
    is_due = builder.relate(Opcode.EQ, low_part(builder, round_number, rounds), rounds - 1)
    builder.branch(is_due, lambda: flush_all(accumulators), expected=False)


def flush_all(accumulators: Iterable[Accumulator]) -> None:
    for accumulator in accumulators:
        accumulator.flush()
