"""The gradients of the tensor functions, of `linalg` and of indexed reductions, by differences."""

import numpy as np
import pytest

import klc

BODIES = {
    "moves": """
        y = roll(x, 1) * flip(x) + tril(x.T) + wrapped(x)[-1:N - 1, 2:N + 2] + outer(x[0], x[-1])
        y += concat((x[1:], x[:1])) * max(x, axis = 1, keepdims = true) + max(x, -x, x * x)
        y[0] += x[[0, 0, 2], [1, 1, 2]][0] * linspace(x[0, 0], x[1, 1], N)
    """,
    "sorting": """
        y = sort(x, axis = 0) * x
        y[:, :2] += topk(x, 2).0
        y[0] += compress(x[1] > 0, x[2]).0
    """,
    "loops": """
        elementwise (i, j) in (N, N) { y[0, j] += x[i, j] * x[j, i] }
        elementwise (i, j) in (N, i + 1) { y[i, j] += x[j, i] }
        parallel (i, j) in (N, N) { y[j, :] += x[i, j] * x[i, :] }
    """,
    "linalg": """
        y = linalg.inv(x) * linalg.det(x) + linalg.cholesky(x @ x.T) / linalg.norm(x)
    """,
}


@pytest.mark.parametrize(
    "name",
    [
        "loops",
        *(pytest.param(each, marks=pytest.mark.huge) for each in ("moves", "sorting", "linalg")),
    ],
)
def test_against_central_differences(name):
    body = BODIES[name]
    forward = klc.compile(f"import linalg\nkernel f(x: f64[N, N]) -> (y: f64[N, N]) {{{body}}}").f
    x, d_y, direction = np.random.default_rng(0).standard_normal((3, 5, 5))
    change = (forward(x + 1e-6 * direction) - forward(x - 1e-6 * direction)) / 2e-6
    slope = (forward.gradient()(d_y, x) * direction).sum()
    assert slope == pytest.approx((change * d_y).sum(), rel=1e-6)
