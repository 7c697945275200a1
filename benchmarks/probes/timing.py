"""The median time of a call, taken the same way for every side."""

from __future__ import annotations

import math
import statistics
import time
import timeit
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

TimedCall = Callable[[], object]

LEAST_SAMPLES = 5
MOST_QUEUED = 50
"""With several launches in each call, more might overflow the GPU's queue."""
DISTURBED = 1.5
"""A median this far above the fastest call is taken again. One busy core can stall OpenMP."""
MOST_ROUNDS = 3
GPU_HERTZ = 2e9
SPIN_SECONDS = 0.04
"""Long enough for the spinning workers of the side before to fall asleep."""


def median_seconds(call: TimedCall, device: str, budget: float) -> float:
    return _on_gpu(call, budget) if device == "cuda" else _on_cpu(call, budget)


def timed_once(call: TimedCall, device: str) -> tuple[Any, float]:
    """The result and the wall time of one call, compilation included."""
    start = time.perf_counter()
    result = call()
    wait_for(device)
    return result, time.perf_counter() - start


def seconds_per_small_call(call: TimedCall, device: str, budget: float) -> float:
    """Wall time, host overhead included, of a call too short to time alone."""
    batch = 200

    def run_batch() -> None:
        for _ in range(batch):
            call()
        wait_for(device)

    return _on_cpu(run_batch, budget) / batch


def wait_for(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _on_cpu(call: TimedCall, budget: float) -> float:
    time.sleep(SPIN_SECONDS)
    timer = timeit.Timer(call)
    # Warming up grows the heap, and lets the system spread the woken threads over the cores.
    warm_up = [timer.timeit(1)]
    deadline = time.perf_counter() + budget / 2
    while time.perf_counter() < deadline:
        warm_up.append(timer.timeit(1))
    estimate = min(warm_up)
    # A side that takes longer than the budget for one call is in no close race.
    count = 3 if estimate > budget else max(LEAST_SAMPLES, int(budget / estimate))
    medians: list[float] = []
    while len(medians) < MOST_ROUNDS and min(medians, default=math.inf) > DISTURBED * estimate:
        samples = timer.repeat(count, 1)
        estimate = min(estimate, *samples)
        medians.append(statistics.median(samples))
    return min(medians)


def _on_gpu(call: TimedCall, budget: float) -> float:
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    to_enqueue = time.perf_counter() - start
    torch.cuda.synchronize()
    estimate = time.perf_counter() - start
    count = min(MOST_QUEUED, max(LEAST_SAMPLES, int(budget / estimate)))

    # The GPU is held up while the host fills its queue, so events see no host overhead.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    torch.cuda._sleep(int(GPU_HERTZ * min(budget, 2 * count * to_enqueue)))
    call()
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(a.elapsed_time(b) for a, b in pairwise(events))) / 1e3
