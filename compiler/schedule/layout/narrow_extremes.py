"""Finds the least or greatest of 16-bit floats without widening each one.

Widening keeps order, so it can wait until the end. A GPU then compares two at a time, and a row
in registers stays half the size.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.loops import reductions, replace_loops
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Accumulate, Block, Compute, Declare, Forall, Opcode
from klc.lang.ir.values import Cell, Value

_EXTREMES = (Opcode.MIN, Opcode.MAX)


def narrow_extremes(block: Block) -> Block:
    return remove_dead_code(replace_loops(block, _narrowed))


def _narrowed(loop: Forall) -> Block:
    last = loop.body[-1] if loop.body else None
    if not (isinstance(last, Accumulate) and last.operator.kind in _EXTREMES):
        return (loop,)
    match last.values[0].definition:
        case Compute(wide, Opcode.CAST, (Value(elem=Elem.F16 | Elem.BF16) as narrow,)) if (
            wide.elem.is_float and last.cells in reductions(loop)
        ):
            assert isinstance(last.operator.kind, Opcode)
            operator = builtin(last.operator.kind, narrow.elem)
            cell, after = Cell(narrow.elem), Builder()
            body = (*loop.body[:-1], Accumulate(operator, (cell,), (narrow,), last.span))
            after.emit(replace(last, values=(after.cast(after.get(cell), wide.elem),)))
            return Declare(cell, operator.identity[0]), replace(loop, body=body), *after.ops
    return (loop,)
