"""Records, function generics, optional tensors and complex numbers under `gradient`."""

import numpy as np
import pytest

import klc

SOURCE = """
type Real = f64
type Vec = Real[2]
struct Line { slope: Real, offset: Real }

fn at(line: Line, x: f64) { return line.slope * x + line.offset }
fn applied(f: fn(f64) -> f64, x: f64) { return f(x) }

kernel layer[fn ACT = tanh](x: Real[N], bias: Real[N] = None, w: Vec) -> (y: Real[N]) {
    let line = Line(w[0], w[1])
    fn inner(v: f64) { return at(line, v) }
    elementwise i in N { y[i] = ACT(applied(inner, x[i])) * (1 if bias is None else bias[i]) }
}

kernel outer(x: f64[N], w: f64[2]) -> (y: f64[N]) { y = layer[ACT = sin](x, w = w) }

kernel wave(re: f64[N], im: f64[N]) -> (y: f64[N]) {
    let z = complex(re, im)
    y = ((1 + 2j) * (exp(z) + log(z) + sqrt(z) + 1j / z)).re
}

kernel whole(x: f64[N], z: c128[N]) -> (y: f64[N]) { y = x * z.re }
"""
X, W, ONES = np.linspace(-1, 1, 5), np.array([0.5, 2.0]), np.ones(5)


@pytest.fixture(scope="module")
def module():
    return klc.compile(SOURCE)


def test_records_functions_and_optional_tensors(module):
    line = W[0] * X + W[1]
    given = module.layer.gradient()(ONES, X, X + 3, W)
    np.testing.assert_allclose(given.d_x, W[0] * (X + 3) / np.cosh(line) ** 2, rtol=1e-13)
    np.testing.assert_allclose(given.d_bias, np.tanh(line), rtol=1e-13)

    absent = module.layer.gradient()(ONES, X, None, W, ACT="sin")
    for got in absent, module.outer.gradient()(ONES, X, W):
        np.testing.assert_allclose(got.d_x, W[0] * np.cos(line), rtol=1e-13)
        np.testing.assert_allclose(got.d_w, [np.cos(line) @ X, np.cos(line).sum()], rtol=1e-13)
    assert not absent.d_bias.any()


def test_complex_functions_on_the_axes_and_diagonals(module):
    z = np.array([2, 0.7, 1j, -3j, 3 + 3j, -0.6 + 0.6j, -2 - 0.1j])
    slope = (1 + 2j) * (np.exp(z) + 1 / z + 0.5 / np.sqrt(z) - 1j / z**2)
    got = module.wave.gradient()(np.ones(7), z.real, z.imag)
    np.testing.assert_allclose(got.d_re - 1j * got.d_im, slope, rtol=1e-13)


def test_a_complex_parameter_is_refused(module):
    with pytest.raises(klc.CompileError, match="no gradient, since `z` is complex"):
        module.whole.gradient()
