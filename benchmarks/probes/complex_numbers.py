"""Work on `c64`: a product of each element with a phase, and the sample's Fourier transform."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import klc
from benchmarks.probes.timing import median_seconds
from benchmarks.results import KL, Measurement, failure_of

MIX = """
kernel mix(a: c64[M, N], b: c64[M, N], phase: f32[M, N]) -> (y: c64[M, N]) {
    y = a * b * exp(1j * phase)
}
"""
FFT = Path(__file__).parents[2] / "samples" / "fft.kl"
TOLERANCE = 1e-5
CHECKED_ROWS = 64


def _function(side: str, name: str) -> Callable[..., Any]:
    if side == KL:
        return klc.compile(MIX).mix if name == "mix" else klc.load(FFT).fft
    library: Any = np if side == "numpy" else torch
    if name == "fft":
        return library.fft.fft
    return lambda a, b, phase: a * b * library.exp(1j * phase)


def checked_time(
    side: str, name: str, shape: tuple[int, int], device: str, budget: float
) -> Measurement:
    """The side `copy` moves as many bytes as `mix`, and computes nothing."""
    if side == "copy":
        # `mix` moves 28 bytes for each element. A copy reads half as many, and writes them.
        source = torch.ones(shape[0] * shape[1] * 14, dtype=torch.uint8, device=device)
        return Measurement(median_seconds(source.clone, device, budget))
    elems = [torch.complex64] if name == "fft" else [torch.complex64] * 2 + [torch.float32]
    tensors = [torch.randn(shape, dtype=elem, device=device) for elem in elems]
    call = partial(_function(side, name), *(x.numpy() if side == "numpy" else x for x in tensors))
    rows = slice(None, None, max(shape[0] // CHECKED_ROWS, 1))
    wanted = _function("numpy", name)(*(x[rows].cpu().numpy().astype(complex) for x in tensors))
    found = torch.as_tensor(call())[rows].cpu().numpy()
    error = float(abs(found - wanted).max() / abs(wanted).max())
    failure = failure_of(error, TOLERANCE)
    return Measurement(median_seconds(call, device, budget), error, failure=failure)
