"""`sort`, `argsort` and `topk` of rows of `f32`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import klc
from benchmarks.probes.timing import median_seconds
from benchmarks.results import KL, Measurement

SOURCE = """
kernel sorted(x: f32[M, N]) -> (y: f32[M, N]) { y = sort(x) }
kernel order(x: f32[M, N]) -> (y: i64[M, N]) { y = argsort(x) }
kernel best[const K](x: f32[M, N]) -> (y: f32[M, K], at: i64[M, K]) { (y, at) = topk(x, K) }
"""


def _call(side: str, name: str, x: torch.Tensor, count: int) -> Callable[[], Any]:
    """The peers' sorts need not be stable."""
    if side == KL:
        kernels = klc.compile(SOURCE)
        best = partial(kernels.best, K=count)
        return partial({"sort": kernels.sorted, "argsort": kernels.order, "topk": best}[name], x)
    if side == "numpy":
        return partial(getattr(np, name), x.numpy())
    return partial(torch.topk, x, count) if name == "topk" else partial(getattr(torch, name), x)


def ordered(
    side: str, name: str, shape: tuple[int, int], count: int, device: str, budget: float
) -> Measurement:
    """`count` is the `k` of `topk`."""
    x = torch.randn(shape, device=device)
    call = _call(side, name, x, count)
    result = call()
    values = torch.as_tensor(result[0] if isinstance(result, tuple) else result)
    values = x.gather(-1, values) if name == "argsort" else values
    expected = x.topk(count).values if name == "topk" else x.sort().values
    failure = "" if torch.equal(values, expected) else "wrong order"
    return Measurement(median_seconds(call, device, budget), failure=failure)
