"""The benchmark suite against float64 NumPy, at awkward sizes and through awkward views."""

import math
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import klc

pytestmark = pytest.mark.devices_in_turn

erf = np.vectorize(math.erf, otypes=[np.float64])


@pytest.fixture(scope="module")
def suite():
    return klc.load(Path(__file__).parents[2] / "benchmarks" / "suite.kl")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def every_other(x):
    spaced = np.zeros(tuple(2 * extent for extent in x.shape), x.dtype)
    view = spaced[(slice(None, None, 2),) * x.ndim]
    view[...] = x
    return view


def reversed_in_memory(x):
    return np.flip(np.flip(x).copy())


def misaligned(x):
    view = np.zeros(x.size + 1, x.dtype)[1:].reshape(x.shape)
    view[...] = x
    return view


VIEWS = [every_other, reversed_in_memory, misaligned, np.asfortranarray]


def cdf(x):
    return 0.5 * (1 + erf(x / math.sqrt(2)))


def black_scholes(s, k, t):
    v = 0.3 * np.sqrt(t)
    d = (np.log(s / k) + 0.065 * t) / v
    return s * cdf(d) - k * np.exp(-0.02 * t) * cdf(d - v)


def stencil(x):
    return 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return e / e.sum(-1, keepdims=True)


def row_mean(x):
    return x.sum(-1, keepdims=True) / max(x.shape[-1], 1)


def layernorm(x, w, bias):
    centred = x - row_mean(x)
    return centred / np.sqrt(row_mean(centred**2) + 1e-5) * w + bias


def cross_entropy(logits, label):
    return -np.log(softmax(logits)[np.arange(len(label)), label.astype(int)])


def positive(n, offset):
    return np.abs(normal(3, n)[offset]) + np.float32(0.5)


# For each kernel: its arguments at length n, and its reference.
MAPS = {
    "saxpy": (lambda n: (1.5, normal(n), normal(2, n)[1]), lambda a, x, y: a * x + y),
    "bias_gelu": (lambda n: (normal(3, n), normal(n)), lambda x, b: (x + b) * cdf(x + b)),
    "swiglu": (lambda n: (normal(3, n), normal(4, n)[1:]), lambda a, g: a / (1 + np.exp(-a)) * g),
    "black_scholes": (lambda n: [positive(n, k) for k in range(3)], black_scholes),
    "stencil": (lambda n: (normal(5, n + 2),), stencil),
    "transposed": (lambda n: (normal(70 if n < 5000 else 2, n),), np.transpose),
}
ROWS = {
    "softmax": (lambda n: (normal(3, n),), softmax),
    "rmsnorm": (
        lambda n: (normal(3, n), normal(n)),
        lambda x, w: x / np.sqrt(row_mean(x * x) + 1e-6) * w,
    ),
    "layernorm": (lambda n: (normal(3, n), normal(n), normal(2, n)[1]), layernorm),
    "cross_entropy": (lambda n: (normal(3, n), np.array([0, n // 2, n - 1])), cross_entropy),
    "total": (lambda n: (np.abs(normal(3, n)),), np.sum),
    "column_sum": (lambda n: (np.abs(normal(n, 5 if n > 5000 else 70)),), lambda x: x.sum(0)),
    "running_sum": (lambda n: (np.abs(normal(n)),), np.cumsum),
    "histogram": (
        lambda n: ((normal(n) * 40 + 128).clip(0, 255).astype(np.uint8),),
        lambda x: np.bincount(x.astype(int), minlength=256),
    ),
}


def check(suite, device, name, n, view=np.asarray):
    make, reference = (MAPS | ROWS)[name]
    args = [view(arg) if isinstance(arg, np.ndarray) else arg for arg in make(n)]
    expected = reference(*(np.asarray(arg, np.float64) for arg in args))
    floor = 0 if name == "softmax" else 2e-6
    result = getattr(suite, name)(*args, device=device)
    np.testing.assert_allclose(result, expected, rtol=5e-6, atol=floor, err_msg=f"length {n}")
    assert result.shape == expected.shape


@pytest.mark.parametrize("name", MAPS)
def test_maps_at_any_size(suite, device, name):
    for n in 0, 1, 7, 1023, 70_001:
        check(suite, device, name, n)


@pytest.mark.parametrize("name", ROWS)
def test_rows_of_any_length(suite, device, name):
    for n in 0, 1, 31, 33, 4099, 200_003:
        if (name, n) == ("cross_entropy", 0):
            with pytest.raises(klc.KernelError):
                suite.cross_entropy(*ROWS[name][0](n), device=device)
        else:
            check(suite, device, name, n)


@pytest.mark.parametrize("name", MAPS | ROWS)
def test_views(suite, device, name):
    for view in VIEWS:
        check(suite, device, name, 1023, view)


def test_mandelbrot_counts_each_lane_alone(suite, device):
    for h, w in (0, 5), (1, 1), (7, 7), (40, 1023):
        f = np.float32
        cx = f(3) * np.arange(w, dtype=f) / f(w) - f(2)
        cy = (f(2) * np.arange(h, dtype=f) / f(max(h, 1)) - f(1))[:, None]
        x, y, steps = np.zeros((h, w), f), np.zeros((h, w), f), np.zeros((h, w), np.int32)
        for _ in range(30):
            on = x * x + y * y <= 4
            x, y = np.where(on, x * x - y * y + cx, x), np.where(on, 2 * x * y + cy, y)
            steps += on
        np.testing.assert_array_equal(suite.mandelbrot(h, w, 30, device=device), steps)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64])
def test_softmax_in_other_types(suite, device, dtype):
    for shape in (70, 64), (70, 100), (3, 4099), (66, 20_000):
        x = normal(*shape, dtype=dtype)
        info = ml_dtypes.finfo(dtype)
        np.testing.assert_allclose(
            suite.softmax(x, device=device).astype(np.float64),
            softmax(x.astype(np.float64)),
            rtol=float(info.eps) * (16 if dtype is np.float64 else 0.51),
            atol=float(info.smallest_subnormal),
        )


@pytest.mark.parametrize("name", ["softmax", "total", "running_sum", "column_sum"])
def test_neither_threads_nor_addresses_change_a_bit(suite, device, name):
    [x] = ROWS[name][0](200_003)
    kernel = getattr(suite, name)
    results = []
    for threads, view in (1, np.asarray), (5, misaligned):
        klc.set_num_threads(threads)
        results.append(kernel(view(x), device=device).tobytes())
    klc.set_num_threads(2)
    assert results[0] == results[1]
