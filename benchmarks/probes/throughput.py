"""Checks and times one side of one row."""

from __future__ import annotations

import math
from functools import partial

import torch

from benchmarks.probes.sides import as_tensor, calls
from benchmarks.probes.timing import TimedCall, median_seconds, timed_once
from benchmarks.probes.workload import Workload, workload
from benchmarks.results import KL, Measurement, failure_of
from benchmarks.rows import SuiteRow


def copy_bandwidth(row: SuiteRow, device: str, budget: float) -> float:
    """GB/s of the faster of PyTorch's two ways to copy."""
    source = torch.rand(row.shape, device=device)
    copy = torch.empty_like(source)
    ways = partial(copy.copy_, source), partial(torch.mul, source, 1, out=copy)
    # A slow copy would flatter every share of it, so the best of two rounds counts.
    seconds = min(median_seconds(way, device, budget) for way in 2 * ways)
    return 2 * source.nbytes / seconds / 1e9


def bytes_moved(row: SuiteRow, device: str) -> int:
    return workload(row, device).bytes_moved()


def fill_cache(row: SuiteRow, side: str, device: str) -> None:
    """Makes `side` compile, and so leave its code on disk for the process that times it."""
    for call in calls(side, workload(row, device)):
        call()


def checked_time(row: SuiteRow, side: str, device: str, budget: float) -> Measurement:
    work = workload(row, device)
    tried = [_checked_time(call, side, work, budget) for call in calls(side, work)]
    # One wrong tuning fails the side. Otherwise the fastest counts.
    return min(tried, key=lambda way: (not way.failure, way.cost))


def unchecked_time(row: SuiteRow, device: str, budget: float) -> Measurement:
    """KL's time on data too large to hold a float64 reference beside."""
    (call,) = calls(KL, workload(row, device))
    return Measurement(median_seconds(call, device, budget))


def with_threads(row: SuiteRow, threads: int, usual: int, budget: float) -> Measurement:
    import klc

    klc.set_num_threads(threads)
    try:
        return checked_time(row, KL, "cpu", budget)
    finally:
        klc.set_num_threads(usual)


def _checked_time(call: TimedCall, side: str, work: Workload, budget: float) -> Measurement:
    result, first_call = timed_once(lambda: as_tensor(call()), work.device)
    error = work.error(result)
    # The next side may be handed this memory, and must not find the answer in it.
    result.zero_()
    del result
    failure = failure_of(error, work.tolerance(is_peer=side != KL))
    seconds = median_seconds(call, work.device, budget)
    return Measurement(seconds, error if math.isfinite(error) else None, first_call, failure)
