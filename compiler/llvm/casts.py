"""Casts between element types. Each rounds once, stays in vectors and calls no library."""

from __future__ import annotations

from functools import partial

from klc.compiler.llvm import floats, narrow_floats, vectors
from klc.compiler.llvm.representation import type_of
from klc.compiler.llvm.writer import Code, Reg, Type, literal
from klc.lang.elements import Elem, int_range
from klc.lang.ir.ops import Opcode


def cast(code: Code, value: Reg, source: Elem, result: Elem) -> Reg:
    if source.is_float and source.size < 4:
        value, source = narrow_floats.widen(code, value, source), Elem.F32
    if result is Elem.BOOL:
        return code.compare("une" if source.is_float else "ne", value, 0)
    if result.is_int:
        if source.is_float:
            return _from_float(code, value, result)
        if code.target.is_gpu and result.size < 4 <= source.size and value.type.lanes > 1:
            value = vectors.piecewise(code, 1, partial(_opaque, code), code.resize(value, 32))
        return code.resize(value, 8 * result.size, source.is_signed)
    if result.size < 4:
        return narrow_floats.narrow(code, _to_odd_f32(code, value, source), result)
    if source.is_float:
        name = "fpext" if result is Elem.F64 else "fptrunc"
        return code.convert(name, value, type_of(result).scalar)
    return _from_integer(code, value, source, result)


def _opaque(code: Code, word: Reg) -> Reg:
    """Stops LLVM from narrowing the arithmetic behind `word` to `add.s16x2`.

    With driver 580, that gave a wrong upper half for a constant whose lower half was zero.
    """
    return code.asm(word.type, "mov.b32 $0, $1;", "=r,r", word)


def _lacks_wide_conversions(code: Code, type: Type) -> bool:
    """AVX2 converts between 64-bit integers and floats only one at a time."""
    return code.target.arch == "x86-64-v3" and type.lanes > 1


# To floats


def _from_integer(code: Code, value: Reg, source: Elem, result: Elem) -> Reg:
    scalar = type_of(result).scalar
    if source.size < 8 or not _lacks_wide_conversions(code, value.type):
        return code.convert("sitofp" if source.is_signed else "uitofp", value, scalar)
    if result is Elem.F64:
        return _join_halves(code, value, source)

    def in_general() -> Reg:
        odd = _join_halves(code, _to_odd_integer(code, value, source), source)
        return code.convert("fptrunc", odd, scalar)

    # Most such integers are indices.
    below = 1 << 31 if source.is_signed else 0
    shifted = code.op("add", value, below)
    are_small = vectors.all_lanes(code, code.compare("ult", shifted, below + (1 << 31)))
    return code.either(
        are_small, lambda: code.convert("sitofp", code.resize(value, 32), scalar), in_general
    )


def _join_halves(code: Code, value: Reg, source: Elem) -> Reg:
    """Plants each half of an integer in the fraction of an `f64`, and adds the two."""
    bias = 1 << 63 if source.is_signed else 0

    def planted(half: Reg, exponent: int) -> Reg:
        return code.convert("bitcast", code.op("or", half, 1023 + exponent << 52), "double")

    high = planted(code.op("lshr", code.op("xor", value, bias), 32), 84)
    low = planted(code.op("and", value, 0xFFFFFFFF), 52)
    return code.op("fadd", code.op("fsub", high, 2**84 + bias + 2**52), low)


def _to_odd_integer(code: Code, value: Reg, source: Elem) -> Reg:
    """A 64-bit integer that `f64` holds, and that any narrower float rounds as it does `value`."""
    excess = (1 << 11) - 1
    sticky = code.op("add", code.op("and", value, excess), excess)
    odd = code.op("and", code.op("or", value, sticky), ~excess)
    shifted = code.op("add", value, 1 << 52 if source.is_signed else 0)
    return code.select(code.compare("ult", shifted, 1 << 53), value, odd)


