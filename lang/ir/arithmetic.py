"""The meaning of every opcode, on NumPy arrays. Folding and the simulator both take it from here.

A float of under 32 bits is held as its bits, in an unsigned integer. Nothing here warns.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from klc.lang.elements import FLOAT_FORMATS, Elem, Number, complex_number, int_range
from klc.lang.ir.ops import Opcode

Array = NDArray[Any]


def evaluate(opcode: Opcode, args: Sequence[Array], source: Elem, result: Elem) -> Array:
    """`opcode` over arrays that broadcast together. `source` is the first operand's type."""
    with np.errstate(all="ignore"):
        if opcode is Opcode.CAST:
            return _cast(args[0], source, result)
        if opcode is Opcode.BITCAST:
            return args[0] != 0 if result is Elem.BOOL else args[0].view(storage(result))
        if opcode in (Opcode.MIN, Opcode.MAX) and _is_narrow_float(source):
            return _bits_of(_MEANINGS[opcode](*(decode(arg, source) for arg in args)), source)
        return _MEANINGS[opcode](*args)


def fold_constants(opcode: Opcode, numbers: Sequence[Number], source: Elem, result: Elem) -> Number:
    """What `opcode` gives at run time on these scalars."""
    if opcode is Opcode.CAST:
        return result.constant(numbers[0])
    if opcode is Opcode.SELECT:
        return numbers[1] if numbers[0] else numbers[2]
    if opcode is Opcode.COMPLEX:
        return complex_number(*numbers)
    if opcode in (Opcode.REAL, Opcode.IMAG):
        return numbers[0].real if opcode is Opcode.REAL else numbers[0].imag
    args = [encode([number], source) for number in numbers]
    number: Number = decode(evaluate(opcode, args, source, result), result).item()
    return number


@cache
def storage(elem: Elem) -> np.dtype[Any]:
    """The type of the arrays that hold `elem`."""
    return _unsigned(elem.size) if _is_narrow_float(elem) else elem.dtype


def encode(numbers: Sequence[Number], elem: Elem) -> Array:
    """The array that holds `numbers`, each of which `elem` can represent."""
    if _is_narrow_float(elem):
        return _bits_of(np.array(numbers, np.float32), elem)
    return np.array(numbers, storage(elem))


def decode(array: Array, elem: Elem) -> Array:
    """The numbers that `array` holds, in a type that NumPy computes with."""
    match elem:
        case Elem.F16:
            return array.view(np.float16).astype(np.float32)
        case Elem.BF16:
            return (array.astype(np.uint32) << 16).view(np.float32)
        case Elem.F8E5M2:
            return decode(array.astype(np.uint16) << 8, Elem.F16)
        case Elem.F8E4M3:
            bits = array.astype(np.uint16)
            as_half = decode((bits & 0x80) << 8 | (bits & 0x7F) << 7, Elem.F16)
            return np.where(bits & 0x7F == 0x7F, np.float32("nan"), as_half * _E4M3_OVER_HALF)
    return array


# Casts

_E4M3_OVER_HALF = np.float32(256)
"""How much larger an `f8e4m3` is than the `f16` with the same exponent and fraction fields."""


def _is_narrow_float(elem: Elem) -> bool:
    return elem.is_float and elem.size < 4


def _unsigned(size: int) -> np.dtype[Any]:
    return np.dtype(f"u{size}")


def _cast(array: Array, source: Elem, result: Elem) -> Array:
    numbers = decode(array, source)
    if source.is_float and result.is_int:
        return _saturated(numbers.astype(np.float64), result)
    if _is_narrow_float(result):
        return _bits_of(_rounded(_widened(numbers), result).astype(np.float32), result)
    if result is Elem.F32 and source.is_int:
        numbers = _widened(numbers)
    return numbers.astype(storage(result))


def _saturated(numbers: Array, elem: Elem) -> Array:
    least, greatest = int_range(elem)
    fits = (numbers > least) & (numbers < float(greatest))
    whole = np.where(fits, numbers, 0).astype(elem.dtype)
    return np.where(numbers <= least, least, np.where(numbers >= float(greatest), greatest, whole))


def _widened(numbers: Array) -> Array:
    """As `f64`, in such a way that rounding it again to a narrower float rounds only once."""
    if numbers.dtype.kind == "f" or numbers.itemsize < 8:
        return numbers.astype(np.float64)
    low = numbers & 0xFFFFFFFF
    return _sum_to_odd((numbers - low).astype(np.float64), low.astype(np.float64))


def _rounded(numbers: Array, elem: Elem) -> Array:
    form = FLOAT_FORMATS[str(elem)]
    last_place = np.maximum(np.frexp(numbers)[1] - 1, form.min_exponent) - form.precision + 1
    nearest = np.ldexp(np.rint(np.ldexp(numbers, -last_place)), last_place)
    overflow = np.copysign(form.largest if form.saturates else np.inf, numbers)
    return np.where(np.abs(nearest) > form.largest, overflow, nearest)


def _bits_of(numbers: Array, elem: Elem) -> Array:
    """The bits of the narrow floats that equal these `f32` numbers."""
    bits: Array
    match elem:
        case Elem.F16:
            bits = numbers.astype(np.float16).view(np.uint16)
        case Elem.BF16:
            bits = numbers.view(np.uint32) >> 16
        case Elem.F8E5M2:
            bits = _bits_of(numbers, Elem.F16) >> 8
        case _:
            half = _bits_of(numbers / _E4M3_OVER_HALF, Elem.F16)
            bits = np.where(np.isnan(numbers), 0x7F, half >> 8 & 0x80 | half >> 7 & 0x7F)
    return bits.astype(storage(elem))


