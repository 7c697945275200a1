"""The suite in NumPy, working in place to spare temporaries. `erf` is SciPy's."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.special import ndtr

HostArray = np.ndarray[Any, Any]


def saxpy(a: float, x: HostArray, y: HostArray) -> HostArray:
    z = a * x
    z += y
    return z


def bias_gelu(x: HostArray, bias: HostArray) -> HostArray:
    y = x + bias
    y *= ndtr(y)
    return y


def swiglu(a: HostArray, g: HostArray) -> HostArray:
    y = np.negative(a)
    np.exp(y, out=y)
    y += 1
    np.divide(a, y, out=y)
    y *= g
    return y


def black_scholes(s: HostArray, k: HostArray, t: HostArray) -> HostArray:
    v = 0.3 * np.sqrt(t)
    d = (np.log(s / k) + 0.065 * t) / v
    return s * ndtr(d) - k * np.exp(-0.02 * t) * ndtr(d - v)


def stencil(x: HostArray) -> HostArray:
    y = x[1:-1, 1:-1] + x[:-2, 1:-1]
    y += x[2:, 1:-1]
    y += x[1:-1, :-2]
    y += x[1:-1, 2:]
    y *= 0.2
    return y


def transposed(x: HostArray) -> HostArray:
    return np.ascontiguousarray(x.T)


def softmax(x: HostArray) -> HostArray:
    y = x - x.max(-1, keepdims=True)
    np.exp(y, out=y)
    y *= 1 / y.sum(-1, keepdims=True)
    return y


def _inverse_rms(x: HostArray, epsilon: float) -> HostArray:
    return 1 / np.sqrt(np.vecdot(x, x)[:, None] / x.shape[-1] + epsilon)


def rmsnorm(x: HostArray, w: HostArray) -> HostArray:
    y = x * _inverse_rms(x, 1e-6)
    y *= w
    return y


def layernorm(x: HostArray, w: HostArray, bias: HostArray) -> HostArray:
    y = x - x.mean(-1, keepdims=True)
    y *= _inverse_rms(y, 1e-5)
    y *= w
    y += bias
    return y


def cross_entropy(logits: HostArray, label: HostArray) -> HostArray:
    shifted = logits - logits.max(-1, keepdims=True)
    picked = shifted[np.arange(len(label)), label]
    return np.log(np.exp(shifted, out=shifted).sum(-1)) - picked


def total(x: HostArray) -> HostArray:
    return x.sum()


def column_sum(x: HostArray) -> HostArray:
    return x.sum(0)


def running_sum(x: HostArray) -> HostArray:
    return np.cumsum(x)


def histogram(x: HostArray) -> HostArray:
    return np.bincount(x, minlength=256)
