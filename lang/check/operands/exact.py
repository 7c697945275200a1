"""Arithmetic on untyped constants: the language's rules, with no rounding and no wrapping.

Raises `OverflowError` for a result past `limits.CONSTANT_BITS`, without computing it.
"""

from __future__ import annotations

import decimal
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from klc.lang.check.model import limits
from klc.lang.check.model.items import Exact, ExactComplex, ExactReal

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628621")

_KEPT_BITS = 512
"""The precision of a fraction that would otherwise grow without end."""

COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_PYTHON: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "min": min,
    "max": max,
}


def of(number: int | float) -> ExactReal:
    """The constant that equals a real Python number."""
    is_special = isinstance(number, float) and (not math.isfinite(number) or _is_minus_zero(number))
    return number if isinstance(number, int) or is_special else Fraction(number)


def negated(number: Exact) -> Exact:
    if isinstance(number, ExactComplex):
        return ExactComplex(_negated(number.re), _negated(number.im))
    return _negated(number)


def _negated(number: ExactReal) -> ExactReal:
    if isinstance(number, int):
        return -number
    return of(-float(number)) if number == 0 else -number


def unary(name: str, number: Exact) -> Exact:
    """`-`, `+` or `~`."""
    if name == "~":
        return apply("-", -1, number)
    return negated(number) if name == "-" else number


def apply(name: str, left: Exact, right: Exact) -> Exact:
    """A binary operator, `min` or `max`. A comparison gives 0 or 1."""
    if isinstance(left, ExactComplex) or isinstance(right, ExactComplex):
        return _on_complex(name, ExactComplex.of(left), ExactComplex.of(right))
    if name in COMPARISONS:
        return int(COMPARISONS[name](left, right))
    if isinstance(left, int) and isinstance(right, int):
        result = _on_integers(name, left, right)
        _admit(result.bit_length())
        return result
    return _on_floats(name, left, right)


def _is_minus_zero(number: ExactReal) -> bool:
    return number == 0 and math.copysign(1, number) < 0


def _admit(bits: int | Fraction) -> None:
    if bits > limits.CONSTANT_BITS:
        raise OverflowError


def _on_integers(name: str, left: int, right: int) -> int:
    if name in ("//", "%") and right == 0:
        return 0
    if name in ("<<", ">>") and right < 0:
        return -1 if name == ">>" and left < 0 else 0
    if name == "**" and abs(left) == 1:
        return left if right % 2 else 1
    if name == "**" and right < 0:
        return 0
    if name in ("**", "<<") and left:
        _admit(right * (left.bit_length() - 1 if name == "**" else 1))
    return int(_PYTHON[name](left, right))


def _on_floats(name: str, left: ExactReal, right: ExactReal) -> ExactReal:
    if name in ("min", "max"):
        if left != left or right != right:
            return math.nan
        chosen = _PYTHON[name](*[(n, not _is_minus_zero(n)) for n in (left, right)])[0]
        return Fraction(chosen) if isinstance(chosen, int) else chosen
    if not _is_ordinary(name, left, right):
        return of(_by_ieee(name, left, right))
    a, b = Fraction(left), Fraction(right)
    result = _power(a, b) if name == "**" else Fraction(_PYTHON[name](a, b))
    return _shortened(result) if result else of(math.copysign(0, _by_ieee(name, left, right)))


def _on_complex(name: str, left: ExactComplex, right: ExactComplex) -> Exact:
    """`+`, `-`, `*`, `/`, `==` or `!=`."""

    def combined(sign: str, *factors: ExactReal) -> ExactReal:
        return _on_floats(sign, _on_floats("*", *factors[:2]), _on_floats("*", *factors[2:]))

    a, b, c, d = left.re, left.im, right.re, right.im
    if name in COMPARISONS:
        return int((a == c and b == d) == (name == "=="))
    if name == "*":
        return ExactComplex(combined("-", a, c, b, d), combined("+", a, d, b, c))
    if name == "/":
        parts = combined("+", a, c, b, d), combined("-", b, c, a, d)
        norm = combined("+", c, c, d, d)
        return ExactComplex(*(_on_floats("/", part, norm) for part in parts))
    return ExactComplex(_on_floats(name, a, c), _on_floats(name, b, d))


def _by_ieee(name: str, left: ExactReal, right: ExactReal) -> float:
    """Settles infinities, NaN and the sign of a zero."""
    import numpy as np

    with np.errstate(all="ignore"):
        return float(_PYTHON[name](np.float64(_nearest(left)), np.float64(_nearest(right))))


def _is_ordinary(name: str, left: ExactReal, right: ExactReal) -> bool:
    """Whether fractions can give the result, with no help from IEEE's special cases."""
    if any(isinstance(n, float) and n != 0 for n in (left, right)):
        return False
    if name == "**":
        return left > 0 or (left < 0 and right == int(right))
    return right != 0 or name in ("+", "-")


def _nearest(number: ExactReal) -> float:
    """A `float` with the same sign, which is zero or infinite only if `number` is."""
    if isinstance(number, float) or number == 0:
        return float(number)
    size = float(min(max(abs(Fraction(number)), Fraction(1, 1 << 1000)), Fraction(1 << 1000)))
    return size if number > 0 else -size


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    _admit(abs(exponent * Fraction(math.log2(abs(base.numerator)) - math.log2(base.denominator))))
    size = max(base.numerator.bit_length(), base.denominator.bit_length())
    if exponent.denominator == 1 and size * abs(exponent) <= 8 * limits.CONSTANT_BITS:
        return base**exponent.numerator
    digits = decimal.Context(prec=_KEPT_BITS // 3, traps=[])
    a, b = (digits.divide(part.numerator, part.denominator) for part in (base, exponent))
    power = digits.power(a, b)
    if not power.is_finite():
        raise OverflowError
    return Fraction(power)


def _shortened(number: Fraction) -> Fraction:
    top, bottom = number.numerator.bit_length(), number.denominator.bit_length()
    _admit(abs(top - bottom))
    if min(top, bottom) <= 2 * _KEPT_BITS:
        return number
    unit = Fraction(2) ** (top - bottom - _KEPT_BITS)
    return round(number / unit) * unit
