"""Products reach their blocks however the loops around them are spelled."""

import numpy as np
import pytest
from schedule.examples import AVX512, GPU, chosen, scheduled
from schedule.units import BF16, UNITS, integers, select

import klc
from klc.compiler.schedule.ops import TileProduct
from klc.lang.ir.ops import Accumulate, Allocate
from klc.lang.ir.traverse import find

pytestmark = pytest.mark.devices_in_turn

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


def under_a_condition(condition, body):
    return f"""kernel k(a: f32[M, K], b: f32[N, K]) -> (y: f32[M, N]) {{
        elementwise (i, j) in (M, N) {{ if {condition} {{\n{body}\n}} }}
    }}"""


RELYING_ON_A_CONDITION = {
    "a loop": (
        "0 < i",
        "var n = i\nwhile n % 2 == 0 { n = n // 2 }\ny[i, j] = f32(n) * (a[i] @ b[j])",
    ),
    "a store": ("i < 9", "var t = zeros(f32, 9)\nt[i] = 1\ny[i, j] = a[i] @ b[j] + t[j % 9]"),
    "a load": ("0 < i", "y[i, j] = a[i - 1] @ b[j]\nfor t in i { y[i, j] += f32(t) }"),
}


@pytest.mark.parametrize("what", RELYING_ON_A_CONDITION)
def test_a_product_stays_under_a_condition_that_its_code_relies_on(what):
    source = under_a_condition(*RELYING_ON_A_CONDITION[what])
    assert not find(scheduled(source, AVX512, M=45, N=42, K=40).kernel.body, TileProduct)


def test_a_product_whose_rows_grow_with_each_trip(device):
    source = """kernel k(a: bf16[B, N, 32], w: bf16[B, 32, 32]) -> (y: f32[B, N, 32]) {
        parallel b in B { for t in N { y[b, : t + 1] += a[b, : t + 1] @ w[b] } }
    }"""
    a, w = integers((2, 20, 32)), integers((2, 32, 32))
    expected = a.astype("f8") @ w.astype("f8") * np.arange(20, 0, -1)[:, None]
    np.testing.assert_array_equal(klc.compile(source).k(a, w, device=device), expected)


@pytest.mark.parametrize("extent", ["P + Q", "P * Q"])
def test_products_whose_sides_are_made_of_several_dimensions(device, extent):
    source = f"""kernel k(p: f32[P, Q], a: bf16[B, {extent}, {extent}])
        -> (y: f32[B, {extent}, {extent}]) {{
        parallel b in B {{
            let square = a[b] @ a[b]
            y[b] = bf16(clamp(square, 0, 9)) @ a[b]
        }}
    }}"""
    side = {"P + Q": 38, "P * Q": 72}[extent]
    a = integers((2, side, side))
    wide = a.astype("f8")
    found = klc.compile(source).k(np.zeros((36, 2), "f4"), a, device=device)
    np.testing.assert_array_equal(found, (wide @ wide).clip(0, 9) @ wide)
