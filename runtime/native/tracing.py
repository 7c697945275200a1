"""Times each launch, for `klc run --trace`."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from klc.compiler.abi.variant import LaunchInfo


class TraceSpan(NamedTuple):
    label: str
    device: str
    start_us: float
    """Since the first launch."""
    duration_us: float


class TraceClock(Protocol):
    """A device's. A mark may be read only once the trace is over."""

    device: str

    def mark(self) -> Any: ...

    def microseconds(self, start: Any, end: Any) -> float: ...


class _TimedLaunch(NamedTuple):
    label: str
    clock: TraceClock
    host_seconds: float
    start: object
    end: object


_Observer = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
_traces: dict[int, list[_TimedLaunch]] = {}

active = ctypes.c_int64()
"""How many traces are open. The fast entry reads it, and stands aside."""


@contextmanager
def trace() -> Iterator[list[TraceSpan]]:
    """Yields a list that is filled, on exit, with the launches of every thread."""
    spans: list[TraceSpan] = []
    launches = _traces.setdefault(id(spans), [])
    active.value = len(_traces)
    try:
        yield spans
    finally:
        del _traces[id(spans)]
        active.value = len(_traces)

    firsts: dict[str, _TimedLaunch] = {}
    for launch in launches:
        label, clock, _, start, end = launch
        # Each device has its own clock. They are lined up at their first launches.
        first = firsts.setdefault(clock.device, launch)
        offset = 1e6 * (first.host_seconds - launches[0].host_seconds)
        offset += clock.microseconds(first.start, start)
        spans.append(TraceSpan(label, clock.device, offset, clock.microseconds(start, end)))


def observer(
    launches: Sequence[LaunchInfo], clock: TraceClock
) -> Callable[[int, int], None] | None:
    """A native function to call on both sides of each launch, if anyone is tracing."""
    if not _traces:
        return None
    started: list[tuple[float, object]] = []

    def observe(index: int, finished: int) -> None:
        if not finished:
            started.append((time.perf_counter(), clock.mark()))
            return
        launch = _TimedLaunch(launches[index].label, clock, *started.pop(), clock.mark())
        for recorded in list(_traces.values()):
            recorded.append(launch)

    return _Observer(observe)
