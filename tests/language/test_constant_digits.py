"""A `const` with no written type has the digits of whichever float it meets."""

import numpy as np

import klc

SOURCE = """
fn twiddle(k: i64, n: i64) { return cos(2 * pi * k / n) }

const ROOT2 = sqrt(2.0)
const ROOT4 = sqrt(ROOT2)
const WAVE = [twiddle(k, 7) for k in 7]
const PAIR = (log(10), 3)
const SINGLE: f32 = sqrt(2.0)
const CAST = f32(sqrt(2.0))

fn narrow(x: f32) -> f32 { return x }
const THROUGH = narrow(sqrt(2.0))

kernel met[T: f32 | f64](x: T, k: i64) -> (y: T[9], wave: T[7], stays: f32) {
    y = [
        x * ROOT2, x * ROOT4, x * (-ROOT2 / 2), x * (ROOT2 * k), x * PAIR.0, x * WAVE[k],
        x * SINGLE, x * CAST, x * THROUGH,
    ]
    wave = WAVE[::-1]
    var v = ROOT2
    stays = v
}
"""


def test_a_constant_has_the_digits_of_the_float_that_it_meets(device):
    met = klc.compile(SOURCE).met
    root, wave = np.sqrt(2), np.cos(2 * np.pi * np.arange(7) / 7)
    single = float(np.float32(root))
    expected = [root, np.sqrt(root), -root / 2, root * 3, np.log(10), wave[3], *[single] * 3]

    double = met(1.0, 3, T="f64", device=device)
    np.testing.assert_allclose(double.y, expected, rtol=1e-15)
    np.testing.assert_allclose(double.wave, wave[::-1], rtol=1e-14)
    assert double.stays == single

    narrow = met(1.0, 3, T="f32", device=device).y
    assert narrow[3] == np.float32(root) * np.float32(3)
    np.testing.assert_allclose(narrow, expected, rtol=3e-7)
