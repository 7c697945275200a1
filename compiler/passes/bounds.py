"""Turns the bounds of each access into a check before it, unless the prover settles them.

Every access that is left must be needed, so dead code goes first. Afterwards none has `Bounds`.
"""

from __future__ import annotations

from dataclasses import replace

from klc.lang.ir.ops import Accessor, Block, KernelIR, Op
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import walk


def check_bounds(kernel: KernelIR) -> KernelIR:
    if not any(isinstance(op, Accessor) and op.access.bounds for op in walk(kernel.body)):
        return kernel
    return _BoundsChecker().kernel(kernel)


def with_checks(block: Block) -> Block:
    """A copy of `block`, with new values, in which the bounds of accesses are checks."""
    checker = _BoundsChecker()
    checker.inline(block)
    return tuple(checker.builder.ops)


class _BoundsChecker(Rewriter):
    def visit(self, op: Op) -> None:
        if isinstance(op, Accessor) and op.access.bounds:
            self.builder.check_bounds(self.mapped(op.access))
            op = replace(op, access=replace(op.access, bounds=()))
        self.copy(op)
