"""Rounds scalar arguments by integer arithmetic, which no floating-point mode can change."""

from __future__ import annotations

from klc.compiler.native.words import Operand, Word, greatest, least, routine, word

MAGNITUDE = (1 << 63) - 1
FRACTION_BITS = 52
HIDDEN_BIT = 1 << FRACTION_BITS
BIAS = 1023


@routine
def narrow(bits: Word, precision: Word, min_exponent: Word, size: Word) -> Operand:
    """From the bits of an `f64` to those of the nearest narrower float. It must be in range."""
    exponent = (bits & MAGNITUDE) >> FRACTION_BITS
    significand = bits & (HIDDEN_BIT - 1) | HIDDEN_BIT
    above_smallest = exponent - BIAS - min_exponent
    dropped = least(greatest(-above_smallest, 0) + (FRACTION_BITS + 1) - precision, 62)
    just_under_half = (word(1) << (dropped - 1)) - 1
    rounded = (significand + just_under_half + (significand >> dropped & 1)) >> dropped
    # The hidden bit, and any carry, add to the exponent's field.
    magnitude = (greatest(above_smallest, 0) << (precision - 1)) + rounded
    return magnitude | (bits < 0) << (size * 8 - 1)
