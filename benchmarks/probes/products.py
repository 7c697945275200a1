"""Checks and times one side of one matrix product."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import klc
from benchmarks.probes.timing import median_seconds, timed_once
from benchmarks.product_rows import IMAGE_SIDE, PRODUCTS_SOURCE, ProductRow
from benchmarks.results import KL, Measurement, failure_of

DTYPES = {
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "f8e4m3": torch.float8_e4m3fn,
    "i8": torch.int8,
}
TOLERANCES = {torch.bfloat16: 1e-2, torch.float32: 1e-5, torch.float64: 1e-13, torch.int32: 0}
"""Of the error's norm over the result's, by the result's type."""
CHECKED_ROWS = 64
EXPERTS = 8


def _unpacked(packed: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    nibbles = torch.stack([packed.byte() & 15, packed.byte() >> 4], -1).flatten(1)
    return ((nibbles - 8.0) * scale.repeat_interleave(128, 1)).to(dtype)


def _convolved(x: Tensor, w: Tensor) -> Tensor:
    return functional.conv2d(x.movedim(-1, 1), w.movedim(-1, 1), padding=1).movedim(1, -1)


def _by_experts(x: Tensor, w: Tensor, starts: list[int]) -> Tensor:
    y = x.new_empty(len(x), w.shape[1])
    for each, (first, last) in zip(w, pairwise(starts), strict=True):
        torch.mm(x[first:last], each.T, out=y[first:last])
    return y


DEFINITIONS: dict[str, Callable[..., Tensor]] = {
    "matmul": torch.matmul,
    "linear_gelu": lambda x, w, bias: functional.gelu(functional.linear(x, w, bias)),
    "gated": lambda x, up, gate: functional.silu(x @ gate.T) * (x @ up.T),
    "scaled_f8": lambda x, w, row, column: (x @ w.T) * row[-len(x) :, None] * column,
    "integer": lambda x, w: x @ w.T,
    "linear_i4": lambda x, packed, scale: x @ _unpacked(packed, scale, x.dtype).T,
    "convolve": _convolved,
    "experts": lambda x, w, start: x @ w[-1].T,
}
PEER_FUNCTIONS = DEFINITIONS | {
    "scaled_f8": lambda x, w, row, column: torch._scaled_mm(
        x, w.T, row[:, None], column[None], out_dtype=torch.bfloat16
    ),
    "integer": lambda x, w: torch._int_mm(x, w.T),
    "linear_i4": functional.linear,
    "experts": _by_experts,
}


def checked_time(row: ProductRow, side: str, device: str, budget: float) -> Measurement:
    inputs = inputs_of(row, device)
    call = partial(_function(row.kernel, side), *(inputs if side == KL else _for_peer(row, inputs)))
    result, first_call = timed_once(call, device)

    last = np.s_[-1:] if row.kernel == "convolve" else np.s_[..., -CHECKED_ROWS:, :]
    left, *rest = (each.double() for each in (inputs[0][last], *inputs[1:]))
    expected = DEFINITIONS[row.kernel](left, *rest)
    error = float((result[last].double() - expected).norm() / expected.norm())
    failure = failure_of(error, TOLERANCES[result.dtype])
    # The next side may be handed this memory, and must not find the answer in it.
    result.zero_()
    del result
    return Measurement(median_seconds(call, device, budget), error, first_call, failure)


@cache
def kernels() -> klc.Module:
    return klc.load(PRODUCTS_SOURCE)


def _function(kernel: str, side: str) -> Callable[..., Tensor]:
    if side == KL:
        return getattr(kernels(), kernel)
    peer = PEER_FUNCTIONS[kernel]
    return torch.compile(peer, dynamic=False) if side == "compile" else peer


def _for_peer(row: ProductRow, inputs: tuple[Tensor, ...]) -> tuple[object, ...]:
    """Its weights are already unpacked, and its host already knows each expert's rows."""
    match row.kernel, inputs:
        case "linear_i4", (x, packed, scale):
            return x, _unpacked(packed, scale, x.dtype)
        case "experts", (x, w, start):
            return x, w, start.tolist()
    return inputs


def inputs_of(row: ProductRow, device: str) -> tuple[Tensor, ...]:
    torch.manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        spread = 30 if row.elem == "i8" else 1
        return (spread * torch.randn(shape, device=device)).to(DTYPES[row.elem])

    rows, columns, depth = row.shape
    if row.kernel == "matmul":
        batch = () if row.batch == 1 else (row.batch,)
        shapes = (rows, depth), (depth, columns)
        return tuple(
            drawn(*batch, *shape) if order == "N" else drawn(*batch, *shape[::-1]).mT
            for order, shape in zip(row.layout, shapes, strict=True)
        )
    if row.kernel == "convolve":
        images = drawn(rows // IMAGE_SIDE**2, IMAGE_SIDE, IMAGE_SIDE, depth // 9)
        return images, drawn(columns, 3, 3, depth // 9)
    x, w = drawn(rows, depth), drawn(columns, depth)
    match row.kernel:
        case "linear_i4":
            packed = torch.randint(256, (columns, depth // 2), dtype=torch.uint8, device=device)
            return x, packed, drawn(columns, depth // 128)
        case "experts":
            start = torch.linspace(0, 1, EXPERTS + 1, device=device) ** 2 * rows
            return x, drawn(EXPERTS, columns, depth), start.long()
        case "linear_gelu":
            return x, w, drawn(columns)
        case "gated":
            return x, w, drawn(columns, depth)
        case "scaled_f8":
            return x, w, torch.rand(rows, device=device), torch.rand(columns, device=device)
        case _:
            return x, w
