"""Products reach their blocks however the loops around them are spelled."""

import numpy as np
import pytest
from schedule.examples import AVX512, GPU, chosen, scheduled
from schedule.units import BF16, UNITS, integers, select

import klc
from klc.compiler.schedule.ops import TileProduct
from klc.lang.ir.ops import Accumulate, Allocate
from klc.lang.ir.traverse import find

HEAD = "kernel k(q: bf16[B, M, D], k: bf16[B, N, D], v: bf16[B, N, E]) -> (y: f32[B, M, E])"
SCORES = "let s = q @ permute(k, (0, 2, 1))"
ON_TENSORS = {
    "y = bf16(clamp(s, 0, 9)) @ v": lambda s, v: s.clip(0, 9) @ v,
    "y = bf16(s == max(s, axis = 2, keepdims = true)) @ v": lambda s, v: (
        (s == s.max(2, keepdims=True)) @ v
    ),
    "let p = clamp(s - min(s, axis = 2, keepdims = true), 0, 30)\n"
    "y = bf16(p) @ v - sum(p, axis = 2, keepdims = true)": lambda s, v: (
        (p := (s - s.min(2, keepdims=True)).clip(0, 30)) @ v - p.sum(2, keepdims=True)
    ),
}

AFTER_A_NORM = """kernel k(x: bf16[M, K], w: bf16[K, N]) -> (y: f32[M, N]) {
    y = bf16(x - max(x, axis = 1)[:, None]) @ w + sum(x, axis = 1)[:, None]
}"""

TRIANGLE = """kernel k(x: bf16[M, K]) -> (y: f32[M, M]) {
    elementwise (i, j) in (M, M) {
        if j <= i { y[i, j] = x[i] @ x[j] }
    }
}"""


@pytest.fixture(params=UNITS)
def device(request, monkeypatch):
    return select(request.param, monkeypatch)


def on_tensors(body):
    return f"{HEAD} {{\n{SCORES}\n{body}\n}}"


def is_all_in_blocks(body):
    return find(body, TileProduct) and not any(op.factors for op in find(body, Accumulate))


@pytest.mark.parametrize("body", ON_TENSORS)
def test_attention_on_whole_tensors(device, body):
    q, k, v = map(integers, [(2, 19, 24), (2, 70, 24), (2, 70, 16)])
    scores = q.astype("f8") @ k.astype("f8").swapaxes(1, 2)
    found = klc.compile(on_tensors(body)).k(q, k, v, device=device)
    np.testing.assert_array_equal(found, ON_TENSORS[body](scores, v.astype("f8")))


@pytest.mark.parametrize("arch", [GPU, AVX512])
@pytest.mark.parametrize("body", ON_TENSORS)
def test_it_never_stores_its_scores(arch, body):
    body = scheduled(on_tensors(body), arch, B=64, M=1024, N=1024, D=64, E=64).kernel.body
    assert is_all_in_blocks(body) and not any(isinstance(op, Allocate) for op in body)


def test_a_softmax_on_whole_tensors_takes_one_pass():
    softmax = "let e = exp(s - max(s, axis = 2, keepdims = true))"
    body = f"{softmax}\ny = bf16(e) @ v / sum(e, axis = 2, keepdims = true)"
    schedule = scheduled("@fast\n" + on_tensors(body), GPU, B=64, M=1024, N=1024, D=64, E=64)
    assert any("take 1 pass" in note.text for note in schedule.notes)


def test_a_deep_product_runs_apart_from_the_reductions_of_its_rows(device):
    x, w = integers((19, 300)), integers((300, 24))
    wide = x.astype("f8")
    expected = (wide - wide.max(1)[:, None]) @ w.astype("f8") + wide.sum(1)[:, None]
    np.testing.assert_array_equal(klc.compile(AFTER_A_NORM).k(x, w, device=device), expected)
    assert chosen(scheduled(AFTER_A_NORM, GPU, M=19, K=300, N=24), "product_apart") == [True]


def test_a_triangle_of_products(device):
    x = integers((45, 40), BF16)
    expected = np.tril(x.astype("f8") @ x.astype("f8").T)
    np.testing.assert_array_equal(klc.compile(TRIANGLE).k(x, device=device), expected)
    assert is_all_in_blocks(scheduled(TRIANGLE, GPU, M=45, K=40).kernel.body)
