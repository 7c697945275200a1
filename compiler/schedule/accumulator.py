"""The running value of a reduction, kept accurate however long it runs."""

from __future__ import annotations

import math
from collections.abc import Iterable

from klc.compiler.schedule.extents import low_part
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Opcode, Operator
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Value, constant

RUN = 64
"""How many terms a float sum adds one after another before it banks them."""


def drifts(operator: Operator) -> bool:
    """Whether its error grows with the number of terms that it takes one after another."""
    return operator.kind is Opcode.ADD and operator.elems[0].is_float


class Accumulator:
    """Terms go into `cells`. A long float sum moves them, now and then, to a compensated total.

    Its error is then that of `RUN` additions whatever the length, for a few operations a run.
    """

    def __init__(self, builder: Builder, operator: Operator, lanes: int, is_long: bool) -> None:
        self._builder = builder
        self.operator = operator
        self.cells = tuple(builder.declare(each, "partial", lanes) for each in operator.identity)
        self.banks = is_long and drifts(operator)
        if self.banks:
            self._total = builder.declare(operator.identity[0], "total", lanes)
            self._error = builder.declare(operator.identity[0], "error", lanes)

    def bank(self) -> None:
        """Knuth's two-sum, which recovers exactly what an addition rounds away."""
        if not self.banks:
            return
        builder, compute = self._builder, self._builder.compute
        old, run = builder.get(self._total), builder.get(self.cells[0])
        new = compute(Opcode.ADD, old, run)
        run_kept = compute(Opcode.SUB, new, old)
        old_lost = compute(Opcode.SUB, old, compute(Opcode.SUB, new, run_kept))
        lost = compute(Opcode.ADD, old_lost, compute(Opcode.SUB, run, run_kept))
        builder.set(self._error, compute(Opcode.ADD, builder.get(self._error), lost))
        builder.set(self._total, new)
        builder.set(self.cells[0], self.operator.identity[0])

    def finish(self) -> tuple[Value, ...]:
        builder, compute = self._builder, self._builder.compute
        values = tuple(map(builder.get, self.cells))
        if not self.banks:
            return values
        error = builder.get(self._error)
        # Once the total is infinite the error is NaN, and must not spoil it.
        is_finite = compute(Opcode.LT, compute(Opcode.ABS, error), constant(error.elem, math.inf))
        rest = builder.select(is_finite, compute(Opcode.ADD, error, values[0]), values[0])
        return (compute(Opcode.ADD, builder.get(self._total), rest),)


def bank_now_and_then(
    builder: Builder, accumulators: Iterable[Accumulator], round_number: Poly, terms_each: int
) -> None:
    """For the end of a loop that takes `terms_each` terms a round: banks after every `RUN`."""
    rounds = RUN // terms_each
    is_due = builder.relate(Opcode.EQ, low_part(builder, round_number, rounds), rounds - 1)
    builder.branch(is_due, lambda: bank_all(accumulators), expected=False)


def bank_all(accumulators: Iterable[Accumulator]) -> None:
    for accumulator in accumulators:
        accumulator.bank()