def _to_odd_f32(code: Code, value: Reg, source: Elem) -> Reg:
    """The number if `f32` holds it, else its odd neighbour, which is safe to round again."""
    if source is Elem.F32 or source.size < 4:
        return cast(code, value, source, Elem.F32)
    if source.is_int and source.size == 8:
        value = _to_odd_integer(code, value, source)
    exact = cast(code, value, source, Elem.F64)
    nearest = code.convert("fptrunc", exact, "float")
    back = code.convert("fpext", nearest, "double")
    went_outward = code.compare("ogt", code.lanewise("fabs", back), code.lanewise("fabs", exact))
    truncated = code.op("sub", code.as_integer(nearest), code.resize(went_outward, 32))
    odd = code.op("or", truncated, code.resize(code.compare("one", back, exact), 32))
    return code.bitcast(odd, nearest.type)


# To integers


def _from_float(code: Code, value: Reg, result: Elem) -> Reg:
    if result is not Elem.I64 or not _lacks_wide_conversions(code, value.type):
        return _saturate(code, value, result)
    # Most such integers are indices.
    are_small = vectors.all_lanes(code, code.compare("olt", code.lanewise("fabs", value), 2**31))
    return code.either(
        are_small,
        lambda: code.resize(code.convert("fptosi", value, "i32"), 64, signed=True),
        lambda: _saturate(code, value, result),
    )


def _saturate(code: Code, value: Reg, result: Elem) -> Reg:
    """Truncates and saturates. NaN gives 0."""
    least, greatest = int_range(result)
    if result.size < 4:
        # Any float holds these bounds exactly.
        number = _zero_if_nan(code, value, value) if result.is_signed else value
        raised, top = _at_least(code, number, least), literal(value.type, greatest)
        bounded = floats.compute(code, Opcode.MIN, (raised, top), fast=False)
        return code.resize(code.convert("fptosi", bounded, "i32"), 8 * result.size)

    type = type_of(result, value.type.lanes)
    sign = "s" if result.is_signed else "u"
    if code.target.family == "aarch64":
        return code.intrinsic(f"fpto{sign}i.sat.{type.suffix}.{value.type.suffix}", type, value)
    if code.target.is_gpu:
        whole = _saturate_on_gpu(code, value, type.by(1), sign)
        if type.bits == value.type.bits == 32:
            return whole
    else:
        bounded = _at_least(code, value, least)
        if result.size == 8 and _lacks_wide_conversions(code, type):
            whole = _truncate_by_halves(code, bounded)
        else:
            whole = code.convert(f"fpto{sign}i", bounded, type.scalar)
        whole = code.select(code.compare("oge", value, greatest + 1), greatest, whole)
    return _zero_if_nan(code, value, whole)


def _at_least(code: Code, value: Reg, bound: int) -> Reg:
    """NaN gives `bound`."""
    return code.select(code.compare("ogt", value, bound), value, literal(value.type, bound))


def _zero_if_nan(code: Code, tested: Reg, value: Reg) -> Reg:
    return code.select(code.compare("uno", tested, tested), 0, value)


def _saturate_on_gpu(code: Code, value: Reg, type: Type, sign: str) -> Reg:
    """`cvt` saturates, but gives 0 for NaN only if both types have 32 bits."""
    text = f"cvt.rzi.{sign}{type.bits}.f{value.type.bits} $0, $1;"
    constraints = f"={type.ptx_register},{value.type.ptx_register}"
    return vectors.piecewise(code, 1, lambda x: code.asm(type, text, constraints, x), value)


def _truncate_by_halves(code: Code, value: Reg) -> Reg:
    """The integer part of a float, modulo 2^64."""
    whole = code.lanewise("trunc", code.convert("fpext", value, "double"))
    high = code.lanewise("floor", code.op("fmul", whole, 2.0**-32))
    low = code.lanewise("fma", high, -(2.0**32), whole)
    # This sum has an integer's low 32 bits at the end of its fraction.
    high, low = (code.as_integer(code.op("fadd", half, 1.5 * 2**52)) for half in (high, low))
    return code.op("or", code.op("shl", high, 32), code.op("and", low, 0xFFFFFFFF))
