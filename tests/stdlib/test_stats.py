"""`stats`, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import klc
from klc.stdlib import stats

pytestmark = pytest.mark.devices_in_turn


@pytest.mark.parametrize("ddof", [0, 1])
def test_variance_survives_a_large_mean(ddof, device):
    x = np.random.default_rng(0).standard_normal((3, 101), np.float32) + 1000
    expected = x.astype(np.float64).var(axis=-1, ddof=ddof)
    np.testing.assert_allclose(stats.variance(x, ddof, device=device), expected, rtol=1e-5)


def test_std_takes_its_root_before_it_rounds(device):
    x = (np.random.default_rng(0).standard_normal((3, 101)) * 1000).astype(np.float16)
    expected = x.astype(np.float64).std(axis=-1, ddof=1)
    np.testing.assert_allclose(stats.std(x, 1, device=device), expected, rtol=2**-11)


def test_variance_sees_a_spread_of_one_last_place(device):
    x = np.full((2, 768), 98765.4, np.float32)
    x[1, ::2] += 2**-7
    assert stats.variance(x, device=device).tolist() == [0, 2**-16]


def test_variance_of_too_few_is_nan(device):
    assert np.isnan(stats.variance(np.ones((2, 1), np.float32), 1, device=device)).all()
    assert np.isnan(stats.variance(np.ones((2, 0), np.float32), device=device)).all()


def test_logsumexp(device):
    inf, nan = np.inf, np.nan
    x = np.float32([[0, 1, 2], [1e4, 1e4, -inf], [-inf] * 3, [inf, 0, 1], [nan, 0, 1]])
    expected = [np.log(1 + np.e + np.e**2), 1e4 + np.log(2), -inf, inf, nan]
    np.testing.assert_allclose(stats.logsumexp(x, device=device), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
@pytest.mark.parametrize(
    ("bins", "low", "high"), [(8, 0.1, 0.9), (10, 0, 1), (7, -2.1, 2.8), (1, -1, 1)]
)
def test_histogram_agrees_with_numpy_even_on_edges(dtype, bins, low, high, device):
    scattered = np.random.default_rng(0).uniform(-3, 3, 300)
    x = np.concatenate([scattered, np.arange(-30, 31) / 10, np.linspace(low, high, bins + 1)])
    x = x.astype(dtype)
    expected, _ = np.histogram(x, bins, (low, high))
    np.testing.assert_array_equal(stats.histogram(x, bins, low, high, device=device), expected)


def test_histogram_rounds_its_edges_to_bf16_too(device):
    x = (np.arange(1, 10) / 10).astype(ml_dtypes.bfloat16)
    assert stats.histogram(x, 8, 0.1, 0.9, device=device).tolist() == [1, 1, 1, 1, 1, 1, 1, 2]


def test_histogram_takes_edges_that_the_type_cannot_hold(device):
    x = np.float16([1500, 1501, np.inf, -np.inf] * 20)
    assert stats.histogram(x, 8, 1500, 1502, device=device).tolist() == [20, 0, 0, 0] * 2
    assert stats.histogram(x, 2, -1e6, 1e6, device=device).tolist() == [0, 40]


def test_histogram_skips_what_is_not_finite(device):
    x = np.float32([np.nan, np.inf, -np.inf, 0.75] * 20)
    assert stats.histogram(x, 2, 0, 1, device=device).tolist() == [0, 20]


def test_histogram_refuses_an_empty_range(device):
    with pytest.raises(klc.KernelError, match="low under high"):
        stats.histogram(np.zeros(80, np.float32), 2, 1, 1, device=device)
        klc.synchronize()
