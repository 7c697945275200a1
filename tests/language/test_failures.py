"""Checks that wait for the run: each fails with its cause and line, and passes just inside."""

import functools

import numpy as np
import pytest

import klc

SOURCE = """\
from testing import assert_equal
const TAPS = [0.5, 0.25, 0.25]
fn copy(mut to: f32[N], x: f32[N]) { to = x }
fn halves(x: f32[2 * D]) -> f32 { return sum(x[:D] - x[D:]) }
kernel at_least_two(x: f32[N]) -> (s: f32) requires N >= 2 { s = x[1] }
kernel element(x: f32[N], k: i64) -> (s: f32) { s = x[k] }
kernel huge_subscript(x: f32[N], k: u64) -> (s: f32) { s = x[k] }
kernel inside_a_view(x: f32[N], k: i64) -> (s: f32) { s = x[1:3][k] }
kernel above_padding(x: f32[N], k: i64) -> (s: f32) { s = padded(x)[3:9][k] }
kernel lazy_element(x: f32[N], k: i64) -> (s: f32) { s = (x + 1)[k] }
kernel constant_list(x: f32[N], k: i64) -> (s: f32) { s = x[0] * TAPS[k] }
kernel gather(x: f32[N], k: i64) -> (y: f32[N]) { y = x[arange(N) + k] }
kernel store(x: f32[N], k: i64) -> (y: f32[N]) { elementwise i in N { y[i + k] = x[i] } }
kernel slice_end(x: f32[N], k: i64) -> (s: f32) { s = sum(x[:k]) }
kernel slice_order(x: f32[N], k: i64) -> (s: f32) { s = sum(x[2:k]) }
kernel slice_wraps(x: f32[N], k: i64) -> (s: f32) { s = sum(x[k : ~k + 2]) }
kernel slice_step(x: f32[N], k: i64) -> (s: f32) { s = sum(x[::k]) }
kernel narrow_bound(x: f32[N], k: i32) -> (s: f32) { s = sum(padded(x)[k : k + 4]) }
kernel range_step(x: f32[N], k: i64) -> (s: f32) { for i in 0..N step k { s += x[i] } }
kernel extent(x: f32[N], k: i64) -> (s: f32) { s = x[0] + sum(arange(k)) }
kernel clamp_nothing(x: f32[N], k: i64) -> (s: f32) { s = clamped(x[:k])[2] }
kernel visit(x: f32[N], k: i64) -> (s: f32) { elementwise i in 1 { sweep j in x at k { s += 1 } } }
kernel overlap(x: f32[N], k: i64) -> (y: f32[2, N]) { y = x; copy(y[0], y[k]) }
kernel odd_extent(x: f32[N], k: i64) -> (s: f32) { s = halves(x[:k]) }
kernel requirement(x: f32[N], k: i64) -> (s: f32) { s = at_least_two(x[:k]) }
kernel wraps_past(x: f32[N], k: u32) -> (s: f32) requires k - 1 < N { s = x[k - 1] }
kernel wraps_shape(x: f32[N], k: u32) -> (y: f32[(k - 2) // 2 + 5]) { y = 1 }
kernel wraps_inside(x: f32[N], k: i64) -> (y: f32[k * k // k // 2 ** 31]) { y = 1 }
kernel pitch(mut x: f32[N], k: i64) requires k > 0 { elementwise i in 5 { padded(x)[i * k] = 1 } }
kernel leap(x: f32[N], k: i64) -> (y: f32[N]) { elementwise i in k { padded(y)[i << 62] = x[0] } }
kernel assertion(x: f32[N], k: i64) { assert k < N, "k is {too} large" }
kernel library(x: f32[N], k: i64) { assert_equal(x, k) }
"""

CASES = [
    ("element", 3, 4, "[4]"),
    ("element", 0, -1, "[-1]"),
    ("huge_subscript", 3, 2**64 - 1, "`x`"),
    ("inside_a_view", 1, 2, "`x[1:3]`"),
    ("above_padding", 5, 6, "[6]"),
    ("lazy_element", 3, 4, "`x + 1`"),
    ("constant_list", 2, 3, "`TAPS`"),
    ("gather", 0, 1, "[4]"),
    ("store", 0, 1, "`y`"),
    ("slice_end", 4, 5, "[4]"),
    ("slice_order", 2, 1, "the slice 2:1 ends before it starts"),
    ("slice_wraps", 0, 2**63 - 1, "ends before it starts"),
    ("slice_step", 1, 0, "step is 0"),
    ("narrow_bound", 2**31 - 5, 2**31 - 4, "`k + 4` overflows `i32`"),
    ("range_step", -1, 0, "step of this range is 0"),
    ("extent", 0, -1, "extent -1"),
    ("clamp_nothing", 1, 0, "[0]"),
    ("visit", 3, 4, "no visit 4"),
    ("overlap", 1, 0, "share memory"),
    ("odd_extent", 2, 3, "`2 * D`, not 3"),
    ("requirement", 2, 1, "requires `N >= 2`"),
    ("wraps_past", 1, 0, "[4294967295]"),
    ("wraps_shape", 2, 0, "overflows `u32`"),
    ("wraps_inside", 2**31, 2**33, "overflows `i64`"),
    ("pitch", 2**60, 2**62, "could overflow"),
    ("leap", 2, 5, "could overflow"),
    ("assertion", 3, 4, "k is {too} large"),
    ("library", 1, 2, "not equal"),
]


@functools.cache
def kernels():
    return klc.compile(SOURCE)


@pytest.mark.parametrize(("name", "good", "bad", "cause"), CASES)
def test_fails_just_outside(name, good, bad, cause, device):
    kernel, x = getattr(kernels(), name), np.ones(4, np.float32)
    kernel(x, good, device=device)
    with pytest.raises(klc.KernelError) as caught:
        kernel(x, bad, device=device)
        klc.synchronize()
    line = 1 + SOURCE[: SOURCE.index(f"kernel {name}(")].count("\n")
    assert cause in str(caught.value)
    assert f"<source>:{line}:" in str(caught.value)
