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

kernel whole[T: complex](x: real(T)[N], z: T[N], a: T) -> (y: T[N], total: T) {
    y = x * z * a
    total = sum(z * z)
}

kernel turn(z: c128[N]) -> (y: c128[N]) { y = z * 1j }

@gradient(of = turn)
kernel turn_back(d_y: c128[N], z: c128[N]) -> (d_z: c128[N]) { d_z = d_y * 3 + z }

kernel turned(z: c128[N]) -> (y: c128[N]) { y = turn(z) }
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


def test_complex_parameters_and_results(module, device):
    z, seed, a = X + 2j * X**2, X[::-1] - 1j, 3 - 1j
    got = module.whole.gradient(("x", "z", "a"))(seed, 2 + 1j, X, z, a, device=device)
    np.testing.assert_allclose(got.d_x, (seed * np.conj(z * a)).real)
    np.testing.assert_allclose(got.d_z, seed * np.conj(X * a) + (2 + 1j) * np.conj(2 * z))
    np.testing.assert_allclose(got.d_a, seed @ np.conj(X * z))


def test_a_complex_rule_is_followed_or_refused(module):
    np.testing.assert_array_equal(module.turn.gradient()(X * 1j, X + 0j), 3j * X + X)
    with pytest.raises(klc.CompileError, match="cannot serve a kernel that calls it"):
        module.turned.gradient()
