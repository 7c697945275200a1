"""The gradient of a product of 16-bit factors is made of such products."""

import numpy as np
import pytest
from schedule.examples import request_for
from schedule.units import BF16, UNITS, integers, select

import klc
from klc.compiler import pipeline
from klc.compiler.schedule.ops import TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.ops import Allocate
from klc.lang.ir.traverse import find

GATED = """
kernel gated[T: float](x: T[M, K], a: T[K, N], b: T[K, N]) -> (y: T[M, N]) {
    y = max(x @ a + 0.5, 0) * (x @ b)
}

kernel back = gradient(gated)
"""


@pytest.mark.parametrize("elem", [Elem.BF16, Elem.F16])
def test_tensor_cores_take_every_product_and_temporaries_are_narrow(elem):
    call = request_for(GATED, "back", "sm_90a", elem, M=2048, K=1024, N=4096)
    body = pipeline.schedule(*call).kernel.body
    assert [op.unit for op in find(body, TileProduct)] == ["wgmma"] * 6
    assert [op.buffer.elem for op in body if isinstance(op, Allocate)] == [elem] * 2


@pytest.mark.parametrize("unit", UNITS)
def test_what_reaches_a_product_is_rounded_once(unit, monkeypatch):
    x, (a, b), seed = integers((37, 72)), integers((2, 72, 40)), 7 * integers((37, 40))
    found = klc.compile(GATED).back(seed, x, a, b, device=select(unit, monkeypatch))
    x, a, b, seed = (each.astype("f8") for each in (x, a, b, seed))
    gate = np.maximum(x @ a + 0.5, 0)
    to_a, to_b = ((seed * each).astype(BF16).astype("f8") for each in ((gate > 0) * (x @ b), gate))
    assert (to_b != seed * gate).any()
    for got, expected in zip(found, (to_a @ a.T + to_b @ b.T, x.T @ to_a, x.T @ to_b), strict=True):
        np.testing.assert_array_equal(got, expected.astype(BF16))
