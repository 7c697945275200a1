"""Decides the branches that choose between algorithms by a size.

A call then waits only for the side that it takes to compile. A guard sends other sizes elsewhere.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.assumptions import Assumptions
from klc.lang.elements import Elem
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Accumulate, Block, If, KernelIR, Op, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, find, split_preamble, walk, with_blocks
from klc.lang.ir.values import Dimension, Value

_BULKY = 200
"""A branch with fewer operations is not worth a variant, unless it has a matrix product."""


def decide_size_branches(kernel: KernelIR, assumptions: Assumptions) -> KernelIR:
    decided: list[If] = []

    def pruned(block: Block) -> Block:
        ops: list[Op] = []
        for op in block:
            if isinstance(op, If) and (side := _side_taken(op, assumptions)) is not None:
                decided.append(op)
                ops += pruned(side)
            elif op.nested:
                ops.append(with_blocks(op, [pruned(each) for each in blocks(op)]))
            else:
                ops.append(op)
        return tuple(ops)

    preamble, rest = split_preamble(kernel)
    body = pruned(rest)
    return replace(kernel, body=preamble + remove_dead_code(body)) if decided else kernel


def _side_taken(branch: If, assumptions: Assumptions) -> Block | None:
    excess = _excess(branch.condition)
    multiplies = any(op.factors for op in find((branch,), Accumulate))
    if excess is None or (sum(1 for _ in walk((branch,))) < _BULKY and not multiplies):
        return None
    if assumptions.bound(excess, [0]) is not None:
        return branch.then
    return branch.otherwise if assumptions.bound(-excess, [-1]) is not None else None


def _excess(condition: Value) -> Poly | None:
    """What is at most 0 just if `condition` holds, where that compares a size with a constant."""
    test = condition.definition
    if test is None or test.opcode not in (Opcode.LT, Opcode.LE):
        return None
    if test.args[0].elem is not Elem.I64 or all(arg.constant is None for arg in test.args):
        return None
    left, right = map(Poly.of, test.args)
    excess = left - right + int(test.opcode is Opcode.LT)
    is_size = all(isinstance(value, Dimension) for value in excess.values())
    return excess if is_size and all(map(Facts().cannot_wrap, (left, right))) else None
