"""Integer arithmetic as Python means it, in the language of `klc.compiler.native.words`."""

from __future__ import annotations

from typing import Literal

from klc.compiler.native.words import (
    Word,
    WordOperand,
    WordVariable,
    choose,
    flag,
    greatest,
    instruction,
    intrinsic,
)


def checked(
    operation: Literal["add", "sub", "mul"],
    left: WordOperand,
    right: WordOperand,
    overflowed: WordVariable,
) -> Word:
    """The result, having set `overflowed` if a word cannot hold it."""
    pair = intrinsic(f"s{operation}.with.overflow.i64", "{i64, i1}", ("i64", left), ("i64", right))
    value, wrapped = (instruction("extractvalue {{i64, i1}} {}, {}", pair, k) for k in (0, 1))
    overflowed.set(overflowed | flag(wrapped))
    return Word(value)


def floor_divide(left: Word, right: Word) -> tuple[Word, Word]:
    """The quotient and the remainder, which are 0 for a divisor of 0. `-2^63 // -1` wraps."""
    divisor = choose((right == 0) | (right == -1), 1, right)
    quotient = Word(instruction("sdiv i64 {}, {}", left, divisor))
    remainder = left - quotient * divisor
    is_above = (remainder != 0) & ((remainder ^ divisor) < 0)
    floor = choose(divisor == right, quotient - is_above, left * right)
    return floor, remainder + is_above * divisor


def magnitude_of(value: Word) -> Word:
    return greatest(value, -value)
