"""`linalg` in a lane and in a group, against NumPy."""

import numpy as np
import pytest

import klc

TEXT = """
    from linalg import cholesky, cross, det, dot, inv, norm, solve

    kernel f(a: f64[B, {n}, {n}]) -> (
        d: f64[B], inverse: f64[B, {n}, {n}], x: f64[B, {n}], l: f64[B, {n}, {n}], rest: f64[B, 3]
    ) {{
        {loop} b in B {{
            let m = a[b]
            d[b] = det(m)
            inverse[b] = inv(m)
            x[b] = solve(m, m[0])
            l[b] = cholesky(m @ m.T)
            rest[b] = cross(m[0, :3], m[1, :3]) * dot(m[0], m[1]) / norm(m)
        }}
    }}
"""


@pytest.mark.parametrize(
    ("loop", "extent", "n"),
    [("elementwise", 3, 3), pytest.param("parallel", "N", 9, marks=pytest.mark.huge)],
)
def test_against_numpy(loop, extent, n, device):
    a = np.random.default_rng(0).standard_normal((5, n, n))
    a[:, 0, 0] = 0  # Nothing works without pivoting.
    a[4, :, 1] = 0
    got = klc.compile(TEXT.format(loop=loop, n=extent)).f(a, device=device)
    assert got[0][4] == 0
    assert not np.isfinite(got[1][4]).all()
    a = a[:4]
    scale = np.vecdot(a[:, 0], a[:, 1]) / np.linalg.norm(a, axis=(1, 2))
    expected = (
        np.linalg.det(a),
        np.linalg.inv(a),
        np.linalg.solve(a, a[:, 0, :, None])[..., 0],
        np.linalg.cholesky(a @ a.mT),
        np.cross(a[:, 0, :3], a[:, 1, :3]) * scale[:, None],
    )
    for result, wanted in zip(got, expected, strict=True):
        np.testing.assert_allclose(result[:4], wanted, rtol=1e-9, atol=1e-11)
