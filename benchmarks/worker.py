"""A child process that runs probes, and is replaced when one crashes it or hangs."""

from __future__ import annotations

import faulthandler
import multiprocessing
import pkgutil
import sys
import traceback
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any


class ProbeError(Exception):
    """A probe raised, crashed or ran out of time."""


class ProbeProcess:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._child: tuple[BaseProcess, Connection] | None = None

    def call(self, probe: str, *arguments: object) -> Any:
        """Runs `module:function`, from `benchmarks.probes`. Only the child imports it."""
        process, pipe = self._child = self._child or _start()
        try:
            pipe.send((probe, arguments))
            if not pipe.poll(self._timeout):
                self.stop()
                raise ProbeError(f"no answer in {self._timeout:g} s")
            value, failure, usable = pipe.recv()
        except (EOFError, OSError):
            process.join(1)
            self.stop()
            raise ProbeError(f"the process died with status {process.exitcode}") from None
        if not usable:
            self.stop()
        if failure:
            raise ProbeError(failure)
        return value

    def stop(self) -> None:
        """The next call starts a fresh process."""
        if self._child:
            process, pipe = self._child
            process.kill()
            process.join()
            pipe.close()
            self._child = None


def _start() -> tuple[BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    faulthandler.enable()
    while True:
        probe, arguments = pipe.recv()
        try:
            pipe.send((pkgutil.resolve_name(f"benchmarks.probes.{probe}")(*arguments), "", True))
        except Exception as error:
            traceback.print_exc(limit=-4)
            summary = " ".join(f"{type(error).__name__}: {error}".split())
            pipe.send((None, summary[:300], _gpu_is_usable()))


def _gpu_is_usable() -> bool:
    """One bad access on a GPU fails every later call of the process."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
