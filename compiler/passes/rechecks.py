"""Parts the checks of a lazy tensor's element from its work, so that a use can just repeat them.

A tile of products of `pages[table[j]]` can fail in only one way, which needs no record to tell.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.bounds import BoundsChecker
from klc.compiler.passes.dead_code import remove_dead_code
from klc.lang.ir.ops import Block, Check, Compute, Element, Forall, Generate, If, Op, Opcode
from klc.lang.ir.poly import ZERO
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, free_values, walk


def checks_alone(op: Generate) -> Block | None:
    """Code over its indices that fails just when its body would, if that needs no load or loop."""
    if contains(op.body, Element, Generate):
        return None
    checker, sampler = BoundsChecker(), _FirstIterations()
    checker.inline(op.body)
    sampler.inline(remove_dead_code(tuple(checker.builder.ops)))
    checks = tuple(sampler.builder.ops)
    return checks if all(isinstance(each, Compute | Check | If) for each in walk(checks)) else None


class _FirstIterations(Rewriter):
    def visit(self, op: Op) -> None:
        if not (isinstance(op, Forall) and _fails_as_one(op)):
            self.copy(op)
            return
        builder = self.builder
        runs = builder.all_of(*(builder.relate(Opcode.LT, 0, n) for n in self.mapped(op.extents)))
        self.bind(op.indices, [ZERO] * len(op.indices))
        builder.branch(runs, lambda: self.inline(op.body))


def _fails_as_one(loop: Forall) -> bool:
    """Whether its indices matter only to the messages."""
    tests = tuple(replace(op, values=()) if isinstance(op, Check) else op for op in loop.body)
    return set(loop.indices).isdisjoint(free_values(remove_dead_code(tests)))
