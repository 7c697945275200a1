"""Faults that random programs have found."""

import numpy as np
import pytest

import klc

PLANES_IN_A_ROW = """
kernel k(x: i32[M, N]) -> (planes: i32[M, N], total: i64[M]) {
    parallel r in M {
        total[r] = sum(x[r])
        elementwise i in N { planes[r, i] = plane_sum(x[r, i]) }
    }
}
"""


@pytest.mark.parametrize("shape", [(100, 1000), (3, 5000)])
def test_a_plane_stays_together_at_the_end_of_a_long_row(device, shape):
    planes, total = klc.compile(PLANES_IN_A_ROW).k(np.ones(shape, np.int32), device=device)
    last = shape[1] % 32
    assert (planes == [32] * (shape[1] - last) + [last] * last).all()
    assert (total == shape[1]).all()
