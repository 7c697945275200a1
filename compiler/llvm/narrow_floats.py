"""Conversions between `f32` and the floats of 8 and 16 bits, which are held as integers."""

from __future__ import annotations

import math

from klc.compiler.llvm import vectors
from klc.compiler.llvm.writer import I8, I32, Code, Reg, Type
from klc.lang.elements import FLOAT_FORMATS, Elem

_F8_NAN = 0x7F
_PAIR_NAMES = {Elem.F8E4M3: "e4m3x2", Elem.F8E5M2: "e5m2x2"}


def widen(code: Code, bits: Reg, elem: Elem) -> Reg:
    match elem:
        case Elem.F16:
            return code.convert("fpext", code.convert("bitcast", bits, "half"), "float")
        case Elem.BF16:
            return code.convert("bitcast", _to_high_halves(code, bits), "float")
        case Elem.F8E5M2:
            return widen(code, code.op("shl", code.resize(bits, 16), 8), Elem.F16)
    if _converts_f8(code):
        halves = vectors.piecewise(code, 2, lambda pair: _e4m3_to_halves(code, pair), bits)
        return widen(code, halves, Elem.F16)
    # The same fields in an `f16` give a number 256 times too small, subnormals included.
    fields = code.op("and", code.op("shl", code.resize(bits, 16, signed=True), 7), 0xBF80)
    number = code.op("fmul", widen(code, fields, Elem.F16), 256)
    is_nan = code.compare("eq", code.op("and", bits, _F8_NAN), _F8_NAN)
    return code.select(is_nan, math.nan, number)


def narrow(code: Code, value: Reg, elem: Elem) -> Reg:
    """Rounds to nearest even."""
    if elem is Elem.F16:
        return code.as_integer(code.convert("fptrunc", value, "half"))
    if elem is Elem.BF16:
        if code.target.is_gpu:
            return code.as_integer(code.convert("fptrunc", value, "bfloat"))
        # AVX-512's own instruction flushes subnormals.
        rounded = _shift_to_even(code, code.as_integer(value), 16)
        return code.resize(code.select(code.compare("uno", value, value), 0x7FC0, rounded), 16)
    if _converts_f8(code):
        return vectors.piecewise(code, 2, lambda pair: _pair_to_f8(code, pair, elem), value)
    return _to_f8(code, value, elem)


def _converts_f8(code: Code) -> bool:
    """sm_89 can too, but not in the version of PTX that its oldest drivers read."""
    return code.target.is_gpu and code.target.capability >= 90


def _to_high_halves(code: Code, bits: Reg) -> Reg:
    lanes = bits.type.lanes
    if not code.target.is_gpu or lanes == 1:
        return code.op("shl", code.resize(bits, 32), 16)
    # One instruction for each, straight from the register that holds the pair.
    pairs = code.bitcast(bits, I32.by(lanes // 2))
    even, odd = code.op("shl", pairs, 16), code.op("and", pairs, 0xFFFF0000)
    return vectors.shuffle(code, even, [k // 2 + k % 2 * lanes // 2 for k in range(lanes)], odd)


def _e4m3_to_halves(code: Code, pair: Reg) -> Reg:
    halves = code.asm(I32, "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", code.bitcast(pair, Type("i16")))
    return code.bitcast(halves, Type("i16", 2))


def _pair_to_f8(code: Code, pair: Reg, elem: Elem) -> Reg:
    # The instruction takes the upper lane first.
    text = f"cvt.rn.satfinite.{_PAIR_NAMES[elem]}.f32 $0, $2, $1;"
    packed = code.asm(Type("i16"), text, "=h,f,f", *vectors.unpack(code, pair))
    return code.bitcast(packed, I8.by(2))


def _shift_to_even(code: Code, bits: Reg, distance: int) -> Reg:
    """`bits / 2^distance`, rounded to nearest even."""
    is_odd = code.op("and", code.op("lshr", bits, distance), 1)
    nudged = code.op("add", code.op("add", bits, (1 << distance - 1) - 1), is_odd)
    return code.op("lshr", nudged, distance)


def _to_f8(code: Code, value: Reg, elem: Elem) -> Reg:
    form = FLOAT_FORMATS[str(elem)]
    dropped = 24 - form.precision
    size = code.lanewise("fabs", value)
    size = code.select(code.compare("ogt", size, form.largest), form.largest, size)
    rebiased = code.op("sub", code.as_integer(size), 126 + form.min_exponent << 23)
    normal = _shift_to_even(code, rebiased, dropped)
    # Adding a number whose last place is the least subnormal leaves their count in the low byte.
    subnormal = code.as_integer(code.op("fadd", size, 2.0 ** (form.min_exponent + dropped)))
    fields = code.select(code.compare("olt", size, 2.0**form.min_exponent), subnormal, normal)
    fields = code.select(code.compare("uno", value, value), _F8_NAN, fields)
    sign = code.op("and", code.op("lshr", code.as_integer(value), 24), 0x80)
    return code.resize(code.op("or", fields, sign), 8)
