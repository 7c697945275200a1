"""Arithmetic on integers and `bool`. It wraps, and gives a meaning to all that LLVM leaves open."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from klc.compiler.llvm import vectors
from klc.compiler.llvm.writer import I1, Code, Reg, literal
from klc.lang.ir.ops import Opcode

_INSTRUCTIONS = (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.AND, Opcode.OR, Opcode.XOR)
"""LLVM spells these as we do."""


def compute(code: Code, opcode: Opcode, args: Sequence[Reg], signed: bool) -> Reg:
    a, b = args[0], args[-1]
    sign, zero = "s" if signed else "u", literal(a.type, 0)
    if opcode in _INSTRUCTIONS:
        return code.op(opcode.value, a, b)
    match opcode:
        case Opcode.EQ | Opcode.NE:
            return code.compare(opcode.value, a, b)
        case Opcode.LT | Opcode.LE:
            return code.compare(sign + opcode.value, a, b)
        case Opcode.IN_RANGE:
            return code.compare("ult", a, code.lanewise("smax", b, 0))
        case Opcode.MIN | Opcode.MAX:
            return code.lanewise(sign + opcode.value, a, b)
        case Opcode.NOT:
            return code.op("xor", a, -1)
        case Opcode.NEG:
            return code.op("sub", zero, a)
        case Opcode.ABS:
            return code.lanewise("abs", a, literal(I1, False)) if signed else a
        case Opcode.POPCOUNT:
            return code.lanewise("ctpop", a)
        case Opcode.CLZ | Opcode.CTZ:
            return code.lanewise("ctlz" if opcode is Opcode.CLZ else "cttz", a, literal(I1, False))
        case Opcode.SHR if signed:
            return code.op("ashr", a, code.lanewise("umin", b, a.type.bits - 1))
        case Opcode.SHL | Opcode.SHR if (
            code.target.is_gpu and a.type.bits == 64 and b.number is None
        ):
            return vectors.piecewise(code, 1, partial(_clamped_shift, code, opcode), a, b)
        case Opcode.SHL | Opcode.SHR:
            shifted = code.op("shl" if opcode is Opcode.SHL else "lshr", a, b)
            return code.select(code.compare("ult", b, a.type.bits), shifted, zero)
        case Opcode.FLOORDIV:
            return _quotient(code, a, b, signed)
        case Opcode.MOD:
            rest = code.op("sub", a, code.op("mul", _quotient(code, a, b, signed), b))
            return code.select(code.compare("eq", b, 0), zero, rest)
    raise NotImplementedError(opcode)


def _clamped_shift(code: Code, opcode: Opcode, a: Reg, b: Reg) -> Reg:
    """LLVM would use the same instruction, but with only the low 32 bits of the count."""
    count = code.resize(code.lanewise("umin", b, 64), 32)
    instruction = "shl.b64" if opcode is Opcode.SHL else "shr.u64"
    return code.asm(a.type, f"{instruction} $0, $1, $2;", "=l,l,r", a, count)


def _quotient(code: Code, a: Reg, b: Reg, signed: bool) -> Reg:
    """`a // b`, by way of one unsigned division, which cannot overflow."""
    divisor = int(b.number or 0)
    if divisor > 0 and divisor.bit_count() == 1:
        return code.op("ashr" if signed else "lshr", a, divisor.bit_length() - 1)
    # An unset lane must not read as zero here and as something else there.
    b = code.let(b.type, f"freeze {b}") if b.number is None else b
    if not signed:
        quotient = _divide(code, a, b)
    else:
        # For a positive b and a negative a, a // b is ~(~a // b). For a negative b, both change
        # sign first, and ~(-a) is a - 1.
        b_is_negative = code.compare("slt", b, 0)
        opposed = code.select(b_is_negative, code.compare("sgt", a, 0), code.compare("slt", a, 0))
        flip = code.resize(opposed, a.type.bits, signed=True)
        numerator = code.select(b_is_negative, code.op("sub", literal(a.type, 0), a), a)
        size = literal(b.type, abs(divisor)) if divisor else compute(code, Opcode.ABS, [b], signed)
        quotient = code.op("xor", _divide(code, code.op("xor", numerator, flip), size), flip)
    return code.select(code.compare("eq", b, 0), 0, quotient)


def _divide(code: Code, a: Reg, b: Reg) -> Reg:
    """The unsigned quotient, or anything where `b` is 0."""
    if b.number and a.type.bits <= 32:
        return code.op("udiv", a, b)
    safe = code.lanewise("umax", b, 1)
    if a.type.lanes == 1 or code.target.is_gpu:
        return code.op("udiv", a, safe)

    # No CPU divides integers in vectors. The `f64` quotient of small ones has the right floor.
    def through_floats() -> Reg:
        x, y = (code.convert("uitofp", code.resize(v, 32), "double") for v in (a, safe))
        return code.resize(code.convert("fptoui", code.op("fdiv", x, y), "i32"), a.type.bits)

    if a.type.bits == 32:
        return through_floats()
    are_small = vectors.all_lanes(code, code.compare("ult", code.op("or", a, safe), 1 << 31))
    return code.either(are_small, through_floats, lambda: code.op("udiv", a, safe))
