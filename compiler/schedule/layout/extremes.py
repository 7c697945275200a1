"""Finds the least or greatest of some floats first, and widens or scales only that one.

Both keep order, so no bit changes. A GPU then compares 16-bit floats two at a time, and a row in
registers needs no second copy.
"""

from __future__ import annotations

import math
from dataclasses import replace

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.loops import reductions
from klc.lang.elements import Elem
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Accumulate, Block, Compute, Declare, Forall, Get, Op, Opcode
from klc.lang.ir.traverse import blocks, with_blocks
from klc.lang.ir.values import Cell, Value

_EXTREMES = (Opcode.MIN, Opcode.MAX)


def compare_first(block: Block) -> Block:
    def within(ops: Block) -> Block:
        inner = (with_blocks(op, [*map(within, blocks(op))]) for op in ops)
        return tuple(each for op in inner for each in _compared_first(op))

    return remove_dead_code(within(block))


def _compared_first(loop: Op) -> Block:
    if not (isinstance(loop, Forall) and loop.body):
        return (loop,)
    last = loop.body[-1]
    if not (isinstance(last, Accumulate) and last.operator.kind in _EXTREMES):
        return (loop,)
    step = last.values[0].definition
    if step is None or last.cells not in reductions(loop):
        return (loop,)
    if (term := _ordered_operand(step)) is None:
        return (loop,)
    assert isinstance(last.operator.kind, Opcode)
    operator, cell, best = builtin(last.operator.kind, term.elem), Cell(term.elem), Value(term.elem)
    body = (*loop.body[:-1], Accumulate(operator, (cell,), (term,), last.span))
    args = tuple(best if arg is term else arg for arg in step.args)
    finish = replace(step, result=Value(step.result.elem), args=args)
    return (
        Declare(cell, operator.identity[0]),
        *_compared_first(replace(loop, body=body)),
        Get(best, cell),
        finish,
        replace(last, values=(finish.result,)),
    )


def _ordered_operand(op: Compute) -> Value | None:
    """The operand whose order `op` keeps, infinities included, if any other is a constant."""
    match op.opcode, op.args:
        case Opcode.CAST, (Value(elem=Elem.F16 | Elem.BF16) as narrow,) if op.result.elem.is_float:
            return narrow
        case Opcode.MUL, (term, Value(constant=float(scale))) if 0 < scale < math.inf:
            return term
    return None
