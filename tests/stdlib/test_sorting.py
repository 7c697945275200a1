"""`sort`, `argsort`, `topk`, `searchsorted` and `compress`, against NumPy."""

import numpy as np
import pytest

import klc

KERNELS = klc.compile("""
    kernel best[T: any](x: T[M, N], k: i64) -> (values: T[M, k], positions: i64[M, k]) {
        (values, positions) = topk(x, k)
    }
    kernel in_groups(x: f64[B, M, N]) -> (y: f64[B, M, N]) {
        parallel b in B { y[b] = sort(x[b], axis = 0) }
    }
    kernel in_lanes[T: any](x: T[M, N]) -> (short: i64[M, 7], long: i64[M, N]) {
        elementwise i in M { short[i] = argsort(x[i, :7], descending = true) }
        elementwise i in M { long[i] = argsort(x[i]) }
    }
    kernel searches(table: f32[N], v: f32[K])
    -> (left: i64[K], right: i64[K], kept: f32[K], n: i64) {
        left = searchsorted(table, v)
        right = searchsorted(table, v, right = true)
        (kept, n) = compress(v > 0, v)
    }
""")


def awkward(*shape, dtype=np.float32):
    """Many ties, both zeros, both infinities and NaNs of both signs."""
    values = [*range(-20, 20), -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-40]
    return np.random.default_rng(0).choice(np.array(values, dtype), shape)


def descending_order(x):
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1]


@pytest.mark.parametrize(
    ("rows", "length", "k"),
    [(3, 150, 150), (3, 150, 17), (2, 2100, 40), (1, 2100, 2100), (2, 0, 0)],
)
def test_topk(rows, length, k, device):
    x = awkward(rows, length)
    values, positions = KERNELS.best(x, k, device=device)
    np.testing.assert_array_equal(positions, descending_order(x)[:, :k])
    assert values.tobytes() == np.take_along_axis(x, positions, -1).tobytes()


def test_topk_of_too_many_fails(device):
    with pytest.raises(klc.KernelError, match="cannot take 151 of 150"):
        KERNELS.best(awkward(3, 150), 151, device=device)
        klc.synchronize()


def test_sorting_columns_in_a_group(device):
    x = awkward(2, 67, 3, dtype=np.float64)
    assert KERNELS.in_groups(x, device=device).tobytes() == np.sort(x, 1, stable=True).tobytes()


def test_sorting_in_a_lane(device):
    x = np.random.default_rng(0).choice(np.uint32([0, 1, 1 << 31, 2**32 - 1]), (9, 35))
    short, long = KERNELS.in_lanes(x, device=device)
    np.testing.assert_array_equal(short, descending_order(x[:, :7]))
    np.testing.assert_array_equal(long, np.argsort(x, stable=True))


@pytest.mark.parametrize("length", [0, 37])
def test_searchsorted_and_compress(length, device):
    table, v = np.sort(awkward(length)), awkward(131)
    left, right, kept, count = KERNELS.searches(table, v, device=device)
    np.testing.assert_array_equal(left, np.searchsorted(table, v))
    np.testing.assert_array_equal(right, np.searchsorted(table, v, "right"))
    np.testing.assert_array_equal(kept, np.pad(v[v > 0], (0, 131 - count)))
