"""The suite in PyTorch, with its fused operators wherever it has them.

The same functions are given to `torch.compile`, and on float64 inputs they are the reference.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def saxpy(a: float, x: Tensor, y: Tensor) -> Tensor:
    return torch.add(y, x, alpha=a)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(x + bias)


def swiglu(a: Tensor, g: Tensor) -> Tensor:
    return functional.silu(a).mul_(g)


def _normal_cdf(d: Tensor) -> Tensor:
    return 0.5 * (1 + torch.erf(d * 0.7071067811865476))


def black_scholes(s: Tensor, k: Tensor, t: Tensor) -> Tensor:
    v = 0.3 * torch.sqrt(t)
    d = (torch.log(s / k) + 0.065 * t) / v
    return s * _normal_cdf(d) - k * torch.exp(-0.02 * t) * _normal_cdf(d - v)


def stencil(x: Tensor) -> Tensor:
    return 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])


def transposed(x: Tensor) -> Tensor:
    return x.T.contiguous()


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def rmsnorm(x: Tensor, w: Tensor) -> Tensor:
    return functional.rms_norm(x, w.shape, w, 1e-6)


def layernorm(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, w.shape, w, bias, 1e-5)


def cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    return functional.cross_entropy(logits, label, reduction="none")


def total(x: Tensor) -> Tensor:
    return x.sum()


def column_sum(x: Tensor) -> Tensor:
    return x.sum(0)


def running_sum(x: Tensor) -> Tensor:
    return x.cumsum(0)


def histogram(x: Tensor) -> Tensor:
    return torch.bincount(x, minlength=256)