# Fused multiply-add


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what the rounding lost."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _sum_to_odd(a: Array, b: Array) -> Array:
    """The `f64` sum if it is exact, else whichever of its two neighbours has an odd last bit."""
    total, lost = _two_sum(a, b)
    is_inexact = np.abs(lost) > 0
    was_rounded_outward = is_inexact & (np.signbit(lost) != np.signbit(total))
    odd: Array = (total.view(np.int64) - was_rounded_outward) | is_inexact
    return odd.view(np.float64)


def _halves(a: Array) -> tuple[Array, Array]:
    """Two parts of `a` whose products with other such parts are exact."""
    scaled = a * (2.0**27 + 1)
    high = scaled - (scaled - a)
    return high, a - high


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float32:
        return _sum_to_odd(a.astype(np.float64) * b, c.astype(np.float64)).astype(np.float32)
    # Boldo and Melquiond's emulation, which holds while nothing overflows or underflows.
    a, b, c = np.broadcast_arrays(a, b, c)
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    high, low = _two_sum(c, product)
    fused = high + _sum_to_odd(low, lost)

    has_exact_product = ~(np.isfinite(a) & np.isfinite(b)) | (a == 0) | (b == 0)
    fused = np.where(has_exact_product, product + c, np.where(np.isfinite(c), fused, c))
    is_extreme = ~np.isfinite(fused) | (np.abs(product) < 2.0**-900)
    redo = is_extreme & ~has_exact_product & np.isfinite(c)
    fused[redo] = list(map(_rational_fma, a[redo], b[redo], c[redo]))
    return fused


def _rational_fma(a: float, b: float, c: float) -> Number:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return math.copysign(Elem.F64.constant(exact), -1 if exact < 0 else 1)


# The rest


def _extreme(choose: np.ufunc, merge_signs: np.ufunc) -> Callable[[Array, Array], Array]:
    """`min` or `max`. Equal operands differ at most in the sign of a zero."""

    def meaning(a: Array, b: Array) -> Array:
        bits = _unsigned(a.itemsize)
        merged = merge_signs(a.view(bits), b.view(bits)).view(a.dtype)
        chosen: Array = np.where(a == b, merged, choose(a, b))
        return chosen

    return meaning


def _popcount(a: Array) -> Array:
    octets = np.ascontiguousarray(a)[..., None].view(np.uint8)
    counts: Array = np.unpackbits(octets, axis=-1).sum(axis=-1, dtype=a.dtype)
    return counts


def _leading_zeros(a: Array) -> Array:
    for distance in 1, 2, 4, 8, 16, 32:
        a = a | a >> distance
    return _popcount(~a)


def _flushing(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """An approximate instruction takes and gives zeros in place of subnormals."""

    def flushed(a: Array) -> Array:
        return np.where(np.abs(a) < np.finfo(a.dtype).tiny, a * 0, a)

    return lambda a: flushed(function(flushed(a)))


_MEANINGS: dict[Opcode, Callable[..., Array]] = {
    Opcode.ADD: np.add,
    Opcode.SUB: np.subtract,
    Opcode.MUL: np.multiply,
    Opcode.NEG: np.negative,
    Opcode.ABS: np.abs,
    Opcode.MIN: _extreme(np.minimum, np.bitwise_or),
    Opcode.MAX: _extreme(np.maximum, np.bitwise_and),
    Opcode.DIV: np.divide,
    Opcode.FMA: _fma,
    Opcode.SQRT: np.sqrt,
    Opcode.FLOOR: np.floor,
    Opcode.CEIL: np.ceil,
    Opcode.TRUNC: np.trunc,
    Opcode.ROUND: np.rint,
    Opcode.COPYSIGN: np.copysign,
    # NumPy divides by zero, and shifts too far, just as the language does.
    Opcode.FLOORDIV: np.floor_divide,
    Opcode.MOD: np.remainder,
    Opcode.SHL: np.left_shift,
    Opcode.SHR: np.right_shift,
    Opcode.POPCOUNT: _popcount,
    Opcode.CLZ: _leading_zeros,
    Opcode.CTZ: lambda a: _popcount(~a & (a - 1)),
    Opcode.AND: np.bitwise_and,
    Opcode.OR: np.bitwise_or,
    Opcode.XOR: np.bitwise_xor,
    Opcode.NOT: np.invert,
    Opcode.EQ: np.equal,
    Opcode.NE: np.not_equal,
    Opcode.LT: np.less,
    Opcode.LE: np.less_equal,
    Opcode.IN_RANGE: lambda a, b: (a >= 0) & (a < b),
    Opcode.SELECT: np.where,
    Opcode.APPROX_EXP2: _flushing(np.exp2),
    Opcode.APPROX_LOG2: _flushing(np.log2),
    Opcode.APPROX_SIN: _flushing(np.sin),
    Opcode.APPROX_COS: _flushing(np.cos),
    Opcode.APPROX_TANH: np.tanh,
    Opcode.APPROX_RCP: _flushing(np.reciprocal),
    Opcode.APPROX_RSQRT: _flushing(lambda a: 1 / np.sqrt(a)),
}
