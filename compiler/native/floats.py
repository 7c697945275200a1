"""Converts scalars between `f64` and the narrow floats, whatever the floating-point mode.

Each routine takes the index of a type in `NARROW_FLOATS`.
"""

from __future__ import annotations

import ctypes
import math

from klc.compiler.abi.assembler import real_bits
from klc.compiler.abi.binder import NARROW_FLOATS
from klc.compiler.abi.structures import words
from klc.compiler.native.words import (
    StructView,
    Word,
    WordOperand,
    choose,
    constant_bytes,
    give_if,
    greatest,
    instruction,
    least,
    routine,
    word,
)
from klc.lang.elements import FLOAT_FORMATS, Elem

MAGNITUDE = (1 << 63) - 1
FRACTION_BITS = 52
HIDDEN_BIT = 1 << FRACTION_BITS
BIAS = 1023
INFINITY = real_bits(math.inf)


class NarrowFormat(ctypes.Structure):
    """Larger numbers round as the `f64` `limit` does. `special` follows the last finite bits."""

    _fields_ = words("precision", "min_exponent", "sign_place", "limit", "special", "saturates")


def _format_of(elem: Elem) -> bytes:
    precision, min_exponent, largest, saturates = FLOAT_FORMATS[str(elem)]
    sign_place = 8 * elem.size - 1
    # The first power of two that is out of range has the encoding of infinity.
    limit = largest if saturates else 2.0 ** math.frexp(largest)[1]
    special = (1 << sign_place) - (1 if saturates else 1 << precision - 1)
    fields = precision, min_exponent, sign_place, real_bits(limit), special, saturates
    return bytes(NarrowFormat(*fields))


def _format(index: Word) -> StructView:
    formats = constant_bytes(b"".join(map(_format_of, NARROW_FLOATS)))
    return StructView(NarrowFormat, formats + index * ctypes.sizeof(NarrowFormat))


def as_double(bits: WordOperand) -> str:
    return instruction("bitcast i64 {} to double", bits)


def bits_of(double: str) -> Word:
    return Word(instruction("bitcast double {} to i64", double))


def to_real(integer: Word) -> Word:
    return bits_of(instruction("sitofp i64 {} to double", integer))


@routine
def narrow(real: Word, index: Word) -> WordOperand:
    """The bits of the nearest narrow float, ties to even."""
    form = _format(index)
    precision, sign = form.precision, (real < 0) << form.sign_place
    lost = -precision + (FRACTION_BITS + 1)
    payload = (real & (HIDDEN_BIT - 1) | HIDDEN_BIT >> 1) >> lost
    give_if(real & MAGNITUDE > INFINITY, sign | form.special | payload)

    magnitude = least(real & MAGNITUDE, form.limit)
    significand = magnitude & (HIDDEN_BIT - 1) | HIDDEN_BIT
    above_smallest = (magnitude >> FRACTION_BITS) - BIAS - form.min_exponent
    dropped = least(greatest(-above_smallest, 0) + lost, 62)
    just_under_half = (word(1) << (dropped - 1)) - 1
    rounded = (significand + just_under_half + (significand >> dropped & 1)) >> dropped
    # The hidden bit, and any carry, add to the exponent's field.
    return sign | (greatest(above_smallest, 0) << (precision - 1)) + rounded


@routine
def widen(bits: Word, index: Word) -> WordOperand:
    """The bits of the same number as an `f64`."""
    form = _format(index)
    magnitude, fraction_bits = bits & ((word(1) << form.sign_place) - 1), form.precision - 1
    sign = choose(bits != magnitude, ~MAGNITUDE, 0)
    payload = (magnitude - form.special + form.saturates) << (-fraction_bits + FRACTION_BITS)
    give_if(magnitude >= form.special, sign | INFINITY | payload)

    exponent = greatest(magnitude >> fraction_bits, 1) - 1
    significand = to_real(magnitude - (exponent << fraction_bits))
    scale = (exponent + form.min_exponent - fraction_bits) << FRACTION_BITS
    return sign | choose(magnitude, significand + scale, 0)
