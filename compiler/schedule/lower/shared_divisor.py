"""Correctly rounded float division by a value that all lanes share, with no divide for each.

With `r` the rounded reciprocal of `d`, `q = x * r` corrected by `(x - q * d) * r` in fused
operations is exactly the rounded `x / d` (Brisebarre, Muller and Raina, 2004), provided that
nothing on the way overflows or underflows. A vector with a lane outside that range divides.
"""

from __future__ import annotations

from klc.compiler.schedule.lower.vectors import any_lane
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Opcode
from klc.lang.ir.values import Value, constant

_DIVISOR_EXPONENT = {Elem.F32: 40, Elem.F64: 320}
"""Divisors within this power of two of 1 are safe, with dividends within twice that."""


def divide_by_shared(builder: Builder, dividend: Value, divisor: Value) -> Value:
    compute, elem = builder.compute, divisor.elem

    def is_moderate(value: Value, exponent: int) -> Value:
        size, limit = compute(Opcode.ABS, value), 2.0**exponent
        above = compute(Opcode.LT, constant(elem, 1 / limit), size)
        return builder.all_of(above, compute(Opcode.LT, size, constant(elem, limit)))

    reciprocal = compute(Opcode.DIV, constant(elem, 1), divisor)
    rough = compute(Opcode.MUL, dividend, reciprocal)
    residue = compute(Opcode.FMA, rough, compute(Opcode.NEG, divisor), dividend)
    # The correction would lose the sign of a zero.
    exact = compute(Opcode.COPYSIGN, compute(Opcode.FMA, residue, reciprocal, rough), rough)
    exponent = _DIVISOR_EXPONENT[elem]
    is_zero = compute(Opcode.EQ, dividend, constant(elem, 0))
    is_unsafe = compute(
        Opcode.NOT, compute(Opcode.OR, is_zero, is_moderate(dividend, 2 * exponent))
    )
    quotient = builder.declare(exact, "quotient")
    builder.branch(
        compute(
            Opcode.OR,
            any_lane(builder, is_unsafe),
            compute(Opcode.NOT, is_moderate(divisor, exponent)),
        ),
        lambda: builder.set(quotient, compute(Opcode.DIV, dividend, divisor)),
        expected=False,
    )
    return builder.get(quotient)
