"""Optional tensors, function generics and complex numbers where PyTorch or JAX follows a call."""

from enum import IntEnum

import numpy as np
import pytest

import klc

SOURCE = """
kernel layer[fn ACT = sin](x: f32[*B], bias: f32[*B] = None, w: f32[*B]) -> (y: f32[*B]) {
    y = ACT(x) * w
    if bias is not None { y += bias }
}

kernel turn(x: f32[N], by: c64 = 1j) -> (z: c64[N]) { z = x * by }
"""
X = np.linspace(-1, 1, 6, dtype=np.float32)


@pytest.fixture(scope="module")
def module():
    return klc.compile(SOURCE)


def test_under_pytorch(module):
    torch = pytest.importorskip("torch")
    x, bias, w = (
        torch.tensor(X, requires_grad=True),
        torch.ones(6, requires_grad=True),
        torch.ones(6),
    )
    (module.layer(x, None, w) + module.layer(x, bias, w, ACT="exp")).sum().backward()
    np.testing.assert_allclose(x.grad, np.cos(X) + np.exp(X), rtol=1e-6)
    np.testing.assert_array_equal(bias.grad, np.ones(6))

    mapped = torch.vmap(lambda row: module.layer(row, w=w[:3]))(x.detach().view(2, 3))
    np.testing.assert_allclose(mapped.ravel(), np.sin(X), rtol=1e-6)

    z = module.turn(x, 2 - 1j)
    np.testing.assert_array_equal(z.detach(), X * np.complex64(2 - 1j))
    [slope] = torch.autograd.grad((z.real + 3 * z.imag).sum(), x)
    np.testing.assert_array_equal(slope, np.full(6, 2 - 3))


def test_a_scalar_whose_class_has_no_zero_under_pytorch(module):
    torch = pytest.importorskip("torch")
    z = module.turn(torch.tensor(X, requires_grad=True), IntEnum("Factor", {"TWO": 2}).TWO)
    np.testing.assert_array_equal(z.detach(), 2 * X)


def test_under_jax(module):
    jax = pytest.importorskip("jax")
    x = jax.device_put(X, jax.devices("cpu")[0])
    slope = jax.jit(jax.grad(lambda v: module.layer(v, w=X, ACT="exp").sum()))(x)
    np.testing.assert_allclose(slope, np.exp(X) * X, rtol=1e-6)

    np.testing.assert_array_equal(jax.jit(module.turn)(x), X * 1j)
    slope = jax.grad(lambda v: module.turn(v, 2 - 3j).imag.sum())(x)
    np.testing.assert_array_equal(slope, np.full(6, -3))
