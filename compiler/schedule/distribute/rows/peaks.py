"""How a step raises a row's peak, and then takes `exp(x - peak)` of each key.

Where `exp` is the hardware's power of two, its argument can be one fused multiply-add. If `x` is a
score times a positive scale, that takes in the scale too, since the greatest score gives the peak.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple

from klc.compiler.schedule.distribute.rows.programs import RowProgram
from klc.compiler.schedule.distribute.rows.sinks import Peak
from klc.compiler.schedule.slices import depends_on, inputs_of, slice_for
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Block, Compute, Opcode
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Value, constant

_LOG2_E = constant(Elem.F32, math.log2(math.e))
_EXPONENT_BITS = constant(Elem.U32, 0x7F800000)
_COARSE = constant(Elem.F32, 1 << 24)
"""From here on, neighbouring floats are 2 or more apart."""


class Scaling(NamedTuple):
    """An exponent as `score * scale`. `code` gives the scale, which a whole block shares."""

    score: Value
    scale: Value
    code: Block


def scaling_of(peak: Peak, program: RowProgram) -> Scaling | None:
    op = peak.value.definition
    if _is_native(peak) and op and op.fast and op.opcode is Opcode.MUL:
        for score, scale in permutations(op.args):
            code = slice_for(peak.body, [scale])
            is_shared = program.is_uniform([*inputs_of(code), scale])
            is_cheap = all(isinstance(each, Compute) for each in code)
            if is_shared and is_cheap and not depends_on(peak.body, [scale], peak.key):
                return Scaling(score, scale, code)
    return None


def is_ordinary(builder: Builder, scale: Value) -> Value:
    """Whether it is positive, and far from both ends of its type's range."""
    least, most = (constant(Elem.F32, 2.0**power) for power in (-64, 64))
    tests = builder.compute(Opcode.LT, least, scale), builder.compute(Opcode.LT, scale, most)
    return builder.all_of(*tests)


def origin(builder: Builder, peak: Value) -> Value:
    """What exponents are counted from. While all are minus infinity, the terms must not be NaN."""
    is_low = builder.compute(Opcode.EQ, peak, constant(peak.elem, -math.inf))
    return builder.select(is_low, constant(peak.elem, 0), peak)


def exponential(builder: Builder, peak: Peak, exponent: Value, start: Value) -> Value:
    """`exp(exponent - start)`."""
    # Not `fast`: fused with a scaling, it would keep the scores live as well.
    difference = builder.compute(Opcode.SUB, exponent, start)
    return builder.call(peak.exponential.function, (difference,), peak.exponential.span)


def exponentials(
    builder: Builder, peak: Peak, best: Value, scale: Value, start: Value
) -> Callable[[Value], Value]:
    """`exp(score * scale - start)` for the scores up to `best`."""
    if not _is_native(peak):
        return lambda exponent: exponential(builder, peak, exponent, start)
    compute, top = builder.compute, builder.compute(Opcode.MUL, best, scale)
    # The offset's rounding could overflow the power. By a power of two there is none, and the
    # other slope only matters to scores that their own rounding has made meaningless.
    bits = compute(Opcode.AND, compute(Opcode.BITCAST, scale, elem=Elem.U32), _EXPONENT_BITS)
    is_fine = compute(Opcode.LT, compute(Opcode.ABS, top), _COARSE)
    slope = builder.select(
        is_fine, compute(Opcode.MUL, scale, _LOG2_E), compute(Opcode.BITCAST, bits, elem=Elem.F32)
    )
    gap = compute(Opcode.MUL, compute(Opcode.SUB, top, start), _LOG2_E)
    offset = compute(Opcode.FMA, compute(Opcode.NEG, origin(builder, best)), slope, gap)
    return lambda score: compute(
        Opcode.APPROX_EXP2, compute(Opcode.FMA, score, slope, offset), fast=True
    )


def _is_native(peak: Peak) -> bool:
    ops = find(peak.exponential.function.body, Compute)
    return any(op.opcode is Opcode.APPROX_EXP2 for op in ops)
