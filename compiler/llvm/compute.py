"""The instructions for each opcode. All are total: none traps, and none gives poison."""

from __future__ import annotations

from collections.abc import Sequence

from klc.compiler.llvm import casts, floats, integers, representation
from klc.compiler.llvm.writer import Code, Reg
from klc.lang.ir.ops import Compute, Opcode


def compute(code: Code, op: Compute, args: Sequence[Reg]) -> Reg:
    """`args` all have the lanes of the result, but for a scalar condition."""
    source, result = op.args[0].elem, op.result.elem
    match op.opcode:
        case Opcode.SELECT:
            return code.select(*args)
        case Opcode.CAST:
            return casts.cast(code, args[0], source, result)
        case Opcode.BITCAST:
            stored = representation.to_stored(code, args[0])
            return representation.from_word(code, code.as_integer(stored), result)
    if name := representation.HALVES.get(source):
        halves = [code.convert("bitcast", arg, name) for arg in args]
        return code.as_integer(floats.compute(code, op.opcode, halves, fast=False))
    if source.is_float:
        return floats.compute(code, op.opcode, args, op.fast)
    return integers.compute(code, op.opcode, args, source.is_signed)
