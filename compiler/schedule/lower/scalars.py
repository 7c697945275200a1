"""Lowers what the host and every worker do alike: checks, updates and loops that may not end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from klc.compiler.lane.ops import Fail, Poll
from klc.compiler.schedule.context import Context
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Accumulate, Assume, Check, For, Op, Opcode, Operator, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter, apply
from klc.lang.ir.values import Cell, Dimension, Value

_BRIEF = 1 << 24
"""A loop of at most this many iterations ends soon enough by itself."""


class ScalarLowering(Rewriter):
    def __init__(self, builder: Builder, context: Context, polls: bool) -> None:
        super().__init__(builder)
        self.context = context
        self.polls = polls
        """Whether long loops watch the failure record."""

    def visit(self, op: Op) -> None:
        match op:
            case Check():
                self.check(op)
            case Assume():
                self.builder.learn(self.mapped(op.condition), True)
            case Accumulate():
                cells = self.mapped(op.cells)
                old = [self.builder.get(cell) for cell in cells]
                new = self.combine(op.operator, old, self.mapped(op.values))
                for cell, value in zip(cells, new, strict=True):
                    self.assign(cell, value)
            case While() | For() if self.polls and self._may_run_long(op):
                self.loop(replace(op, body=(Poll(), *op.body)))
            case While() | For():
                self.loop(op)
            case _:
                self.copy(op)

    def check(self, op: Check) -> None:
        builder, condition = self.builder, self.mapped(op.condition)
        builder.branch(
            builder.compute(Opcode.NOT, condition),
            lambda: builder.emit(Fail(self.context.site(op), self.mapped(op.values))),
        )
        builder.learn(condition, True)

    def combine(
        self, operator: Operator, left: Sequence[Value], right: Sequence[Value]
    ) -> tuple[Value, ...]:
        return apply(self.builder, operator, left, right)

    def assign(self, cell: Cell, value: Value) -> None:
        self.builder.set(cell, value)

    def loop(self, op: For | While) -> None:
        self.copy(op)

    def _may_run_long(self, op: For | While) -> bool:
        if isinstance(op, While):
            return True
        count = Poly.of(op.count)
        values = list(count.values())
        walks_data = bool(values) and all(isinstance(value, Dimension) for value in values)
        return not walks_data and self.context.assumptions.facts.interval(count)[1] > _BRIEF
