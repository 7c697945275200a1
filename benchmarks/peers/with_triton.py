"""Softmax, the norms and cross-entropy in Triton. Each function gives its tunings as calls.

A row stays in registers where it fits, and short rows share a program. Longer ones are streamed
with a running maximum.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

Tunings = list[Callable[[], Tensor]]

LONGEST_RESIDENT = 32768
STREAMING = ({"BLOCK": 4096, "num_warps": 8}, {"BLOCK": 16384, "num_warps": 32})


@triton.jit
def _tile(height, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    return rows * N + columns, columns, (rows < height) & (columns < N)


@triton.jit
def _softmax(y, x, height, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    offsets, _, mask = _tile(height, N, ROWS, BLOCK)
    v = tl.load(x + offsets, mask=mask, other=-float("inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v, 1)[:, None])
    tl.store(y + offsets, e * (1 / tl.sum(e, 1))[:, None], mask=mask)


@triton.jit
def _rmsnorm(y, x, w, height, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    offsets, columns, mask = _tile(height, N, ROWS, BLOCK)
    v = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(w + columns, mask=columns < N).to(tl.float32)
    scale = tl.rsqrt(tl.sum(v * v, 1) / N + 1e-6)
    tl.store(y + offsets, v * scale[:, None] * weight, mask=mask)


@triton.jit
def _layernorm(y, x, w, bias, height, N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    offsets, columns, mask = _tile(height, N, ROWS, BLOCK)
    v = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    centred = tl.where(columns < N, v - (tl.sum(v, 1) / N)[:, None], 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / N + 1e-5)
    weight = tl.load(w + columns, mask=columns < N).to(tl.float32)
    shift = tl.load(bias + columns, mask=columns < N).to(tl.float32)
    tl.store(y + offsets, centred * scale[:, None] * weight + shift, mask=mask)


@triton.jit
def _top_and_mass(x, start, N: tl.constexpr, BLOCK: tl.constexpr):
    """A row's maximum and its sum of exp(v - maximum), by aligned loads at any row length."""
    aligned = start // 8 * 8
    skip = start - aligned
    span = (skip + N + 7) // 8 * 8
    top = tl.full((), -float("inf"), tl.float32)
    mass = tl.zeros((), tl.float32)
    for block in range((N + 7 + BLOCK - 1) // BLOCK):
        j = block * BLOCK + tl.arange(0, BLOCK)
        v = tl.load(x + aligned + j, mask=j < span, other=0.0).to(tl.float32)
        v = tl.where((j >= skip) & (j < skip + N), v, -float("inf"))
        higher = tl.maximum(top, tl.max(v, 0))
        mass = mass * tl.exp(top - higher) + tl.sum(tl.exp(v - higher), 0)
        top = higher
    return top, mass


@triton.jit
def _long_softmax(y, x, N: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0) * N
    top, mass = _top_and_mass(x, start, N, BLOCK)
    scale = 1 / mass
    # Backwards, so that what was read last, and is still in the cache, comes first.
    for block in range((N + BLOCK - 1) // BLOCK):
        j = ((N - 1) // BLOCK - block) * BLOCK + tl.arange(0, BLOCK)
        v = tl.load(x + start + j, mask=j < N, eviction_policy="evict_first").to(tl.float32)
        tl.store(y + start + j, tl.exp(v - top) * scale, mask=j < N)


@triton.jit
def _cross_entropy(loss, logits, label, N: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    top, mass = _top_and_mass(logits, row * N, N, BLOCK)
    picked = tl.load(logits + row * N + tl.load(label + row)).to(tl.float32)
    tl.store(loss + row, tl.log(mass) + top - picked)


def _launch(kernel: Any, programs: int, shape: Any, x: Tensor, *rest: Any, **tuning: int) -> Tensor:
    result = x.new_empty(shape)
    kernel[(programs,)](result, x, *rest, N=x.shape[1], **tuning)
    return result


def _resident(kernel: Any, x: Tensor, *rest: Tensor) -> Tunings:
    block = triton.next_power_of_2(x.shape[1])
    rows = max(1, 2048 // block)
    programs = triton.cdiv(len(x), rows)
    launch = partial(_launch, kernel, programs, x.shape, x, *rest, len(x), ROWS=rows, BLOCK=block)
    # 32 elements for each thread, or the nearest other count that a block allows.
    warps = rows * block // 1024
    return [partial(launch, num_warps=count) for count in (warps, 2 * warps if warps < 32 else 16)]


def _streamed(kernel: Any, shape: Any, x: Tensor, *rest: Tensor) -> Tunings:
    return [partial(_launch, kernel, len(x), shape, x, *rest, **tuning) for tuning in STREAMING]


def softmax(x: Tensor) -> Tunings:
    if x.shape[1] <= LONGEST_RESIDENT:
        return _resident(_softmax, x)
    return _streamed(_long_softmax, x.shape, x)


def rmsnorm(x: Tensor, w: Tensor) -> Tunings:
    return _resident(_rmsnorm, x, w)


def layernorm(x: Tensor, w: Tensor, bias: Tensor) -> Tunings:
    return _resident(_layernorm, x, w, bias)


def cross_entropy(logits: Tensor, label: Tensor) -> Tunings:
    return _streamed(_cross_entropy, label.shape, logits, label)
