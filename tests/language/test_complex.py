"""Complex numbers, against NumPy."""

import numpy as np
import pytest
from native.calling import python_frames

import klc

SOURCE = """
from testing import assert_close, assert_equal

const ROOTS = [exp(2j * pi * k / 8) for k in 8]

kernel functions[T: complex](a: T[N], b: T[N]) -> (y: T[9, N], r: real(T)[2, N]) {
    elementwise i in N {
        let (z, w) = (a[i], b[i])
        (y[0, i], y[1, i], y[2, i]) = (z * w - 0.5j + conj(-z), z / w, sqrt(z))
        (y[3, i], y[4, i], y[5, i], y[6, i]) = (exp(z), log(z), sin(z), cos(z))
        (y[7, i], y[8, i], r[0, i], r[1, i]) = (z ** w, z ** 3, abs(z), angle(z))
    }
}

kernel tensors(a: c128[M, N], x: f64[N]) -> (
    rows: c128[M], product: c128, running: c128[M, N], gram: c128[M, M], columns: c128[N],
    picked: c128[N], total: c128,
) {
    rows = mean(a * x, axis = 1)
    product = prod(a[0])
    running = cumsum(a)
    gram = a @ conj(transpose(a))
    parallel m in M { columns += a[m] }
    elementwise (m, n) in (M, N) { total -= a[m, n] }
    picked = where(a[0] == a[1], ROOTS[1], padded(a[1], 1j)[arange(N) + 1]) + complex(x, a[0].im)
}

kernel axpy[T: f32 | c64](x: T[*B], mut y: T[*B], alpha: T, beta: c64 = 1 - 2j) {
    y += alpha * x + beta.im
}

struct Phasor { z: c64, steps: i32 }

test "scalars" {
    var p = Phasor(1, 0)
    while p.z.re > -1 { p = Phasor(p.z * 1j, p.steps + 1) }
    assert p == Phasor(-1, 2)
    assert (1 + 2j) * (3 - 1j) / 5 == 1 + 1j and (2j).im == 2 and bool(1j) and not bool(c64(0))
    assert_equal([1, 2j][p.steps - 1] ** -1, -0.5j)
    assert_close(ROOTS[2] * f64(1), 1j, rtol = 1e-15)
    print(p.z, [0.5, 2j])
}
"""


@pytest.fixture(scope="module")
def module():
    return klc.compile(SOURCE)


def draw(shape, dtype, seed=0):
    parts = np.random.default_rng(seed).standard_normal((2, *np.atleast_1d(shape)))
    return (parts[0] + 1j * parts[1]).astype(dtype)


def errors(got, exact):
    """Relative to the magnitude, in units of the type's epsilon."""
    return np.abs(got - exact) / np.abs(exact) / np.finfo(got.dtype).eps


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_functions_agree_with_numpy(module, device, dtype):
    if device == "sim" and dtype is np.complex128:
        pytest.skip("slow, and scheduled as c64 is")
    a, b = draw(301, dtype), draw(301, dtype, 1)
    a[:3] = 1 + 1e-5j, -4, complex(-4, -0.0)
    y, r = module.functions(a, b, device=device)
    z, w = a.astype(np.clongdouble), b.astype(np.clongdouble)
    np.testing.assert_allclose(y[0], z * w - 0.5j - z.conj(), atol=16 * np.finfo(dtype).eps)
    exact = [z / w, np.sqrt(z), np.exp(z), np.log(z), np.sin(z), np.cos(z)]
    assert errors(y[1:7], np.array(exact)).max() < 3
    assert errors(y[7:], np.array([z**w, z**3])).max() < 16
    assert errors(r, np.array([abs(z), np.angle(z)])).max() < 2


def test_nothing_overflows_needlessly(module, device):
    big, tiny = np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal
    a = np.array([big + big * 1j, big / 2 + big / 2 * 1j, tiny * 1j, 89 + 0.8j, 0, 1], np.complex64)
    b = np.array([big - big * 1j, 1 + 1j, tiny, 1, 2, 0], np.complex64)
    y, r = module.functions(np.resize(a, 301), np.resize(b, 301), device=device)
    z = a.astype(np.complex128)
    np.testing.assert_allclose(y[1, :5], z[:5] / b[:5], rtol=1e-6)
    np.testing.assert_allclose(y[2, :6], np.sqrt(z), rtol=1e-6)
    np.testing.assert_allclose(y[3, 3], np.exp(z[3]), rtol=1e-6)
    np.testing.assert_allclose(y[4, :4], np.log(z[:4]), rtol=1e-6)
    np.testing.assert_allclose(r[0, 1:6], abs(z[1:]), rtol=1e-6)
    assert (y[1, 5].real, y[4, 4], y[7, 4], y[7, 5]) == (np.inf, -np.inf, 0, 1)


