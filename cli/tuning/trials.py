"""Compiles, checks and times candidates, all on the same arguments."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from klc.cli.call import CommandCall
from klc.compiler import pipeline
from klc.compiler.abi.variant import Request
from klc.compiler.schedule.choices import Choice
from klc.lang.advice import Option
from klc.lang.errors import Error
from klc.lang.ir.traverse import walk
from klc.lang.signature import Generics
from klc.lang.source import Source
from klc.runtime.call.ahead import request_for
from klc.runtime.code.unit import Unit
from klc.runtime.code.variants import request_key
from klc.runtime.devices.architectures import Device, arch_for
from klc.runtime.python.kernel import Kernel
from klc.runtime.python.timing import time_calls

_MOST_OPERATIONS = 15_000
_MOST_GROWTH = 2
"""Code past both would take too much of the search's time to compile."""


class RejectedError(Error):
    """A candidate is wrong, or not worth timing."""


@dataclass(frozen=True, eq=False)
class Trial:
    """A candidate that ran, and gave the right results."""

    source: Source
    consts: Generics
    choices: Mapping[Choice, Option]
    kernel: Kernel
    first_call: float
    """Seconds, which include loading the code and moving the arguments."""


class Rig:
    """The first candidate sets the results that all others must give."""

    def __init__(
        self, call: CommandCall, arguments: Mapping[str, object], device: Device, seconds: float
    ) -> None:
        """`seconds` is how long one timing takes."""
        self._call, self._device, self._seconds = call, device, seconds
        mutable = (each.name for each in call.signature.parameters if each.mutable)
        self._originals: dict[str, Any] = {n: arguments[n] for n in mutable if n in arguments}
        self._copies = {name: np.copy(array) for name, array in self._originals.items()}
        self._arguments = {**arguments, **self._copies}
        self._expected: dict[str, Any] | None = None
        self._most_operations: float = np.inf

    def request(self, consts: Generics) -> Request:
        return request_for(self._call.signature, self.arguments(consts), arch_for(self._device))

    def unit(self, source: Source) -> Unit:
        """Advice changes no signature, and can add no error."""
        unit = self._call.unit
        return Unit(replace(unit.bundle, root=source), unit.signatures, unit.tests)

    def trial(self, source: Source, consts: Generics) -> Trial:
        """Raises `Error` if the candidate fails. Its code stays out of the disk cache."""
        unit, request = self.unit(source), self.request(consts)
        scheduled = pipeline.schedule(unit.program, request)
        plan = pipeline.lowered(scheduled, request)
        size = sum(1 for launch in plan.launches for _ in walk(launch.body))
        if size > self._most_operations:
            raise RejectedError("its code is too long")
        prebuilt = {request_key(request): [pipeline.compiled(plan, request)]}
        kernel = Kernel(replace(unit, prebuilt=prebuilt), request.kernel)
        first_call = self.check(kernel, consts)
        if self._most_operations == np.inf:
            self._most_operations = max(_MOST_OPERATIONS, _MOST_GROWTH * size)
        return Trial(source, consts, scheduled.choices, kernel, first_call)

    def check(self, kernel: Kernel, consts: Generics) -> float:
        """Calls a candidate once, and gives the seconds. Raises `Error` if it is wrong."""
        self._restore_copies()
        began = time.perf_counter()
        returned = kernel(**self.arguments(consts), device=self._device)
        first_call = time.perf_counter() - began
        outputs = self._call.results(returned) | self._copies
        if self._expected is None:
            self._expected = {name: np.copy(array) for name, array in outputs.items()}
        for name, array in outputs.items():
            if not agrees(np.asarray(array), self._expected[name]):
                raise RejectedError(f"its `{name}` differs")
        return first_call

    def seconds(self, trial: Trial) -> float:
        self._restore_copies()
        arguments = self.arguments(trial.consts)
        return time_calls(trial.kernel, arguments, self._device, self._seconds).median

    def race(self, holder: Trial, challenger: Trial, rounds: int) -> tuple[float, float]:
        """The seconds of each, timed in turns, so that a busy spell slows both."""
        times = [(self.seconds(holder), self.seconds(challenger)) for _ in range(rounds)]
        return statistics.median(a for a, _ in times), statistics.median(b for _, b in times)

    def arguments(self, consts: Generics) -> dict[str, object]:
        return {**self._arguments, **consts}

    def _restore_copies(self) -> None:
        for name, copy in self._copies.items():
            np.copyto(copy, self._originals[name])


def agrees(found: np.ndarray[Any, Any], expected: np.ndarray[Any, Any]) -> bool:
    """Whether they differ only as sums in another order do, once rounded to their type."""
    if found.shape != expected.shape or found.dtype.kind in "biu":
        return np.array_equal(found, expected)
    if found.tobytes() == expected.tobytes():
        return True
    wide = np.promote_types(found.dtype, np.float32)
    own = ml_dtypes.finfo(found.dtype)  # type: ignore[no-untyped-call]
    tolerance = max(2 * float(own.eps), float(np.finfo(wide).eps) ** 0.5)
    found, expected = found.astype(wide), expected.astype(wide)
    sizes = np.abs(expected[np.isfinite(expected)])
    # A sum that cancels keeps the error of its terms, so a small element may err as a typical one.
    typical = float(np.mean(sizes, dtype=np.float64)) if sizes.size else 0
    return np.allclose(found, expected, tolerance, tolerance * typical, equal_nan=True)
