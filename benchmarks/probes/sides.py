"""Turns a side's name and a workload into calls. Every call allocates its own result."""

from __future__ import annotations

import importlib
from functools import cache, partial
from typing import Any

import torch

from benchmarks.peers import eager
from benchmarks.probes.timing import TimedCall
from benchmarks.probes.workload import Workload
from benchmarks.results import KL
from benchmarks.rows import SUITE_SOURCE


@cache
def suite() -> Any:
    import klc

    return klc.load(SUITE_SOURCE)


def calls(side: str, work: Workload) -> list[TimedCall]:
    """The ways that `side` has to do the work. The fastest one counts."""
    kernel = work.row.kernel
    # On the CPU these views share the tensors' memory, so all sides read the same pages.
    arrays = [
        value.numpy() if torch.is_tensor(value) and work.device == "cpu" else value
        for value in work.arguments
    ]
    if side == KL and not work.tensors and work.device == "cuda":
        # With no array to go by, only `out=` keeps the result on the GPU.
        run = partial(getattr(suite(), kernel), *arrays)
        return [lambda: run(out=torch.empty(work.row.shape, dtype=torch.int32, device="cuda"))]
    if side == KL:
        return [partial(getattr(suite(), kernel), *arrays)]
    if side == "eager":
        return [partial(getattr(eager, kernel), *work.arguments)]
    if side == "compile":
        torch.compiler.reset()
        return [partial(torch.compile(getattr(eager, kernel), dynamic=False), *work.arguments)]
    function = getattr(importlib.import_module(f"benchmarks.peers.with_{side}"), kernel)
    # A GPU peer offers its tunings.
    return function(*arrays) if work.device == "cuda" else [partial(function, *arrays)]


def as_tensor(result: Any) -> torch.Tensor:
    if torch.is_tensor(result):
        return result
    on_gpu = hasattr(result, "__cuda_array_interface__")
    return torch.from_dlpack(result) if on_gpu else torch.as_tensor(result)
