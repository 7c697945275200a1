"""Calls that stay in cache: call overhead, and the library's functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import klc
from benchmarks.probes.timing import median_seconds, seconds_per_small_call, wait_for
from benchmarks.results import KL, Measurement

ADD = "kernel add(x: f32[N], y: f32[N]) -> (z: f32[N]) { z = x + y }"


def _operation(side: str, name: str, source: str) -> Callable[..., Any]:
    library = klc.compile(source) if side == KL else {"numpy": np, "eager": torch}[side]
    operation: Callable[..., Any] = getattr(library, name)
    return operation


def _vectors(length: int, device: str) -> list[Any]:
    tensors = [torch.randn(length, device=device) for _ in range(3)]
    return tensors if device == "cuda" else [tensor.numpy() for tensor in tensors]


def add(side: str, length: int, device: str, budget: float) -> Measurement:
    x, y, z = _vectors(length, device)
    operation = _operation(side, "add", ADD)
    seconds = seconds_per_small_call(lambda: operation(x, y, out=z), device, budget)
    return Measurement(seconds, failure="" if (z == x + y).all() else "wrong sums")


def lengths(side: str, count: int, allocates: bool, device: str, budget: float) -> Measurement:
    """The mean cost of a call, over each length from 1 to `count` in turn."""
    cases = [_vectors(length, device) for length in range(1, count + 1)]
    operation = _operation(side, "add", ADD)

    def cycle() -> None:
        if allocates:
            for x, y, _ in cases:
                operation(x, y)
        else:
            for x, y, z in cases:
                operation(x, y, out=z)
        wait_for(device)

    cycle()
    seconds = median_seconds(cycle, "cpu", budget) / count
    is_right = all(((operation(x, y) if allocates else z) == x + y).all() for x, y, z in cases)
    return Measurement(seconds, failure="" if is_right else "wrong sums")


def function(side: str, name: str, length: int, usual_threads: int, budget: float) -> Measurement:
    """One `f32` function on one thread."""
    source = f"kernel mapped(x: f32[N]) -> (y: f32[N]) {{ y = {name}(x) }}"
    operation = _operation(side, "mapped" if side == KL else name, source)
    inputs = torch.empty(length).uniform_(0.01 if name == "log" else -4, 4)
    outputs = torch.zeros(length)
    x, y = (inputs, outputs) if side == "eager" else (inputs.numpy(), outputs.numpy())
    _set_threads(1)
    try:
        seconds = seconds_per_small_call(lambda: operation(x, out=y), "cpu", budget)
    finally:
        _set_threads(usual_threads)
    reference = getattr(torch, name)(inputs.double())
    error = float(((outputs - reference) / reference).abs().max())
    return Measurement(seconds, error, failure="" if error < 1e-6 else "wrong values")


def _set_threads(count: int) -> None:
    klc.set_num_threads(count)
    torch.set_num_threads(count)