def test_reductions_products_and_views(module, device):
    a, x = draw((19, 6), np.complex128).T[::2], np.linspace(1, 2, 19)
    a[1, 4] = a[0, 4]
    got = module.tensors(a, x, device=device)
    moved = np.where(a[0] == a[1], np.exp(0.25j * np.pi), np.append(a[1, 1:], 1j))
    expected = (
        *((a * x).mean(axis=1), a[0].prod(), a.cumsum(axis=1), a @ a.conj().T, a.sum(axis=0)),
        *(moved + x + 1j * a[0].imag, -a.sum()),
    )
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-13)


def test_scalars_constants_and_printing(module, device, capfd):
    klc.runtime.python.kernel.Kernel(module.axpy._unit, 'test "scalars"')(device=device)
    klc.synchronize()
    assert capfd.readouterr().out == "complex(-1, 0) [complex(0.5, 0), complex(0, 2)]\n"


def test_scalars_cross_from_python_natively(module):
    x = draw((3, 5), np.complex64)
    for alpha in 2j, 1 - 1j, 0.5j, 3, 4, 5, np.complex64(2 + 1j), np.complex64(1j):
        y = np.ones_like(x)
        module.axpy(x, y, alpha)
        np.testing.assert_allclose(y, alpha * x - 1, rtol=1e-6, atol=1e-6)
    assert python_frames(module.axpy, x, y, 7j)[1] == []
    with pytest.raises(klc.ArgumentError, match=r"`alpha` must be real \(f32\), but got 1j"):
        module.axpy(x.real, y.real, 1j)


def test_arrays_cross_from_pytorch_and_jax(module):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    a = draw(301, np.complex64)
    expected = module.functions(a, a).y
    for array in [torch.from_numpy(a)] * 3 + [jax.device_put(a, jax.devices("cpu")[0])]:
        got = module.functions(array, array).y
        assert type(got) is type(array)
        np.testing.assert_array_equal(got, expected)
    with pytest.raises(klc.ArgumentError, match="lazily conjugated"):
        module.functions(torch.from_numpy(a).conj(), torch.from_numpy(a))


def test_assigning_a_part_keeps_the_other(device):
    source = """kernel k(x: c64[N]) -> (y: c64[N], z: c64) {
        y = x
        y[1:].im = flip(y.im)[1:]
        elementwise i in N { y[i].re *= 2 }
        z.im = x[0].re
        z.re += 1
    }"""
    y, z = klc.compile(source).k(np.complex64([1 + 2j, 3 + 4j, 5 + 6j]), device=device)
    assert (y.tolist(), z) == ([2 + 2j, 6 + 4j, 10 + 2j], 1 + 1j)


@pytest.mark.parametrize(
    "loop",
    ["parallel m in M { elementwise n in N { BODY } }", "elementwise (m, n) in (M, N) { BODY }"],
)
def test_what_stands_beside_a_sum_into_a_tensor_runs_once(device, loop):
    body = "y[n] += a[m, n]; count += 1; re[n] += a[m, n].re; visits[m, n] += 1"
    source = f"""kernel k(a: c64[M, N]) -> (y: c64[N], count: i32, re: f32[N], visits: i32[M, N]) {{
        {loop.replace("BODY", body)}
    }}"""
    a = np.arange(35, dtype=np.complex64).reshape(5, 7) * (1 + 2j)
    y, count, re, visits = klc.compile(source).k(a, device=device)
    np.testing.assert_array_equal(y, a.sum(axis=0))
    np.testing.assert_array_equal(re, a.real.sum(axis=0))
    assert count == a.size
    assert (visits == 1).all()


def test_a_constant_may_be_the_only_complex_operand(device, capfd):
    source = """kernel k() -> (y: c64[32]) {
        print(2j)
        elementwise i in 32 { y[i] = plane_sum(c64(1j)) }
    }"""
    y = klc.compile(source).k(device=device)
    klc.synchronize()
    assert y.tolist() == [32j] * 32
    assert capfd.readouterr().out == "complex(0, 2)\n"
