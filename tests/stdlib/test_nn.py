"""The kernels of `nn`, against float64."""

import ml_dtypes
import numpy as np
import pytest

import klc
from klc.stdlib import nn

pytestmark = pytest.mark.devices_in_turn


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def rms_scaled(x, eps):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps)


def rope(x, cosine, sine):
    u, v = np.split(x, 2, axis=-1)
    turned = (u + 1j * v) * (cosine + 1j * sine)
    return np.concatenate([turned.real, turned.imag], axis=-1)


ROWS, ROW = (2, 3, 37), (37,)
CASES = {
    "softmax": ([ROWS], lambda x: np.exp(log_softmax(x))),
    "log_softmax": ([ROWS], log_softmax),
    "rmsnorm": ([ROWS, ROW], lambda x, w: rms_scaled(x, 1e-6) * w),
    "layernorm": (
        [ROWS, ROW, ROW],
        lambda x, w, b: rms_scaled(x - x.mean(axis=-1, keepdims=True), 1e-5) * w + b,
    ),
    "swiglu": ([ROWS, ROW], lambda a, gate: a / (1 + np.exp(-a)) * gate),
    "rope": ([(2, 3, 10), (3, 5), (3, 5)], rope),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"),
    [(ml_dtypes.bfloat16, 2**-8, 2e-6), (np.float32, 2e-6, 2e-6), (np.float64, 1e-14, 1e-14)],
)
def test_matches_float64(name, dtype, rtol, atol, device):
    shapes, reference = CASES[name]
    rng = np.random.default_rng(0)
    arguments = [(2 * rng.standard_normal(shape)).astype(dtype) for shape in shapes]
    got = getattr(nn, name)(*arguments, device=device)
    assert got.dtype == dtype
    expected = reference(*(argument.astype(np.float64) for argument in arguments))
    np.testing.assert_allclose(got.astype(np.float64), expected, rtol=rtol, atol=atol)


def test_layernorm_is_accurate_far_from_zero_and_beside_an_outlier(device):
    x = np.random.default_rng(0).standard_normal((6, 768), np.float32)
    x[0], x[1] = 98765.4, -3e38
    x[2] += 98765.4
    x[3] -= 1e6
    x[4, 0] = x[5, -1] = 1e4
    weight, bias = np.ones(768, np.float32), np.zeros(768, np.float32)
    expected = CASES["layernorm"][1](x.astype(np.float64), weight, bias)
    got = nn.layernorm(x, weight, bias, out=x, device=device)
    assert not got[:2].any()
    np.testing.assert_allclose(got, expected, rtol=1e-6, atol=1e-7)


def test_cross_entropy_is_accurate_on_large_logits(device):
    logits = np.random.default_rng(0).standard_normal((3, 37), np.float32) + 1e4
    label = np.array([0, 36, 5])
    expected = -log_softmax(logits.astype(np.float64))[np.arange(3), label]
    np.testing.assert_allclose(nn.cross_entropy(logits, label, device=device), expected, rtol=1e-6)


def test_cross_entropy_refuses_a_label_out_of_range(device):
    with pytest.raises(klc.KernelError):
        nn.cross_entropy(np.zeros((3, 37), np.float32), np.array([0, 37, 5]), device=device)
        klc.synchronize()


def test_eps_can_be_given(device):
    x, weight = np.full(ROWS, 3, np.float32), np.ones(ROW, np.float32)
    np.testing.assert_allclose(nn.rmsnorm(x, weight, eps=16, device=device), 0.6, rtol=1e-6)
