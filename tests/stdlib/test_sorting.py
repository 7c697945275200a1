"""`sort`, `argsort`, `topk`, `searchsorted` and `compress`, against NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import klc

pytestmark = pytest.mark.devices_in_turn

KERNELS = klc.compile("""
    kernel best[T: any, const K](x: T[M, N]) -> (values: T[M, K], positions: i64[M, K]) {
        (values, positions) = topk(x, K)
    }
    kernel down[T: any](x: T[M, N]) -> (y: T[M, N]) { y = sort(x, descending = true) }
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


def assert_topk(x, k, device):
    values, positions = KERNELS.best(x, K=k, device=device)
    np.testing.assert_array_equal(positions, descending_order(x)[:, :k])
    assert values.tobytes() == np.take_along_axis(x, positions, -1).tobytes()


def assert_descending(x, device):
    expected = np.take_along_axis(x, descending_order(x.astype(np.longdouble)), -1)
    assert KERNELS.down(x, device=device).tobytes() == expected.tobytes()


def long_row(device):
    """Just too long for a network."""
    return 131_073 if device == "cpu" else 4097


@pytest.mark.huge("sim")
def test_sort_keeps_zeros_and_nans_in_order(device):
    for shape in (3, 1000), (1, long_row(device)):
        assert_descending(awkward(*shape), device)


@pytest.mark.huge
@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "f2", bfloat16, "f4", "f8"])
def test_sort_of_any_bits_at_every_size(dtype, device):
    for rows, length in (0, 5), (3, 0), (5, 1), (300, 17), (1, 4096), (2, long_row(device)):
        bits = np.random.default_rng(0).bytes(rows * length * np.dtype(dtype).itemsize)
        with np.errstate(invalid="ignore"):
            assert_descending(np.frombuffer(bits, dtype).reshape(rows, length), device)


@pytest.mark.huge("sim")
def test_topk_of_few_even_when_they_are_the_least_of_their_type(device):
    assert_topk(np.random.default_rng(0).choice(np.int32([-(2**31), 0, 7]), (3, 45)), 41, device)
    with pytest.raises(klc.KernelError, match="cannot take 41 of 40"):
        KERNELS.best(np.zeros((3, 40), np.int32), K=41, device=device)
        klc.synchronize()


@pytest.mark.huge("sim")
def test_topk_of_many_in_a_long_row(device):
    assert_topk(awkward(1, long_row(device)), 130, device)


@pytest.mark.huge
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("length", [0, 1, 33, 65, 1000, 2049])
def test_topk_at_every_size(dtype, length, device):
    for k in {0, min(length, 50), length}:
        assert_topk(awkward(3, length, dtype=dtype), k, device)


@pytest.mark.huge("sim")
def test_sorting_columns_in_a_group(device):
    x = awkward(2, 67, 2, dtype=np.float64)
    assert KERNELS.in_groups(x, device=device).tobytes() == np.sort(x, 1, stable=True).tobytes()


def test_sorting_in_a_lane(device):
    x = np.random.default_rng(0).choice(np.uint32([0, 1, 1 << 31, 2**32 - 1]), (9, 35))
    short, long = KERNELS.in_lanes(x, device=device)
    np.testing.assert_array_equal(short, descending_order(x[:, :7]))
    np.testing.assert_array_equal(long, np.argsort(x, stable=True))


@pytest.mark.parametrize(("dtype", "descending"), [("f4", False), ("f8", True), (bfloat16, True)])
def test_each_lane_sorts_a_short_row_with_or_without_zeros_and_nans(dtype, descending, device):
    source = f"""kernel k[T: float](x: T[M, 6]) -> (y: T[M, 6]) {{
        y = sort(x, descending = {str(descending).lower()})
    }}"""
    x = awkward(333, 6, dtype=dtype)
    wide = x.astype("f8")
    order = descending_order(wide) if descending else np.argsort(wide, stable=True)
    found = klc.compile(source).k(x, device=device)
    assert found.tobytes() == np.take_along_axis(x, order, -1).tobytes()


def test_searchsorted_and_compress(device):
    table, v = np.sort(awkward(37)), awkward(131)
    left, right, kept, count = KERNELS.searches(table, v, device=device)
    np.testing.assert_array_equal(left, np.searchsorted(table, v))
    np.testing.assert_array_equal(right, np.searchsorted(table, v, "right"))
    np.testing.assert_array_equal(kept, np.pad(v[v > 0], (0, 131 - count)))
