"""The options of one run, and the worker that measures for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.results import Measurement
from benchmarks.rows import SuiteRow
from benchmarks.worker import ProbeError, ProbeProcess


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
    worker: ProbeProcess

    def wants(self, name: str) -> bool:
        return any(pattern in name for pattern in self.patterns)

    def chosen(self, rows: Iterable[SuiteRow]) -> list[SuiteRow]:
        fitted = (row.fitted(self.device, self.shrink) for row in rows)
        return [row for row in fitted if self.wants(row.name)]

    def measure(self, probe: str, *arguments: object) -> Measurement:
        try:
            measurement: Measurement = self.worker.call(probe, *arguments)
        except ProbeError as error:
            return Measurement(failure=str(error))
        return measurement
