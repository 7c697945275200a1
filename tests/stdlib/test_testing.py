"""The assertions pass and fail where they should, and blame the line that called them."""

import numpy as np
import pytest

import klc

SOURCE = """\
from testing import assert_close, assert_equal
kernel equal(a: f64[M, N], b: f64[M, N]) { assert_equal(a, b) }
kernel close(a: f64, b: f64, atol: f64) { assert_close(a, b, atol = atol) }
"""
inf, nan = np.inf, np.nan


@pytest.fixture(scope="module")
def kernels():
    return klc.compile(SOURCE)


def failure(kernel, *arguments, device):
    try:
        kernel(*arguments, device=device)
        klc.synchronize()
    except klc.KernelError as error:
        return str(error)
    return None


def test_equal_looks_at_every_element(kernels, device):
    a = np.float64([[0, 1, nan], [inf, 4, 5]])
    assert failure(kernels.equal, a, a.copy(), device=device) is None
    for index in np.ndindex(a.shape):
        b = a.copy()
        b[index] = 7
        assert "assert_equal(a, b) }" in failure(kernels.equal, a, b, device=device)


@pytest.mark.parametrize(
    ("a", "b", "atol", "close"),
    [
        (1 + 0.9e-5, 1, 0, True),
        (1 + 1.1e-5, 1, 0, False),
        (1e-300, 0, 0, False),
        (0.5, 0, 0.5, True),
        (inf, inf, 0, True),
        (1, inf, 0, False),
        (-inf, inf, 0, False),
        (nan, nan, 0, True),
        (nan, 1, 1, False),
    ],
)
def test_close(kernels, a, b, atol, close, device):
    assert (failure(kernels.close, a, b, atol, device=device) is None) == close
