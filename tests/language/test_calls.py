"""What shows only with real arguments: sizes that the compiler cannot see, and printed text."""

import functools

import numpy as np
import pytest

import klc

SOURCE = """
kernel narrow_extents(x: i32[n], n: i32, m: u8) -> (y: i32[n + m], z: i32[min(n, 3), n % m]) {
    y[:n] = x
    y += zeros(i32, n + m) + 1
    z = 2
}

kernel interior(x: f32[M, N]) -> (y: f32[M, N], count: i64) {
    elementwise (i, j) in (1..M - 1, 1..N - 1) {
        y[i, j] = x[i - 1, j + 1]
        count += 1
    }
}

kernel steps(x: f32[N]) -> (s: f32) {
    s = sum([x[i] - x[i - 1] for i in 1..N])
}

kernel rows(x: f32[M, N]) -> (y: f32[M, N]) {
    elementwise i in M {
        y[i] = cumsum(x[i], reverse = true) + max(x[i])
    }
}

kernel product(a: f32[M, K], b: f32[K, N]) -> (c: f32[M, N]) {
    c = a @ b
}

kernel narrow_total(x: f16[N]) -> (s: f16) {
    elementwise i in N { s += x[i] }
}

kernel tenth[const BY = 0.1, const NEGATE = false](x: f64[N]) -> (y: f64[N]) {
    y = x * (BY * 3) * (-1 if NEGATE else 1)
}

fn noisy(k: i64) -> i64 {
    print("at", k)
    return k
}

kernel show(x: i32[M, N]) {
    print("{x} %d:", x, (M, true), f32)
    let once = [noisy(k) for k in 1]
    print(once + once, x[:0])
}
"""


@functools.cache
def kernels():
    return klc.compile(SOURCE)


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_narrow_integers_in_shapes(device):
    y, z = kernels().narrow_extents(np.arange(5, dtype=np.int32), 5, 3, device=device)
    assert y.tolist() == [1, 2, 3, 4, 5, 1, 1, 1]
    assert z.tolist() == [[2, 2]] * 3


@pytest.mark.parametrize("shape", [(0, 0), (1, 1), (1, 9), (4, 5)])
def test_a_backward_range_is_empty(shape, device):
    x = counting(*shape)
    expected = np.zeros_like(x)
    expected[1:-1, 1:-1] = x[:-2, 2:]
    y, count = kernels().interior(x, device=device)
    assert np.array_equal(y, expected)
    assert count == x[1:-1, 1:-1].size
    assert kernels().steps(x.ravel(), device=device) == np.diff(x.ravel()).sum()


def test_one_lane_scans_a_row_of_any_length(device):
    x = counting(5, 37)
    expected = np.cumsum(x[:, ::-1], axis=1)[:, ::-1] + x.max(axis=1, keepdims=True)
    assert np.array_equal(kernels().rows(x, device=device), expected)


@pytest.mark.parametrize("inner", [0, 7])
def test_matrix_product(inner, device):
    a, b = counting(5, inner), counting(inner, 19)
    assert np.array_equal(kernels().product(a, b, device=device), a @ b)


def test_a_narrow_result_accumulates_wide(device):
    assert kernels().narrow_total(np.ones(5000, np.float16), device=device) == 5000


def test_const_generics_keep_their_precision():
    x = np.ones(1)
    assert kernels().tenth(x)[0] == 0.3
    assert kernels().tenth(x, BY=2, NEGATE=True)[0] == -6


def test_print(device, capfd):
    kernels().show(np.array([[1, 2], [3, 4]], np.int32), device=device)
    klc.synchronize()
    assert capfd.readouterr().out == "{x} %d: [[1, 2], [3, 4]] (2, true) f32\nat 0\n[0] []\n"
