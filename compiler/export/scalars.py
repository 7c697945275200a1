"""How scalar parameters cross from C. Floats that C lacks are passed as `float`, and rounded."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from klc.compiler.export.formulas import Real, Value
from klc.compiler.native.floats import BIAS, FRACTION_BITS, MAGNITUDE, narrow
from klc.compiler.native.words import Word, choose, greatest, instruction, least
from klc.lang.elements import FLOAT_FORMATS, Elem


class Scalar(NamedTuple):
    bits: Word
    """As its slot holds it."""
    value: Value
    """As formulas see it."""


def c_type(elem: Elem) -> str:
    if elem.is_float:
        return "double" if elem is Elem.F64 else "float"
    return f"{'' if elem.is_signed else 'u'}int{8 * elem.size}_t" if elem.is_int else "bool"


def llvm_type(elem: Elem) -> str:
    return c_type(elem) if elem.is_float else f"i{8 * elem.size}"


def receive(name: str, elem: Elem) -> Scalar:
    """From the IR's parameter `name`."""
    if not elem.is_float:
        extend = "bitcast" if elem.size == 8 else "sext" if elem.is_signed else "zext"
        number = Word(instruction("{} {} {} to i64", extend, llvm_type(elem), name))
        number = number != 0 if elem is Elem.BOOL else number
        return Scalar(number, number)
    double = name if elem is Elem.F64 else instruction("fpext float {} to double", name)
    if elem is Elem.F32:
        bits = instruction("zext i32 {} to i64", instruction("bitcast float {} to i32", name))
        return Scalar(Word(bits), Real(double))
    wide = Word(instruction("bitcast double {} to i64", double))
    return Scalar(wide, Real(double)) if elem is Elem.F64 else _rounded(wide, elem)


def _bits_of(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little")


def _rounded(wide: Word, elem: Elem) -> Scalar:
    precision, min_exponent, largest, saturates = FLOAT_FORMATS[str(elem)]
    magnitude, sign, all_ones = wide & MAGNITUDE, wide & ~MAGNITUDE, 2 ** (8 * elem.size - 1) - 1
    is_nan = magnitude > _bits_of(math.inf)
    # The first power of two that is out of range has the encoding of infinity.
    limit = largest if saturates else 2.0 ** math.frexp(largest)[1]
    bits = narrow(least(magnitude, _bits_of(limit)) | sign, precision, min_exponent, elem.size)

    exponent = greatest((bits & all_ones) >> (precision - 1), 1) - 1
    significand = instruction(
        "sitofp i64 {} to double", (bits & all_ones) - (exponent << (precision - 1))
    )
    last_place = (exponent + (min_exponent - precision + 1 + BIAS)) << FRACTION_BITS | sign
    scale = instruction("bitcast i64 {} to double", choose(is_nan, wide, last_place))
    value = instruction("fmul double {}, {}", significand, scale)
    return Scalar(choose(is_nan, all_ones, bits), Real(value))
