"""Arithmetic on `f32` and `f64`: IEEE 754 as written, unless it is `fast`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from klc.compiler.llvm import vectors
from klc.compiler.llvm.writer import I32, Code, Reg, literal
from klc.lang.errors import InternalError
from klc.lang.ir.ops import Opcode

_INSTRUCTIONS = {Opcode.ADD: "fadd", Opcode.SUB: "fsub", Opcode.MUL: "fmul", Opcode.DIV: "fdiv"}
_PREDICATES = {Opcode.EQ: "oeq", Opcode.NE: "une", Opcode.LT: "olt", Opcode.LE: "ole"}
_INTRINSICS = {
    Opcode.ABS: "fabs",
    Opcode.FMA: "fma",
    Opcode.SQRT: "sqrt",
    Opcode.FLOOR: "floor",
    Opcode.CEIL: "ceil",
    Opcode.TRUNC: "trunc",
    Opcode.ROUND: "roundeven",
    Opcode.COPYSIGN: "copysign",
    Opcode.MIN: "minimum",
    Opcode.MAX: "maximum",
}
_APPROXIMATIONS = {
    Opcode.APPROX_EXP2: "ex2.approx.ftz",
    Opcode.APPROX_LOG2: "lg2.approx.ftz",
    Opcode.APPROX_SIN: "sin.approx.ftz",
    Opcode.APPROX_COS: "cos.approx.ftz",
    Opcode.APPROX_TANH: "tanh.approx",
    Opcode.APPROX_RCP: "rcp.approx.ftz",
    Opcode.APPROX_RSQRT: "rsqrt.approx.ftz",
}

# Not `nnan` or `ninf`, since those numbers still work; nor `reassoc`, which breaks range reduction.
_FAST = " contract arcp"


def compute(code: Code, opcode: Opcode, args: Sequence[Reg], fast: bool) -> Reg:
    first = args[0]
    if fast and code.target.is_gpu and first.type.bits == 32:
        if opcode is Opcode.SQRT:
            return _approximate(code, "sqrt.approx.ftz", first)
        if opcode is Opcode.DIV and args[1].number is None:
            return code.op("fmul" + _FAST, first, compute(code, Opcode.APPROX_RCP, args[1:], fast))
    if opcode in _INSTRUCTIONS:
        return code.op(_INSTRUCTIONS[opcode] + _FAST * fast, *args)
    if opcode in _PREDICATES:
        return code.compare(_PREDICATES[opcode], *args)
    if opcode in _APPROXIMATIONS:
        return _approximate(code, _APPROXIMATIONS[opcode], first)
    if opcode is Opcode.NEG:
        return code.let(first.type, f"fneg {first}")
    if opcode in (Opcode.MIN, Opcode.MAX) and code.target.family == "x86_64":
        return _extreme_on_x86(code, opcode, *args)
    return code.lanewise(_INTRINSICS[opcode], *args)


def _approximate(code: Code, instruction: str, value: Reg) -> Reg:
    if not code.target.is_gpu:
        raise InternalError(f"{code.target.arch} has no instruction like {instruction}")
    text = f"{instruction}.f32 $0, $1;"
    return vectors.piecewise(code, 1, lambda x: code.asm(x.type, text, "=f,f", x), value)


def _extreme_on_x86(code: Code, opcode: Opcode, a: Reg, b: Reg) -> Reg:
    """x86's `min` and `max` give their second operand on a tie, or if either is NaN."""
    is_max = opcode is Opcode.MAX

    def native(first: Reg, second: Reg) -> Reg:
        return code.select(code.compare("ogt" if is_max else "olt", first, second), first, second)

    for bound, value in (a, b), (b, a):
        if bound.number is None or math.isnan(bound.number):
            continue
        wins_ties = bound.number == 0 and is_max == (math.copysign(1, bound.number) > 0)
        if not wins_ties:
            return native(bound, value)
        return code.select(code.compare("ole" if is_max else "oge", value, bound), bound, value)

    # The two orders agree, but for zeros of either sign and NaN. A NaN survives an `or`.
    forward, backward = code.as_integer(native(a, b)), code.as_integer(native(b, a))
    if not is_max:
        bits = code.op("or", forward, backward)
    elif code.target.has_mask_registers and a.type.lanes > 1:
        bits = _or_all_but_sign(code, forward, backward)
    else:
        nans = code.resize(code.compare("uno", a, b), a.type.bits, signed=True)
        bits = code.op("or", code.op("and", forward, backward), nans)
    return code.bitcast(bits, a.type)


def _or_all_but_sign(code: Code, a: Reg, b: Reg) -> Reg:
    """The `and` of the sign bits, with the `or` of the rest, in one AVX-512 instruction."""
    bits = a.type.bits
    width = next((each for each in (128, 256) if a.type.lanes * bits <= each), 512)
    name = f"x86.avx512.pternlog.{'d' if bits == 32 else 'q'}.{width}"
    truth_table = literal(I32, 0b11010100)

    def instruction(x: Reg, y: Reg) -> Reg:
        return code.intrinsic(name, x.type, x, y, literal(x.type, 1 << bits - 1), truth_table)

    return vectors.piecewise(code, width // bits, instruction, a, b)
