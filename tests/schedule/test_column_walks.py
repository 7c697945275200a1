"""A CPU walks down columns in bands, and gets the bits of the plain walk."""

import numpy as np
import pytest
from schedule.examples import AVX2, GPU, chosen, compiled_with, preferring, scheduled

import klc

THERE_AND_BACK = """
kernel k(x: f32[B, T, D], pick: i32[B, D]) -> (y: f32[B, T, D], last: f32[B, D]) {
    elementwise (b, d) in (B, D) {
        let rate = x[b, pick[b, d], d]
        var (h, is_odd) = (rate, false)
        for t in T {
            h = 0.5 * h + rate * x[b, t, d]
            is_odd = is_odd != (h > 0)
            y[b, t, d] = h
        }
        let turn = y[b, 0, d] - h
        for s in T - 1 { y[b, T - 2 - s, d] += turn * y[b, T - 1 - s, d] / 64 }
        last[b, d] = turn if is_odd else h
    }
}"""


def there_and_back(x, pick):
    rate = np.take_along_axis(x, pick[:, None], 1)[:, 0]
    y, h, is_odd = np.empty_like(x), rate, False
    for t in range(x.shape[1]):
        y[:, t] = h = h / 2 + rate * x[:, t]
        is_odd ^= h > 0
    turn = y[:, 0] - h
    for t in reversed(range(x.shape[1] - 1)):
        y[:, t] += turn * y[:, t + 1] / 64
    return y, np.where(is_odd, turn, h)


def drawn(batches, length, width):
    rng = np.random.default_rng(width)
    x = rng.standard_normal((batches, length, width), np.float32)
    return x, rng.integers(length, size=(batches, width), dtype=np.int32)


@pytest.mark.parametrize("shape", [(1, 67, 333), (9, 131, 5)])
def test_what_lanes_carry_survives_between_bands(shape):
    arguments = drawn(*shape)
    with compiled_with(preferring(walk_in_bands=True), THERE_AND_BACK) as kernels:
        for found, expected in zip(kernels.k(*arguments), there_and_back(*arguments), strict=True):
            np.testing.assert_array_equal(found, expected)


def test_a_check_that_fails_before_the_walk_stops_it():
    x, pick = drawn(1, 67, 333)
    pick[0, 200] = 1 << 30
    with pytest.raises(klc.KernelError, match="1073741824"):
        klc.compile(THERE_AND_BACK).k(x, pick)


def test_a_scan_down_columns():
    x = np.random.default_rng(0).integers(-99, 99, (2, 203, 2100))
    source = "kernel k(x: i64[B, T, D]) -> (y: i64[B, T, D]) { y = cumsum(x, axis = 1) }"
    np.testing.assert_array_equal(klc.compile(source).k(x), x.cumsum(1))


@pytest.mark.parametrize(
    ("arch", "length", "width", "expected"),
    [
        (AVX2, 500, 1000, [True]),
        (AVX2, 500, 16, [False]),
        (AVX2, 9, 1000, []),
        (GPU, 500, 1000, []),
    ],
)
def test_only_long_walks_across_long_rows_go_in_bands(arch, length, width, expected):
    schedule = scheduled(THERE_AND_BACK, arch, B=8, T=length, D=width)
    assert chosen(schedule, "walk_in_bands") == expected
