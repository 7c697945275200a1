"""Stores under a condition, where a masked store would be slow."""

import numpy as np
import pytest
from schedule.examples import AVX2, AVX512, GPU, chosen, example, planned, scheduled

import klc
from klc.compiler import pipeline
from klc.compiler.lane import ops as lane
from klc.lang.ir.ops import If
from klc.lang.ir.traverse import find

MASKED = """kernel k(mut x: f16[N], keep: bool[N]) {
    elementwise i in N { if not keep[i] { x[i] = -1 } }
}"""


@pytest.mark.parametrize("elem", ["f16", "f32", "i64"])
def test_a_store_under_a_condition(device, elem):
    x = np.arange(1001, dtype=f"{elem[0]}{int(elem[1:]) // 8}")
    # Some vectors change in no lane, and some in all.
    keep = (x < 700) & ((x % 3 == 0) | (x < 300))
    expected = np.where(keep, x, -1)
    klc.compile(MASKED.replace("f16", elem)).k(x, keep, device=device)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("statement", "choices"),
    [
        ("if not keep[i] { x[i] = -1 }", [True]),
        ("if i + 1 < N { x[i + 1] = 1 }", []),
        ("if i == 3 { x[0] = 1 }", []),
    ],
)
def test_only_an_element_of_its_own_is_always_stored(statement, choices):
    source = MASKED.replace("if not keep[i] { x[i] = -1 }", statement)
    source = source.replace("x[0] =", "unordered(x)[0] =")
    assert chosen(scheduled(source, GPU, N=1 << 20), "store_always") == choices


@pytest.mark.parametrize(
    ("arch", "condition", "is_scalar"),
    [(AVX2, "i % 2 == c", True), (AVX512, "i % 2 == c", False), (AVX2, "x[i] > i % 2 + c", False)],
)
def test_avx2_takes_stores_that_alternate_one_at_a_time(arch, condition, is_scalar):
    source = f"""kernel k(x: f64[N], mut y: f64[N], c: i64) {{
        elementwise i in N {{ if {condition} {{ unordered(y)[i] += x[i] }} }}
    }}"""
    assert (chosen(scheduled(source, arch, N=1 << 20), "width") == [1]) == is_scalar


def test_a_field_that_is_read_anyway_is_always_stored(device):
    source = """kernel k(mut v: f32[N, 2]) {
        elementwise i in N { for d in 2 { if v[i, d] < 0 { v[i, d] = v[i, 1 - d] } } }
    }"""
    assert chosen(scheduled(source, GPU, N=1 << 20), "store_always") == [True, True]
    v = np.random.default_rng(0).normal(size=(1001, 2)).astype("f4")
    expected = v.copy()
    for d in range(2):
        expected[:, d] = np.where(expected[:, d] < 0, expected[:, 1 - d], expected[:, d])
    klc.compile(source).k(v, device=device)
    np.testing.assert_array_equal(v, expected)


WIDE = MASKED.replace("f16", "f32")


@pytest.mark.parametrize(("arch", "is_whole"), [(AVX2, True), (AVX512, False), (GPU, False)])
def test_only_avx2_stores_wide_elements_whole(arch, is_whole):
    assert chosen(scheduled(WIDE, arch, N=1 << 20), "store_always") == [is_whole]


def test_a_vector_that_does_not_change_is_not_written_back():
    [launch] = planned(WIDE, AVX2, N=1 << 20).launches
    [whole] = (op for op in find(launch.body, lane.Write) if op.mask is None)
    assert any(op.then == (whole,) for op in find(launch.body, If))


def test_llvm_leaves_a_blend_whole():
    code = pipeline.emit(*example(WIDE, AVX2, N=1 << 20), "asm")
    assert "vblendvps" in code
    assert "vmovups\t%ymm" in code


def test_an_old_value_is_written_back_over_a_newer_one(device):
    source = """kernel k(mut x: f32[N], drop: bool[N], shift: i64) {
        elementwise i in N {
            let old = unordered(x)[i]
            unordered(x)[i + shift] = 7
            unordered(x)[i] = -1 if drop[i] else old
        }
    }"""
    x = np.arange(1001, dtype="f4")
    klc.compile(source).k(x, np.zeros(1001, bool), 0, device=device)
    np.testing.assert_array_equal(x, np.arange(1001))
