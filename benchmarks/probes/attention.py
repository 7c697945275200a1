"""Checks and times one side of one kind of attention."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import klc
from benchmarks.attention_rows import AttentionRow
from benchmarks.probes.timing import median_seconds, wait_for
from benchmarks.product_rows import PRODUCTS_SOURCE
from benchmarks.results import KL, Measurement, failure_of
from klc.stdlib import nn

TOLERANCES = {torch.bfloat16: 1e-2, torch.float32: 1e-5}
"""Of the error's norm over the result's."""
CHECKED_QUERIES = 64
CAP = 30
BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def checked_time(row: AttentionRow, side: str, device: str, budget: float) -> Measurement:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    key_heads = 1 if row.window else row.heads
    shapes = (row.heads, row.queries or row.keys), (key_heads, row.keys), (key_heads, row.keys)
    q, k, v = (torch.randn(1, *shape, row.depth, device=device, dtype=dtype) for shape in shapes)
    slope = torch.linspace(0, 0.01, row.heads, device=device)[None]
    start = time.perf_counter()
    call = partial(
        _function(row, side, slope), *(x.requires_grad_(row.is_backward) for x in (q, k, v))
    )
    if row.is_backward:
        seed = torch.randn_like(q)
        call = partial(torch.autograd.grad, call(), (q, k, v), seed, retain_graph=True)
    result = call()
    wait_for(device)
    first_call = time.perf_counter() - start

    last = 0, -1, slice(-CHECKED_QUERIES, None)
    queries = q[last].detach().double().requires_grad_()
    expected = _definition(row, queries, k[0, -1].double(), v[0, -1].double(), slope[0, -1])
    if row.is_backward:
        result, [expected] = result[0], torch.autograd.grad(expected, queries, seed[last].double())
    error = float(((result[last].double() - expected).norm() / expected.norm()).detach())
    failure = failure_of(error, TOLERANCES[dtype])
    # The next side may be handed this memory, and must not find the answer in it.
    result.zero_()
    del result
    return Measurement(median_seconds(call, device, budget), error, first_call, failure)


def _definition(row: AttentionRow, q: Tensor, k: Tensor, v: Tensor, slope: Tensor) -> Tensor:
    """For the last queries of one head."""
    places = torch.arange(row.keys, device=q.device)
    distance, scores = places - places[-len(q) :, None], q @ k.T / row.depth**0.5
    if row.window:
        scores = CAP * torch.tanh(scores / CAP) + slope * distance
        scores = scores.masked_fill(distance <= -row.window, -torch.inf)
    if row.window or row.is_causal:
        scores = scores.masked_fill(distance > 0, -torch.inf)
    return scores.softmax(-1) @ v


@cache
def _kernels(is_fast: bool) -> klc.Module:
    source = PRODUCTS_SOURCE.read_text()
    return klc.compile(source if is_fast else source.replace("@fast\n", ""))


def _function(row: AttentionRow, side: str, slope: Tensor) -> Callable[..., Tensor]:
    if side == "flex":
        return _flex_attention(row, slope)
    if side != KL:
        return partial(_scaled_dot_product, side, is_causal=row.is_causal)
    kernels = _kernels(row.kernel != "exact")
    match row.kernel:
        case "library":
            return partial(nn.attention, causal=row.is_causal)
        case "local_attention":
            return lambda q, k, v: kernels.local_attention(q, k[0], v[0], slope, row.window)
        case "tiled_attention":
            return kernels.tiled_attention
        case _:
            return partial(kernels.attention, CAUSAL=row.is_causal)


def _scaled_dot_product(side: str, *inputs: Tensor, is_causal: bool) -> Tensor:
    with sdpa_kernel(BACKENDS[side]):
        return functional.scaled_dot_product_attention(*inputs, is_causal=is_causal)


def _flex_attention(row: AttentionRow, slope: Tensor) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def score(raw: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return CAP * torch.tanh(raw / CAP) + slope[0, head] * (j - i)

    def is_seen(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & (i - j < row.window)

    mask = create_block_mask(is_seen, None, None, row.keys, row.keys, slope.device)
    return partial(torch.compile(flex_attention), score_mod=score, block_mask=mask, enable_gqa=True)
