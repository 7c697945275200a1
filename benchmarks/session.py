"""The options of one run, and the worker that measures for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.results import Measurement
from benchmarks.rows import Row
from benchmarks.worker import ProbeError, Worker


@dataclass(frozen=True)
class Session:
    device: str
    threads: int
    peers: tuple[str, ...]
    patterns: tuple[str, ...]
    shrink: int
    seconds: float
    """How long to time one side of one row."""
    timeout: float
    worker: Worker

    def wants(self, name: str) -> bool:
        return any(pattern in name for pattern in self.patterns)

    def chosen(self, rows: Iterable[Row]) -> list[Row]:
        fitted = (row.fitted(self.device, self.shrink) for row in rows)
        return [row for row in fitted if self.wants(row.name)]

    def measure(self, probe: str, *arguments: object) -> Measurement:
        try:
            measurement: Measurement = self.worker.call(probe, *arguments)
        except ProbeError as error:
            return Measurement(failure=str(error))
        return measurement
