"""KL's element types, casts and operators in NumPy, written from the language's definition.

Floats under 32 bits are held as the `float32` of the same value.
"""

import ml_dtypes
import numpy as np

STORED = {
    "bool": np.bool_,
    "f8e4m3": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
    **{f"{sign}{8 * size}": np.dtype(f"{sign}{size}") for sign in "iu" for size in (1, 2, 4, 8)},
}
INTEGERS = tuple(name for name in STORED if name[0] in "iu")
FLOATS = tuple(name for name in STORED if "f" in name)
WORDS = ("i32", "i64", "u32", "u64")
WORKING = (*WORDS, "f32", "f64")


def bits(elem):
    return 8 * np.dtype(STORED[elem]).itemsize


def wide(elem):
    if elem == "bool" or elem in WORKING:
        return elem
    return "f32" if elem in FLOATS else "i32"


def held(elem):
    return np.dtype(STORED[wide(elem) if elem in FLOATS else elem])


def holds(elem, other):
    """Whether every value of `other` is one of the working type `elem`."""
    if (elem in FLOATS) != (other in FLOATS) or "bool" in (elem, other):
        return elem == other
    return np.can_cast(held(other), held(elem))


def cast(elem, values):
    if elem == "bool":
        return values != 0
    if elem in INTEGERS and values.dtype.kind == "f":
        limits = np.iinfo(held(elem))
        whole = np.trunc(np.where(np.isnan(values), 0, values).astype(np.longdouble))
        return np.clip(whole, np.longdouble(limits.min), np.longdouble(limits.max)).astype(
            limits.dtype
        )
    if elem in FLOATS and elem not in WORKING:
        return _rounded(elem, values.astype(np.longdouble))
    return values.astype(held(elem))


def _rounded(elem, exact):
    """The casts of NumPy and ml_dtypes may round twice, and do not saturate."""
    info = ml_dtypes.finfo(STORED[elem])
    last_place = np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant
    nearest = np.ldexp(np.rint(np.ldexp(exact, -last_place)), last_place)
    beyond = float(info.max) if bits(elem) == 8 else np.inf
    nearest = np.where(abs(nearest) > float(info.max), np.copysign(beyond, nearest), nearest)
    return nearest.astype(np.float32)


def maximum(a, b):
    if a.dtype.kind != "f":
        return np.maximum(a, b)
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def minimum(a, b):
    return -maximum(-a, -b) if a.dtype.kind == "f" else np.minimum(a, b)


def _shifted(shift, a, count):
    width = 8 * a.itemsize
    fits = (count >= 0) & (count < width)
    spent = shift(shift(a, width - 1), 1)
    return np.where(fits, shift(a, np.where(fits, count, 0).astype(a.dtype)), spent)


SHIFTS = {
    "<<": lambda a, count: _shifted(np.left_shift, a, count),
    ">>": lambda a, count: _shifted(np.right_shift, a, count),
}
BINARY = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.mod,
    "&": np.bitwise_and,
    "|": np.bitwise_or,
    "^": np.bitwise_xor,
    "min": minimum,
    "max": maximum,
}
UFUNCS = BINARY | {"min": np.minimum, "max": np.maximum}
"""For updates, which need `ufunc.at`. These do not order the two zeros."""
COMPARISONS = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}
INTEGER_UNARY = {"-": np.negative, "~": np.invert, "abs": np.abs, "sign": np.sign}
FLOAT_UNARY = {
    "-": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
}


def operators(elem):
    if elem == "bool":
        return ["&", "|", "^"]
    if elem in FLOATS:
        return ["+", "-", "*", "/", "min", "max"]
    return ["+", "+", "-", "*", "//", "%", "&", "|", "^", "min", "max"]


def extremes(elem):
    if elem in FLOATS:
        return -np.inf, np.inf
    limits = np.iinfo(held(elem))
    return limits.min, limits.max
