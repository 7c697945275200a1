"""A row's random arguments, and how far a result is from the float64 reference."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import Any

import torch

from benchmarks.peers import eager
from benchmarks.rows import SuiteRow

DTYPES = {
    "u8": torch.uint8,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}

TOLERANCES = {"u8": 0.0, "f16": 2**-10, "bf16": 2**-7, "f32": 2e-5, "f64": 1e-12}
"""For KL: one ULP of a 16-bit float, which it rounds to only once."""
PEER_TOLERANCES = {"u8": 0.0, "f16": 2**-7, "bf16": 2**-4, "f32": 2e-3, "f64": 1e-10}
"""Peers may round between steps, and add up in one long chain."""
MANDELBROT_TOLERANCE = 0.01
"""The share of pixels that may differ: at the set's edge one rounding changes the count."""


class Workload:
    def __init__(self, row: SuiteRow, device: str) -> None:
        self.row = row
        self.device = device
        torch.manual_seed(0)
        self.arguments = _arguments(row, device)
        self.tensors = [value for value in self.arguments if isinstance(value, torch.Tensor)]

    @cached_property
    def reference(self) -> torch.Tensor:
        if self.row.kernel == "mandelbrot":
            return _mandelbrot(*self.arguments, device=self.device)
        widened = [
            value.double() if torch.is_tensor(value) and value.is_floating_point() else value
            for value in self.arguments
        ]
        result: torch.Tensor = getattr(eager, self.row.kernel)(*widened)
        return result.double()

    def bytes_moved(self) -> int:
        """Each input read once and the output written once."""
        size = 4 if self.row.kernel == "histogram" else DTYPES[self.row.elem].itemsize
        return sum(tensor.nbytes for tensor in self.tensors) + self.reference.numel() * size

    def error(self, result: torch.Tensor) -> float:
        """The worst of |result - reference| / (|reference| + the reference's root mean square)."""
        reference = self.reference
        if result.shape != reference.shape:
            raise ValueError(f"the shape is {list(result.shape)}, not {list(reference.shape)}")
        difference = (result.double() - reference).abs_()
        if self.row.kernel == "mandelbrot":
            return float(difference.count_nonzero()) / difference.numel()
        typical = torch.linalg.vector_norm(reference) / reference.numel() ** 0.5
        return float(difference.div_(reference.abs().add_(typical)).max())

    def tolerance(self, is_peer: bool) -> float:
        if self.row.kernel == "mandelbrot":
            return MANDELBROT_TOLERANCE
        return (PEER_TOLERANCES if is_peer else TOLERANCES)[self.row.elem]


workload = lru_cache(maxsize=1)(Workload)
"""The sides of a row come one after another, and share its data."""


def _arguments(row: SuiteRow, device: str) -> tuple[Any, ...]:
    shape, dtype = row.shape, DTYPES[row.elem]

    def normal(*extents: int) -> torch.Tensor:
        return torch.randn(extents, dtype=dtype, device=device)

    def uniform(low: float, high: float) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device).uniform_(low, high)

    def first() -> torch.Tensor:
        return normal(*reversed(shape)).T if row.layout == "transposed" else normal(*shape)

    def second() -> torch.Tensor:
        return normal(shape[-1]) if row.layout == "broadcast" else normal(*shape)

    match row.kernel:
        case "saxpy":
            return 1.5, first(), second()
        case "swiglu":
            return first(), second()
        case "bias_gelu" | "rmsnorm":
            return first(), normal(shape[-1])
        case "layernorm":
            return first(), normal(shape[-1]), normal(shape[-1])
        case "black_scholes":
            return uniform(5, 30), uniform(1, 100), uniform(0.25, 10)
        case "cross_entropy":
            return first(), torch.randint(shape[-1], shape[:-1], device=device)
        case "histogram":
            return (torch.randint(256, shape, dtype=dtype, device=device),)
        case "mandelbrot":
            return *shape, 256
        case _:
            return (first(),)


def _mandelbrot(height: int, width: int, limit: int, *, device: str) -> torch.Tensor:
    across = 3 * torch.arange(width, dtype=torch.float64, device=device) / width - 2
    down = 2 * torch.arange(height, dtype=torch.float64, device=device) / height - 1
    cx, cy = across.repeat(height), down.repeat_interleave(width)
    x, y, steps = torch.zeros_like(cx), torch.zeros_like(cx), torch.full_like(cx, limit)
    pixels = torch.arange(height * width, device=device)
    for step in range(limit):
        # Most pixels leave early. Later ones stay in the arrays as NaN, which never leaves again.
        left = (x * x + y * y > 4).nonzero()[:, 0]
        steps[pixels[left]] = step
        x[left] = torch.nan
        if step in (4, 16):
            live = ~x.isnan()
            pixels, cx, cy, x, y = (values[live] for values in (pixels, cx, cy, x, y))
        x, y = x * x - y * y + cx, 2 * x * y + cy
    return steps.reshape(height, width)
