"""The element types, and the exact conversion of a number to each."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable
from enum import Enum
from functools import cached_property, total_ordering
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

if TYPE_CHECKING:
    from fractions import Fraction

    import numpy as np

Number = bool | int | float
"""Where the element type is complex, a `complex` passes for one: see `complex_number`."""


class FloatFormat(NamedTuple):
    """The range and precision of a float type."""

    precision: int
    """Bits of the significand, the hidden one included."""
    min_exponent: int
    """The exponent of the smallest normal number."""
    largest: float
    saturates: bool
    """Whether a cast stops at `largest` rather than give infinity."""


FLOAT_FORMATS = {
    "f8e4m3": FloatFormat(4, -6, 448.0, saturates=True),
    "f8e5m2": FloatFormat(3, -14, 57344.0, saturates=True),
    "f16": FloatFormat(11, -14, 65504.0, saturates=False),
    "bf16": FloatFormat(8, -126, float.fromhex("0x1.fep127"), saturates=False),
    "f32": FloatFormat(24, -126, float.fromhex("0x1.fffffep127"), saturates=False),
    "f64": FloatFormat(53, -1022, float.fromhex("0x1.fffffffffffffp1023"), saturates=False),
}


@total_ordering
class Elem(Enum):
    """An element type. `size` is in bytes."""

    F8E4M3 = "f8e4m3", 1, "float8_e4m3fn"
    F8E5M2 = "f8e5m2", 1, "float8_e5m2"
    F16 = "f16", 2, "float16"
    BF16 = "bf16", 2, "bfloat16"
    F32 = "f32", 4, "float32"
    F64 = "f64", 8, "float64"
    I8 = "i8", 1, "int8"
    I16 = "i16", 2, "int16"
    I32 = "i32", 4, "int32"
    I64 = "i64", 8, "int64"
    U8 = "u8", 1, "uint8"
    U16 = "u16", 2, "uint16"
    U32 = "u32", 4, "uint32"
    U64 = "u64", 8, "uint64"
    ATOMIC_I32 = "atomic[i32]", 4, "int32"
    ATOMIC_I64 = "atomic[i64]", 8, "int64"
    ATOMIC_U32 = "atomic[u32]", 4, "uint32"
    ATOMIC_U64 = "atomic[u64]", 8, "uint64"
    ATOMIC_F32 = "atomic[f32]", 4, "float32"
    ATOMIC_F64 = "atomic[f64]", 8, "float64"
    BOOL = "bool", 1, "bool"
    C64 = "c64", 8, "complex64"
    C128 = "c128", 16, "complex128"

    def __init__(self, spelling: str, size: int, dtype_name: str) -> None:
        self._spelling = spelling
        self._dtype_name = dtype_name
        self.size = size
        self.is_atomic = spelling.startswith("atomic")
        self.is_float = spelling in FLOAT_FORMATS
        self.is_int = spelling[0] in "iu"
        self.is_complex = spelling[0] == "c"
        self.is_signed = spelling[0] == "i"

    @classmethod
    def parse(cls, text: str) -> Elem:
        """The type that KL source spells as `text`."""
        if text not in ELEMS:
            raise ValueError(f"{text!r} is not an element type; choose from {', '.join(ELEMS)}")
        return ELEMS[text]

    @property
    def kind(self) -> Literal["float", "int", "complex", "atomic", "bool"]:
        if self.is_float:
            return "float"
        if self.is_int:
            return "int"
        if self.is_complex:
            return "complex"
        return "atomic" if self.is_atomic else "bool"

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type that holds it."""
        import numpy as np

        is_numpys = hasattr(np, self._dtype_name)
        scalar: type[np.generic] = getattr(
            np if is_numpys else import_module("ml_dtypes"), self._dtype_name
        )
        return np.dtype(scalar)

    def constant(self, value: Number | Fraction) -> Number:
        """`value` converted by the cast rules, with one rounding."""
        elem = plain(self)
        if elem.is_complex:
            return complex_number(*map(real(elem).constant, (value.real, value.imag)))
        if elem is Elem.BOOL:
            return bool(value != 0)
        if isinstance(value, float) or not hasattr(value, "denominator"):
            value = float(value)
        if elem.is_float:
            return _rounded(value, FLOAT_FORMATS[elem._spelling])
        low, high = int_range(elem)
        if hasattr(value, "__index__"):
            return (int(value) - low) % (high - low + 1) + low
        return 0 if value != value else int(min(max(value, low), high))

    def __str__(self) -> str:
        return self._spelling

    def __repr__(self) -> str:
        return f"Elem.parse({self._spelling!r})"

    def __lt__(self, other: Elem) -> bool:
        if not isinstance(other, Elem):
            return NotImplemented
        order = list(Elem)
        return order.index(self) < order.index(other)

    # Members are singletons, and the compiler hashes them constantly.
    __hash__ = object.__hash__


ELEMS = {str(elem): elem for elem in Elem}


def plain(elem: Elem) -> Elem:
    """`T` for `atomic[T]`; any other type as it is."""
    return ELEMS[str(elem)[len("atomic[") : -1]] if elem.is_atomic else elem


def wide(elem: Elem) -> Elem:
    """The type that arithmetic on `elem` works in."""
    if elem.size >= 4 or elem is Elem.BOOL:
        return plain(elem)
    return Elem.F32 if elem.is_float else Elem.I32


def real(elem: Elem) -> Elem:
    """The type of a complex number's parts; any other type as it is."""
    return ELEMS[f"f{4 * elem.size}"] if elem.is_complex else elem


def complex_of(elem: Elem) -> Elem:
    """The smallest complex type that holds a float type."""
    return Elem.C128 if elem is Elem.F64 else Elem.C64


def complex_number(re: Number, im: Number) -> Number:
    """Only the checker and the callers of kernels meet these, and they never put them in order."""
    return cast(Number, complex(re, im))


def int_range(elem: Elem) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    count = 1 << 8 * elem.size
    return (-count // 2, count // 2 - 1) if elem.is_signed else (0, count - 1)


def exact_key(number: Number) -> Hashable:
    """A key that is equal only for the same number: 0.0 is not -0.0, 0 or false, but NaN is NaN."""
    if type(number) is complex:
        return struct.pack("dd", number.real, number.imag)
    if isinstance(number, float):
        return struct.pack("d", number)
    return isinstance(number, bool), number


def _rounded(value: Number | Fraction, form: FloatFormat) -> float:
    """The nearest number of `form`, ties to even, by integer arithmetic alone."""
    overflow = form.largest if form.saturates else math.inf
    if isinstance(value, float):
        if value != value or value == 0:
            return value
        if math.isinf(value):
            return math.copysign(overflow, value)
        numerator, denominator = value.as_integer_ratio()
    else:
        numerator, denominator = int(value.numerator), int(value.denominator)
    sign, numerator = (-1.0 if numerator < 0 else 1.0), abs(numerator)

    def scaled_down(exponent: int) -> tuple[int, int]:
        return numerator << max(-exponent, 0), denominator << max(exponent, 0)

    exponent = numerator.bit_length() - denominator.bit_length()
    top, bottom = scaled_down(exponent)
    if top < bottom:
        exponent -= 1
    last_place = max(exponent, form.min_exponent) - form.precision + 1
    top, bottom = scaled_down(last_place)
    significand, rest = divmod(top, bottom)
    if 2 * rest > bottom or (2 * rest == bottom and significand % 2):
        significand += 1
    if significand << max(last_place, 0) > int(form.largest) << max(-last_place, 0):
        return sign * overflow
    return sign * math.ldexp(significand, last_place)
