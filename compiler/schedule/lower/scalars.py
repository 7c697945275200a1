"""Lowers what the host and every worker do alike: checks, updates and loops that poll."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from klc.compiler.lane.ops import Fail, Poll
from klc.compiler.schedule.lower.context import Lowering
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Accumulate, Assume, Check, Compute, For, Op, Opcode, Operator, While
from klc.lang.ir.rewriter import Rewriter, apply
from klc.lang.ir.values import Cell, Value


class ScalarLowering(Rewriter):
    def __init__(self, builder: Builder, context: Lowering) -> None:
        super().__init__(builder)
        self.context = context

    def visit(self, op: Op) -> None:
        match op:
            case Check():
                self.check(op)
            case Assume():
                self.builder.learn(self.mapped(op.condition), True)
            case Accumulate():
                cells = self.mapped(op.cells)
                old = [self.builder.get(cell) for cell in cells]
                terms = self.mapped(op.values)
                new = self._fused(op.operator, old, terms) or self.combine(op.operator, old, terms)
                for cell, value in zip(cells, new, strict=True):
                    self.assign(cell, value)
            case While() | For() if op in self.context.schedule.polled:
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

    def _fused(
        self, operator: Operator, old: Sequence[Value], terms: Sequence[Value]
    ) -> tuple[Value, ...]:
        """Under `@fast`, a sum takes a product in one instruction. Else nothing."""
        match terms[0].definition:
            case Compute(opcode=Opcode.MUL, args=factors, fast=True) if operator.kind is Opcode.ADD:
                return (self.builder.compute(Opcode.FMA, *factors, old[0], fast=True),)
        return ()

    def assign(self, cell: Cell, value: Value) -> None:
        self.builder.set(cell, value)

    def loop(self, op: For | While) -> None:
        self.copy(op)
