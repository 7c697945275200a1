"""A GPU computes 16-bit floats in pairs, and gets the bits that `f32` gives."""

import ml_dtypes
import numpy as np
import pytest
from backend.rig import assemble
from schedule.examples import example

import klc
from klc.compiler import pipeline

pytestmark = pytest.mark.devices_in_turn

TYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}
SOURCE = """kernel k(a: {0}[8 * N], b: {0}[8 * N], q: u8[8 * N], w: u32[N]) -> (y: {0}[8 * N]) {{
    elementwise i in 8 * N {{ y[i] = {1} }}
}}"""
FORMULAS = {
    "a[i] * b[i]": lambda a, b, q, w, i: a * b,
    "a[i] + b[i]": lambda a, b, q, w, i: a + b,
    "0.375 - a[i]": lambda a, b, q, w, i: 0.375 - a,
    "((q[i // 2] >> 4 * (i % 2) & 15) - 8) * a[i]": lambda a, b, q, w, i: (
        ((q[i // 2] >> 4 * (i % 2) & 15) - 8).astype("f4") * a
    ),
    "(f32(w[i // 8] >> u32(4 * (i % 8)) & 15) - f32(q[i] & 15)) * a[i]": lambda a, b, q, w, i: (
        ((w[i // 8] >> 4 * (i % 8) & 15) - (q & 15)).astype("f4") * a
    ),
    "(q[i] >> (q[8 * N - 1 - i] & 3) & 31) + a[i]": lambda a, b, q, w, i: (
        (q >> (q[::-1] & 3) & 31).astype("f4") + a
    ),
    "(q[i] // 2 - 100) * a[i]": lambda a, b, q, w, i: (q // 2 - 100).astype("f4") * a,
}
UNPACKED = {
    "a[i] * 0.1": lambda a, b, q, w, i: a * np.float32(0.1),
    "a[i] * b[i] + b[i]": lambda a, b, q, w, i: a * b + b,
    "(w[i // 8] & 4095) * a[i]": lambda a, b, q, w, i: (w[i // 8] & 4095).astype("f4") * a,
}


@pytest.mark.parametrize("elem", TYPES)
@pytest.mark.parametrize("formula", FORMULAS | UNPACKED)
def test_every_float_as_an_operand(device, elem, formula):
    numbers, i = np.random.default_rng(0), np.arange(1 << 16)
    a = i.astype(np.uint16).view(TYPES[elem])
    b, q = numbers.permutation(a), numbers.integers(0, 1 << 8, len(a), np.uint8)
    w = numbers.integers(0, 1 << 32, len(a) // 8, np.uint32)
    found = klc.compile(SOURCE.format(elem, formula)).k(a, b, q, w, device=device)
    with np.errstate(all="ignore"):
        wide = a.astype("f4"), b.astype("f4"), q.astype("i8"), w.astype("i8"), i
        expected = (FORMULAS | UNPACKED)[formula](*wide).astype(a.dtype)
        is_number = ~np.isnan(expected)
        assert np.array_equal(~np.isnan(found), is_number)
    np.testing.assert_array_equal(found.view("u2")[is_number], expected.view("u2")[is_number])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("elem", TYPES)
@pytest.mark.parametrize("formula", FORMULAS | UNPACKED)
def test_only_one_exact_operation_is_packed(arch, elem, formula):
    call = example(SOURCE.format(elem, formula), arch, N=1 << 20)
    ptx = pipeline.emit(*call, "ptx")
    assert any(f"{name}.rn.{elem}x2 " in ptx for name in ("mul", "add", "sub", "fma")) == (
        formula in FORMULAS
    )
    assemble(ptx, arch)
