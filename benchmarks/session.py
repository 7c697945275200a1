"""The options of one run, and the worker that measures for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeVar

from benchmarks.attention_rows import AttentionRow
from benchmarks.product_rows import ProductRow
from benchmarks.results import Measurement
from benchmarks.rows import SuiteRow
from benchmarks.worker import ProbeError, ProbeProcess

Row = TypeVar("Row", SuiteRow, ProductRow, AttentionRow)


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
    held_out: bool
    worker: ProbeProcess

    def wants(self, name: str) -> bool:
        return any(pattern in name for pattern in self.patterns)

    def chosen(self, rows: Iterable[Row]) -> list[Row]:
        """The wanted rows, fitted to this run. Of several with one name, the last counts."""
        fitted = (row.fitted(self.device, self.shrink) for row in rows)
        return list({row.name: row for row in fitted if self.wants(row.name)}.values())

    def measure(self, probe: str, *arguments: object) -> Measurement:
        try:
            measurement: Measurement = self.worker.call(probe, *arguments)
        except ProbeError as error:
            return Measurement(failure=str(error))
        return measurement

    def side_by_side(self, probe: str, jobs: Sequence[tuple[object, ...]], alone: int) -> None:
        """Fills disk caches from several processes, before anything is timed.

        The first use of `torch.compile` probes the machine and builds headers that all share, so
        the first `alone` jobs run before the others.
        """
        if (count := min(self.threads * 3 // 4, len(jobs) // 2)) > 1:
            # A side that fails will fail again when it is timed, and is reported then.
            list(self.outcomes(probe, jobs[:alone], 1))
            list(self.outcomes(probe, jobs[alone:], count))

    def outcomes(self, probe: str, jobs: Sequence[tuple[object, ...]], count: int) -> Iterator[Any]:
        """What each job gives, or its `ProbeError`, from `count` processes of their own."""
        idle: SimpleQueue[ProbeProcess] = SimpleQueue()
        workers = [ProbeProcess(self.timeout) for _ in range(count)]
        for worker in workers:
            idle.put(worker)

        def outcome(arguments: tuple[object, ...]) -> Any:
            worker = idle.get()
            try:
                return worker.call(probe, *arguments)
            except ProbeError as error:
                return error
            finally:
                idle.put(worker)

        try:
            with ThreadPoolExecutor(count) as pool:
                yield from pool.map(outcome, jobs)
        finally:
            for worker in workers:
                worker.stop()
