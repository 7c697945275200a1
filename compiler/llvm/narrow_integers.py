"""Computes vectors of small integers in narrow lanes, as sums of a few pixels can be.

The language widens them to 32 or 64 bits. Where their bounds fit fewer, so do the instructions,
and LLVM then cancels each widening against the narrowing that follows it.
"""

from __future__ import annotations

from collections.abc import Sequence

from klc.compiler.llvm import integers
from klc.compiler.llvm.writer import Code, Reg
from klc.lang.elements import Elem
from klc.lang.ir.intervals import Interval, interval_of, unwrapped_interval
from klc.lang.ir.ops import COMPARISONS, Compute, Opcode
from klc.lang.ir.values import Value

_NARROWABLE = {
    Opcode.ADD,
    Opcode.SUB,
    Opcode.MUL,
    Opcode.MIN,
    Opcode.MAX,
    Opcode.ABS,
    Opcode.SELECT,
}
_NARROWABLE |= COMPARISONS - {Opcode.IN_RANGE}
_DIVISIONS = Opcode.FLOORDIV, Opcode.MOD


class NarrowIntegers:
    """Follows the bounds of one function's integers, through chains of any length."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._bounds: dict[Value, Interval] = {}

    def compute(self, op: Compute, args: Sequence[Reg]) -> Reg | None:
        """The result in its own type, if fewer bits can compute it."""
        code, result = self._code, op.result
        if any(arg.elem.is_float for arg in (*op.args, result)):
            return None
        exact = unwrapped_interval(op.opcode, [*map(self._bounds_of, op.args)])
        least, greatest = interval_of(result, 0)
        if exact and least <= exact[0] and exact[1] <= greatest and result.elem is not Elem.BOOL:
            self._bounds[result] = exact
        numbers = [value for value in (*op.args, result) if value.elem is not Elem.BOOL]
        divides = op.opcode in _DIVISIONS and (op.args[1].constant or 0) > 0
        if not (op.opcode in _NARROWABLE or divides) or result.lanes == 1 or not numbers:
            return None
        lows, highs = zip(*map(self._bounds_of, numbers), strict=True)
        is_signed = min(lows) < 0
        needed = max(max(highs), ~min(lows)).bit_length() + is_signed
        # A GPU's registers have 32 bits, and no CPU multiplies bytes.
        on_cpu = 16 if op.opcode is Opcode.MUL or divides else 8
        fewest = 32 if code.target.is_gpu else on_cpu
        bits = max(1 << (needed - 1).bit_length(), fewest)
        if bits >= 8 * numbers[0].elem.size:
            return None
        short = [arg if arg.type.bits == 1 else code.resize(arg, bits) for arg in args]
        if op.opcode is Opcode.SELECT:
            value = code.select(*short)
        else:
            value = integers.compute(code, op.opcode, short, is_signed)
        if result.elem is Elem.BOOL:
            return value
        return code.resize(value, 8 * result.elem.size, is_signed)

    def _bounds_of(self, value: Value) -> Interval:
        return self._bounds.get(value) or interval_of(value, 0)
