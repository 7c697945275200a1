"""Loops written one element at a time are shared out, as far as no bit can change."""

import itertools

import numpy as np
import pytest
from schedule.examples import AVX2, GPU, chosen, scheduled

import klc
from klc.lang.ir.ops import Accumulate
from klc.lang.ir.traverse import find

pytestmark = pytest.mark.devices_in_turn

TALLIES = """kernel k(x: f32[N]) -> (peak: f32, count: i64, bits: i32, any_nan: bool) {
    var (m, n, b, found) = (f32(-inf), 0, i32(0), false)
    for j in N {
        if j % 7 != 3 { m = max(x[j], m) }
        if x[j] > 0 { n += j }
        b ^= bitcast(i32, x[j])
        found |= x[j] != x[j]
    }
    (peak, count, bits, any_nan) = (m, n, b, found)
}"""

BY_HAND = """kernel k(x: f32[M, N]) -> (y: f32[M, N]) {
    parallel i in M {
        var (m, s) = (f32(-inf), f32(0))
        for j in N { m = max(m, x[i, j]) }
        for j in N { s += sqrt(m - x[i, j]) / 3 }
        for j in N { y[i, j] = x[i, j] / s }
    }
}"""


def regroups(source, **extents):
    return bool(find(scheduled(source, AVX2, **extents).kernel.body, Accumulate))


@pytest.mark.parametrize("length", [0, 5, 2051])
def test_extremes_and_integers_are_folded_in_any_order(device, length):
    x, j = np.random.default_rng(0).standard_normal(length, np.float32), np.arange(length)
    x[3::7] = np.nan
    expected = (
        x[j % 7 != 3].max(initial=-np.inf),
        j[x > 0].sum(),
        np.bitwise_xor.reduce(x.view("i4")),
        length > 3,
    )
    assert tuple(klc.compile(TALLIES).k(x, device=device)) == expected
    assert regroups(TALLIES, N=1 << 20)


@pytest.mark.parametrize(
    "step",
    [
        "s += x[j]",
        "n = n * 3 + i64(x[j])",
        "n += n",
        "n += i64(x[j])\n n *= j",
        "n += i64(x[j])\n y[j] = f32(n)",
        "if n < 9 { n += i64(x[j]) }",
        "let old = n\n n += i64(x[j])\n n = old + j",
    ],
)
def test_a_loop_whose_order_shows_keeps_it(step):
    source = f"""kernel k(x: f32[N]) -> (y: f32[N], total: f32) {{
        var (s, n) = (f32(0), 1)
        for j in N {{ {step} }}
        total = s + f32(n)
    }}"""
    assert not regroups(source, N=1 << 20)


def test_a_group_shares_out_the_terms_of_a_sum_and_adds_them_in_order(device):
    x = np.random.default_rng(0).standard_normal((3, 1100), np.float32)
    totals = np.cumsum(np.sqrt(x.max(1, keepdims=True) - x) / 3, axis=1)[:, -1:]
    np.testing.assert_array_equal(klc.compile(BY_HAND).k(x, device=device), x / totals)


@pytest.mark.parametrize("arch", [AVX2, GPU])
def test_long_sums_of_costly_terms_are_staged(arch):
    assert chosen(scheduled(BY_HAND, arch, M=3, N=1100), "stage_terms") == [True]


DECAY = """kernel k(x: f32[T, D]) -> (y: f32[T, D]) {
    var h = zeros(f32, D)
    for t in T {
        h = 0.9 * h + x[t]
        y[t] = h
    }
}"""


def test_few_long_recurrences_have_their_loads_staged(device):
    x = np.random.default_rng(0).standard_normal((601, 37), np.float32)
    expected = [*itertools.accumulate(x, lambda h, row: np.float32(0.9) * h + row)]
    np.testing.assert_array_equal(klc.compile(DECAY).k(x, device=device), expected)
    assert chosen(scheduled(DECAY, GPU, T=601, D=37), "stage_terms")[0]


def test_one_warp_runs_a_long_chain():
    assert chosen(scheduled(BY_HAND, GPU, M=8192, N=8192), "threads") == [32]


def test_a_triangular_loop_is_known_to_be_as_short_as_its_square():
    source = """kernel k(x: f64[B, N, N]) -> (y: f64[B, N]) {
        parallel b in B {
            for j in N { y[b, j] = x[b, j, :j] @ y[b, :j] + 1 }
        }
    }"""
    for length, is_long in (48, False), (1 << 13, True):
        schedule = scheduled(source, AVX2, B=64, N=length)
        loops = [each for layout in schedule.layouts.values() for each in layout.loops.values()]
        assert any(each.is_compensated for each in loops) == bool(schedule.polled) == is_long


def test_threads_share_the_small_state_of_a_few_long_recurrences(device):
    source = """kernel k(x: f32[B, L], a: f32[B, 16]) -> (y: f32[B, L]) {
        elementwise b in B {
            var h = zeros(f32, 16)
            for t in L {
                h = min(a[b] * h + x[b, t], 9)
                y[b, t] = sum(h)
            }
        }
    }"""
    numbers = np.random.default_rng(0)
    x, a = (numbers.integers(0, 2, shape).astype("f4") for shape in ((5, 300), (5, 16)))
    states = itertools.accumulate(
        x.T, lambda h, step: np.minimum(a * h + step[:, None], 9), initial=0 * a
    )
    expected = np.stack([*states][1:], 1).sum(2)
    np.testing.assert_array_equal(klc.compile(source).k(x, a, device=device), expected)
    assert chosen(scheduled(source, GPU, B=5, L=300), "mapping") == ["groups"]
