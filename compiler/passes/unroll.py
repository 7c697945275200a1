"""Unrolls short `For` loops, so that table look-ups fold and private tiles stay in registers."""

from __future__ import annotations

from klc.compiler.passes.cost import cost, trips
from klc.lang.elements import Elem
from klc.lang.ir.ops import Block, For, Forall, KernelIR, Op, While
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find, walk
from klc.lang.ir.values import TRUE, constant

_MAX_COUNT = 64
"""The most trips. Past it, a loop's own overhead is already slight."""
_BUDGET = 1024
"""The most that one loop may cost once it is unrolled, its inner loops included."""


def should_unroll(count: int, body: Block) -> bool:
    """Whether `count` copies of `body` are better than a loop."""
    if count <= 1:
        return True
    if count > _MAX_COUNT or count * cost(body) > _BUDGET:
        return False
    return not any(isinstance(op, Forall | While) and trips(op) is None for op in walk(body))


def unroll_loops(kernel: KernelIR) -> KernelIR:
    if all(loop.count.constant is None for loop in find(kernel.body, For)):
        return kernel
    return Unroller().kernel(kernel)


class Unroller(Rewriter):
    def visit(self, op: Op) -> None:
        if isinstance(op, For):
            count = self.mapped(op.count).constant
            if count is not None and should_unroll(int(count), op.body):
                self._unroll(op, int(count))
                return
        self.copy(op)

    def _unroll(self, op: For, count: int) -> None:
        for number in range(count):
            self.replacements[op.index] = constant(Elem.I64, number)
            running = self.builder.get(self.mapped(op.running)) if op.running else TRUE
            self.builder.branch(running, lambda: self.inline(op.body), span=op.span)
