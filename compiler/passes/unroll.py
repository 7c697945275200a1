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
                unroll(self, op, int(count))
                return
        self.copy(op)


def unroll(copier: Rewriter, loop: For, count: int) -> None:
    """Has `copier` write the body of `loop` once for each of its `count` trips."""
    builder = copier.builder
    for number in range(count):
        copier.replacements[loop.index] = constant(Elem.I64, number)
        running = builder.get(copier.mapped(loop.running)) if loop.running else TRUE
        builder.branch(running, lambda: copier.inline(loop.body), span=loop.span)
