"""The time from source text to a first result, in a process that has already compiled once."""

from __future__ import annotations

import random
import time

import torch

import klc
from benchmarks.probes.timing import wait_for
from benchmarks.results import Measurement


def first_result(form: str, steps: int, device: str) -> Measurement:
    _seconds(form, 1, device)
    return Measurement(_seconds(form, steps, device))


def _seconds(form: str, steps: int, device: str) -> float:
    x = torch.rand(1024, device=device)
    source = _source(form, steps)
    start = time.perf_counter()
    klc.compile(source).chain(x)
    wait_for(device)
    return time.perf_counter() - start


def _source(form: str, steps: int) -> str:
    """A chain of steps, as "statements" or as "functions". Random factors miss every cache."""
    functions, body = [], ["let v0 = x[i]"]
    for step in range(1, steps + 1):
        factor = f"{random.random():.9f}"
        if form == "functions":
            functions.append(f"fn step{step}(v: f32, w: f32) -> f32 {{ return v * {factor} + w }}")
            body.append(f"let v{step} = step{step}(v{step - 1}, x[i])")
        else:
            body.append(f"let v{step} = v{step - 1} * {factor} + x[i]")
    head = ["kernel chain(x: f32[N]) -> (y: f32[N]) {", "elementwise i in N {"]
    return "\n".join([*functions, *head, *body, f"y[i] = v{steps}", "}", "}", ""])
