"""Runs the search of `klc tune` on a corpus case, with its data kept on the device."""

from __future__ import annotations

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.corpus import CorpusRow
from benchmarks.probes.corpus import CorpusWork, source_of
from benchmarks.probes.timing import median_seconds, timed_once
from klc.cli.call import CommandCall
from klc.cli.tuning.search import Search
from klc.cli.tuning.trials import RejectedError, Rig, Trial
from klc.lang.signature import Generics
from klc.runtime.python.kernel import Kernel

TIMING_SECONDS = {"cpu": 0.02, "cuda": 0.005}


def search(
    row: CorpusRow, device: str, scale: str, seconds: float
) -> tuple[float, float, list[str]]:
    """The seconds of a call before and after, and the `@schedule` lines that were found."""
    with _device_to_itself():
        work = CorpusWork(row, device, scale)
    call = CommandCall.parse(source_of(row.set), [row.kernel], None, None)
    searching = Search(
        _CorpusRig(call, work), call.signature, call.unit.bundle.root, lambda _: None
    )
    found = searching.run([{}], seconds)
    return found.before, found.after, list(found.lines.values())


class _CorpusRig(Rig):
    def __init__(self, call: CommandCall, work: CorpusWork) -> None:
        super().__init__(call, {}, work.device, TIMING_SECONDS[work.device])
        self._work = work

    def arguments(self, consts: Generics) -> dict[str, object]:
        with _device_to_itself():
            return self._work.arguments()

    def check(self, kernel: Kernel, consts: Generics) -> float:
        with _device_to_itself():
            returned, seconds = timed_once(self._work.call_of(kernel), self._device)
            if failure := self._work.failure(returned, is_peer=False):
                raise RejectedError(failure)
            torch.cuda.empty_cache()
        return seconds

    def seconds(self, trial: Trial) -> float:
        with _device_to_itself():
            return median_seconds(self._work.call_of(trial.kernel), self._device, self._seconds)


@contextmanager
def _device_to_itself() -> Iterator[None]:
    """Several searches share a GPU, since each spends most of its time compiling."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
