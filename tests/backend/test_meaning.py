"""The NumPy meaning of each opcode, against Python's exact integers and fractions."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from backend.cases import COUNT, ELEMS, assert_same, expected, operands, operations

from klc.lang.elements import Elem
from klc.lang.ir.arithmetic import decode, encode, evaluate, fold_constants, storage
from klc.lang.ir.ops import Opcode

pytestmark = pytest.mark.filterwarnings("error")


def integer_reference(opcode, width):
    mask = (1 << width) - 1
    return {
        "floordiv": lambda a, b: a // b if b else 0,
        "mod": lambda a, b: a % b if b else 0,
        "shl": lambda a, b: a << b if 0 <= b < width else 0,
        "shr": lambda a, b: a >> (b if 0 <= b < width else width),
        "popcount": lambda a: (a & mask).bit_count(),
        "clz": lambda a: width - (a & mask).bit_length(),
        "ctz": lambda a: (a & -a).bit_length() - 1 if a else width,
        "not": lambda a: not a if isinstance(a, bool) else ~a,
        "in_range": lambda a, b: 0 <= a < b,
        "min": min,
        "max": max,
    }.get(opcode.value) or getattr(operator, f"__{opcode.value}__")


def fused(a, b, c):
    if not (math.isfinite(a) and math.isfinite(b) and a and b):
        return a * b + c
    return Fraction(a) * Fraction(b) + Fraction(c) if math.isfinite(c) else c


def float_reference(opcode):
    """An `f64` result has enough digits that rounding it again to `f32` does no harm."""

    def whole(function):
        return lambda a: math.copysign(function(a), a) if math.isfinite(a) else a

    def extreme(function):
        return lambda a, b: (
            a + b if a != a or b != b else function(a, b, key=lambda x: (x, math.copysign(1, x)))
        )

    return {
        "div": lambda a, b: a / b if b else a * math.copysign(math.inf, b),
        "fma": fused,
        "sqrt": lambda a: math.nan if a < 0 else math.sqrt(a),
        "floor": whole(math.floor),
        "ceil": whole(math.ceil),
        "trunc": whole(math.trunc),
        "round": whole(round),
        "copysign": math.copysign,
        "min": extreme(min),
        "max": extreme(max),
    }.get(opcode.value) or getattr(operator, opcode.value)


@pytest.mark.parametrize("elem", ELEMS, ids=str)
def test_every_opcode_matches_exact_arithmetic(elem):
    sample = np.r_[:2000, 2000:COUNT:149] if elem.size >= 4 else np.arange(0, COUNT, 257)
    inputs = [decode(array, elem)[sample].tolist() for array in operands(elem)]
    for opcode, arity, result in operations(elem):
        if opcode is Opcode.BITCAST:
            continue
        if opcode is Opcode.CAST:
            reference = result.constant
        else:
            reference = (
                float_reference(opcode)
                if elem.is_float
                else integer_reference(opcode, 8 * elem.size)
            )
        wanted = encode([result.constant(x) for x in map(reference, *inputs[:arity])], result)
        found = expected(opcode, arity, elem, result)[sample]
        assert_same(found, wanted, result, f"{opcode} to {result}", inputs[:arity])


@pytest.mark.parametrize("elem", [Elem.F8E4M3, Elem.F8E5M2, Elem.F16, Elem.BF16], ids=str)
def test_narrow_floats_match_ml_dtypes(elem):
    patterns, singles = operands(elem)[0], operands(Elem.F32)[0]
    with np.errstate(all="ignore"):
        widened = patterns.view(elem.dtype).astype(np.float32)
        limit = elem.constant(math.inf)
        narrowed = singles.clip(-limit, limit).astype(elem.dtype).view(storage(elem))
        assert_same(decode(patterns, elem), widened, Elem.F32, "widening", [patterns])
        found = evaluate(Opcode.CAST, [singles], Elem.F32, elem)
        assert_same(found, narrowed, elem, "narrowing", [singles])


@pytest.mark.parametrize(
    ("opcode", "numbers", "source", "result", "wanted"),
    [
        (Opcode.FLOORDIV, (-(2**63), -1), Elem.I64, Elem.I64, -(2**63)),
        (Opcode.MOD, (7, -2), Elem.I32, Elem.I32, -1),
        (Opcode.SHR, (-8, 40), Elem.I32, Elem.I32, -1),
        (Opcode.FMA, (0.1, 10.0, -1.0), Elem.F64, Elem.F64, 2.0**-54),
        (Opcode.MIN, (0.0, -0.0), Elem.F32, Elem.F32, -0.0),
        (Opcode.LT, (1, 2**64 - 1), Elem.U64, Elem.BOOL, True),
        (Opcode.CAST, (259,), Elem.I32, Elem.BF16, 260.0),
        (Opcode.BITCAST, (1.5,), Elem.F8E4M3, Elem.U8, 0x3C),
        (Opcode.BITCAST, (0x3FC0,), Elem.U16, Elem.BF16, 1.5),
    ],
)
def test_folding_gives_plain_python_numbers(opcode, numbers, source, result, wanted):
    assert repr(fold_constants(opcode, numbers, source, result)) == repr(wanted)
