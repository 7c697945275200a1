"""Times a kernel with its data already on the device, and the copy that it is measured against."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from klc.runtime.arrays.view import HOST, Placement
from klc.runtime.call.arguments import parse_device, sort_arguments
from klc.runtime.call.binding import bind
from klc.runtime.call.execution import prepared
from klc.runtime.devices import cuda
from klc.runtime.devices.threads import get_num_threads
from klc.runtime.errors import Misfit, argument_error
from klc.runtime.python.kernel import Kernel, internals

_SAMPLE_SECONDS = 1e-3
"""Short calls are timed in runs of about this long, to stand clear of the clock's own cost."""
_LEAST_SAMPLES = 3
_COPY_BYTES = 256 << 20
"""Well beyond the caches."""


class Timing(NamedTuple):
    median: float
    """Seconds for one call."""
    calls: int
    moved: int
    """Bytes, with each input read once and each output written once."""


def time_calls(
    kernel: Kernel, arguments: Mapping[str, object], device: str, seconds: float = 1.0
) -> Timing:
    """Calls `kernel` for about `seconds`, after a warm-up, into the same results."""
    signature, store = internals(kernel)
    options = {**arguments, "device": device}
    try:
        call = bind(signature, sort_arguments(signature, (), options))
        if call.place.gpu is None:
            options["out"] = tuple(call.arrays[each.name].value for each in signature.results)
            median, calls = _sample(lambda: kernel(**options), HOST, seconds)
        else:
            with prepared(store, call) as ready:
                median, calls = _sample(ready.launch, call.place, seconds)
    except Misfit as fault:
        raise argument_error(signature, fault) from None
    updated = [each.name for each in signature.parameters if each.mutable]
    return Timing(median, calls, sum(call.views[name].size for name in (*call.views, *updated)))


def copy_bandwidth(device: str, seconds: float = 0.3) -> float:
    """Bytes read and written each second by a large copy. On the CPU it uses KL's thread count."""
    kind, number = parse_device(device)
    if kind == "cuda":
        gpu = cuda.gpu(number or 0)
        source, target = gpu.allocate(_COPY_BYTES), gpu.allocate(_COPY_BYTES)
        median, _ = _sample(
            lambda: gpu.call(
                "cuMemcpyDtoDAsync", target.address, source.address, _COPY_BYTES, stream=0
            ),
            Placement(number or 0),
            seconds,
        )
    else:
        threads = get_num_threads()
        sources, targets = (np.array_split(np.ones(_COPY_BYTES, "u1"), threads) for _ in range(2))
        with ThreadPoolExecutor(threads) as pool:
            median, _ = _sample(lambda: list(pool.map(np.copyto, targets, sources)), HOST, seconds)
    return 2 * _COPY_BYTES / median


def _sample(work: Callable[[], object], place: Placement, seconds: float) -> tuple[float, int]:
    """The median time of `work`, and how often it was timed."""
    # The first call finds the code, and the second teaches the fast entry.
    _elapsed(work, 2, place)
    repeats = max(1, round(_SAMPLE_SECONDS / max(_elapsed(work, 1, place), 1e-7)))
    if place.gpu is not None:
        # Back to back, so that the wait before the first launch is not taken for its own time.
        repeats *= 10
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < _LEAST_SAMPLES or time.perf_counter() < deadline:
        samples.append(_elapsed(work, repeats, place) / repeats)
    return statistics.median(samples), len(samples) * repeats


def _elapsed(work: Callable[[], object], repeats: int, place: Placement) -> float:
    if place.gpu is None:
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        return time.perf_counter() - began
    clock = cuda.gpu(place.gpu).clock(place.stream)
    start = clock.mark()
    for _ in range(repeats):
        work()
    return clock.microseconds(start, clock.mark()) / 1e6
