"""Rewrites that must not cost a bit, and sums that must not drift."""

import numpy as np
import pytest

import klc

pytestmark = pytest.mark.devices_in_turn

KERNELS = """
kernel divide[T: f32 | f64](x: T[M, N], d: T[M]) -> (y: T[M, N]) { y = x / d[:, None] }
kernel sum_rows(x: f32[M, N]) -> (y: f32[M]) { y = sum(x, axis = 1) }
kernel sum_columns(x: f32[M, N]) -> (y: f32[N]) { y = sum(x, axis = 0) }
kernel sum_in_a_lane(x: f32[M, N]) -> (y: f32[M]) { elementwise i in M simd 2 { y[i] = sum(x[i]) } }
"""


@pytest.fixture(scope="module")
def kernels():
    return klc.compile(KERNELS)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dividing_by_a_shared_value_rounds_correctly(kernels, device, dtype):
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    special = [0, -0.0, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    spread = np.exp2(rng.uniform(info.minexp, info.maxexp - 1, 60))
    d = np.array([*special, *spread, 2 - info.eps, 1 + info.eps, *rng.normal(size=150)], dtype)
    with np.errstate(all="ignore"):
        # Quotients next to a tie between two floats are the hard ones.
        ties = 1 + (rng.integers(0, 1 << info.nmant, 512).astype(np.longdouble) + 0.5) * info.eps
        hard = (ties * d[:, None]).astype(dtype)
        others = np.array([*special, *spread, *[0, -0.0] * 30, *rng.normal(size=385)], dtype)
        x = np.hstack([hard, np.tile(others, (len(d), 1))])
        expected = x / d[:, None]
    result = kernels.divide(x, d, device=device)
    np.testing.assert_array_equal(result, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(result[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("sum_rows", (9, 200_000)), ("sum_columns", (30_000, 70)), ("sum_in_a_lane", (2, 20_000))],
)
def test_long_sums_do_not_drift(kernels, device, name, shape):
    tenth = np.float32(0.1)
    result = getattr(kernels, name)(np.full(shape, tenth), device=device)
    np.testing.assert_allclose(result, max(shape) * float(tenth), rtol=1e-6)


ROW_SUMS = {
    "for": "for j in N { y += x[i, j] }",
    "while": "var j = 0; while j < N { y += x[i, j]; j += 1 }",
    "two loops": "for j in N // 100 { for k in 100 { y += x[i, 100 * j + k] } }",
    "unrolled": "for j in N // 50 { for k in 50 { y += x[i, 50 * j + k] } }",
    "sums in a loop": "for j in N // 2 { y += sum(x[i, 2 * j : 2 * j + 2]) }",
}


@pytest.mark.parametrize("loop", ["elementwise", "parallel"])
@pytest.mark.parametrize("body", ROW_SUMS.values(), ids=ROW_SUMS)
def test_a_reduction_in_a_serial_loop_does_not_drift(device, loop, body):
    length = 1000 if device == "sim" else 2_000_000
    kernel = klc.compile(f"kernel k(x: f32[M, N]) -> (y: f32) {{ {loop} i in M {{ {body} }} }}").k
    x = np.broadcast_to(np.float32(0.1), (2, length))
    np.testing.assert_allclose(kernel(x, device=device), x.size * float(x[0, 0]), rtol=1e-6)


@pytest.mark.parametrize(
    "body",
    [
        "parallel i in M { for j in N { y += x[i, j] } }",
        "parallel i in M { var t = zeros(f32, 3); elementwise j in N { t += x[i, j] }; y += t }",
    ],
)
def test_a_reduction_into_a_tensor_does_not_drift(device, body):
    length = 300 if device == "sim" else 200_000
    kernel = klc.compile(f"kernel k(x: f32[M, N, 3]) -> (y: f32[3]) {{ {body} }}").k
    x = np.full((2, length, 3), np.float32(0.1))
    np.testing.assert_allclose(kernel(x, device=device), x.sum((0, 1), np.float64), rtol=1e-6)
    x[1, 7] = np.inf, -np.inf, np.nan
    np.testing.assert_equal(kernel(x, device=device), x[1, 7])


def test_a_serial_sum_keeps_its_order(device):
    body = "elementwise i in M { var s = 0.0; for j in N { s += x[i, j] }; y[i] = s }"
    kernel = klc.compile(f"kernel k(x: f32[M, N]) -> (y: f32[M]) {{ {body} }}").k
    x = np.full((2, 1000), np.float32(0.1))
    np.testing.assert_equal(kernel(x, device=device), x.cumsum(1)[:, -1])
