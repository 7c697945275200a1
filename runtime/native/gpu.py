"""Runs variants on an NVIDIA GPU. Native code calls the driver, at addresses from cuda-python."""

from __future__ import annotations

import ctypes
import weakref
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from klc.compiler.abi import structures
from klc.compiler.abi.entry import FAILURE_FIELDS, FailureField, Status
from klc.compiler.abi.slots import Slots
from klc.compiler.abi.variant import Variant
from klc.lang.errors import DeviceError
from klc.runtime.native import services
from klc.runtime.native.executable import Executable, Failure, FailureRecord

_Prepare = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
_ElapsedTime = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)


def _driver_error(code: int) -> DeviceError:
    return DeviceError(f"the CUDA driver reported {driver.CUresult(code).name}")


def _checked(answer: tuple[Any, ...]) -> Any:
    """The first output of a cuda-python call."""
    if answer[0]:
        raise _driver_error(int(answer[0]))
    return answer[1] if len(answer) > 1 else None


def _function_address(name: str) -> int:
    """The function as `DRIVER_VERSION` has it. To such a one, stream 0 is the legacy stream."""
    address = _checked(driver.cuGetProcAddress(name.encode(), structures.DRIVER_VERSION, 0))
    if not address:
        raise DeviceError(f"the NVIDIA driver is too old: it lacks {name}")
    return int(address)


class GpuServices:
    """One device's failure record and pool of scratch memory. They last as long as the process."""

    def __init__(self, ordinal: int, context: int) -> None:
        self.ordinal = ordinal
        functions = {name: _function_address(name) for name in structures.DRIVER_FUNCTIONS}
        self.native = structures.Gpu(context=context, **functions)
        prepare = _Prepare(services.symbol("cuda", "prepare_gpu"))
        if status := prepare(ctypes.addressof(self.native), ordinal):
            raise _driver_error(status - Status.DRIVER)
        self._record = FailureRecord.from_address(self.native.failure)
        self.has_memory_pools = bool(self.native.pool)

    @contextmanager
    def current(self) -> Iterator[None]:
        _checked(driver.cuCtxPushCurrent(driver.CUcontext(self.native.context)))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    def take_failure(self) -> Failure | None:
        """What a launch has reported, if anything. It is reported once."""
        if not self._record[FailureField.CLAIMED]:
            return None
        with self.current():
            _checked(driver.cuCtxSynchronize())
        failure = tuple(self._record[FailureField.SITE :])
        self._record[:] = [0] * FAILURE_FIELDS
        return failure if failure[0] else None


class _TimedEvent:
    def __init__(self, stream: int) -> None:
        self.handle = _checked(driver.cuEventCreate(0))
        weakref.finalize(self, driver.cuEventDestroy, self.handle).atexit = False
        _checked(driver.cuEventRecord(self.handle, stream or driver.CU_STREAM_LEGACY))


class GpuClock:
    device = "cuda"

    def __init__(self, gpu: GpuServices, stream: int) -> None:
        self._gpu, self._stream = gpu, stream

    def mark(self) -> _TimedEvent:
        with self._gpu.current():
            return _TimedEvent(self._stream)

    def microseconds(self, start: _TimedEvent, end: _TimedEvent) -> float:
        with self._gpu.current():
            for event in (start, end):
                _checked(driver.cuEventSynchronize(event.handle))
            # From version 13, cuda-python's wrapper needs a form that drivers before 12.8 lack.
            elapsed_time = _ElapsedTime(_function_address("cuEventElapsedTime"))
            milliseconds = ctypes.c_float()
            _checked(
                (elapsed_time(ctypes.byref(milliseconds), int(start.handle), int(end.handle)),)
            )
            return 1000 * milliseconds.value


class GpuExecutable(Executable):
    """`functions` holds a `CUfunction` for each launch. Their module must outlive this."""

    gpu: GpuServices

    def __init__(self, variant: Variant, gpu: GpuServices, functions: Sequence[int]) -> None:
        super().__init__(variant, services.symbol("cuda", "run_on_gpu"))
        self.gpu = gpu
        self._launches = array("Q")
        for function, launch in zip(functions, variant.launches, strict=True):
            self._launches.extend(
                (function, launch.threads, launch.shared_bytes, launch.tensor_maps)
            )
        self.native.gpu = ctypes.addressof(gpu.native)
        self.native.launches = self._launches.buffer_info()[0]

    def run(self, slots: Slots, stream: int) -> Failure | None:
        """Enqueues the work. A check that fails in it shows in a later `take_failure`."""
        return self._call(slots, 0, stream, GpuClock(self.gpu, stream))

    def outcome(self, status: int, record: int) -> Failure:
        if status == Status.OUT_OF_MEMORY:
            raise DeviceError("the GPU is out of memory for the kernel's temporary tensors")
        if status != Status.FAILED:
            raise _driver_error(status - Status.DRIVER)
        if failure := self.gpu.take_failure():
            return failure
        raise DeviceError("the call was cut short, because a kernel of another thread failed")
