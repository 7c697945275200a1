"""Integers that are computed in fewer bits keep their values, up to the ends of their ranges."""

import itertools

import numpy as np
import pytest

import klc

EXPRESSIONS = [
    "a + b + 1",
    "a - b",
    "a * b",
    "abs(a - b) + abs(a)",
    "max(a, b) - min(a, -b)",
    "1 * (a + 127 < b) + (a == b - 256) + (a * 2 <= b)",
    "where(a < b, a * 128, b * 257)",
    "i64(a) * b * a * b",
    "(a & 127) + 1 - (b & 1) * 128",
]


@pytest.mark.parametrize(("first", "second"), [("u8", "u8"), ("i8", "u8"), ("i8", "i16")])
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_ends_of_ranges(first, second, target):
    types = [getattr(klc.Elem, name.upper()).dtype for name in (first, second)]
    ends = ([i.min, i.min + 1, 0, 1, 64, 127, i.max - 1, i.max] for i in map(np.iinfo, types))
    a, b = np.array(list(itertools.product(*ends))).T
    rows = "\n".join(f"y[{row}] = {each}" for row, each in enumerate(EXPRESSIONS))
    header = f"kernel k(a: {first}[N], b: {second}[N]) -> (y: i64[{len(EXPRESSIONS)}, N])"
    y = klc.compile(f"{header} {{\n{rows}\n}}").k(
        a.astype(types[0]), b.astype(types[1]), device=target
    )
    names = {
        "a": a,
        "b": b,
        "max": np.maximum,
        "min": np.minimum,
        "where": np.where,
        "i64": np.int64,
    }
    expected = [eval(each, names) for each in EXPRESSIONS]
    np.testing.assert_equal(y, expected)
