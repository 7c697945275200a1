"""The CUDA driver, through cuda-python, which is imported on first use.

All work is done in a device's primary context, the one that PyTorch, CuPy and JAX share.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from klc.compiler.abi.structures import DRIVER_VERSION
from klc.compiler.abi.targets import TARGETS, Target
from klc.lang.errors import DeviceError

if TYPE_CHECKING:
    from klc.runtime.native.gpu import GpuClock, GpuServices

_EVENT_WITHOUT_TIMING = 2

LEGACY_STREAM = 1
"""The handle of what KL and the frameworks call stream 0.

An environment variable can make cuda-python take 0 for the calling thread's own stream.
"""

FIRST_CUDA = {"sm_90": 12010, "sm_90a": 12010, "sm_100": 12070, "sm_120": 12080}
"""The first driver that reads an architecture's PTX, where that is later than `DRIVER_VERSION`."""


class GpuInfo(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str
    arch: str
    multiprocessors: int
    memory: int


class DeviceMemory:
    """Device memory that is freed when the last reference to it goes."""

    def __init__(self, device: CudaDevice, size: int) -> None:
        self.address = int(device.call("cuMemAlloc", max(size, 1)))
        weakref.finalize(self, _free, device, self.address).atexit = False


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.info = _describe(index)
        usable = _usable_archs(self.info.arch, _call("cuDriverGetVersion"))
        if not usable:
            raise DeviceError(f"{self.info.name} is {self.info.arch}, but KL needs sm_80 or later")
        self.arch = chosen_arch(usable, self.info.name)
        """The architecture to generate code for."""
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))

    @cached_property
    def services(self) -> GpuServices:
        from klc.runtime.native.gpu import GpuServices

        with self._current():
            return GpuServices(self.info.index, int(self._context))

    def call(self, function: str, *arguments: object, stream: int | None = None) -> Any:
        """Calls a driver function in this device's context, and gives its result.

        `stream` becomes its last argument.
        """
        if stream is not None:
            arguments = (*arguments, stream or LEGACY_STREAM)
        with self._current():
            return _call(function, *arguments)

    def load(self, ptx: str, symbols: Sequence[str]) -> list[int]:
        """The functions of `ptx`. It is never unloaded, since a CUDA graph may hold them."""
        if not symbols:
            return []
        module = self.call("cuModuleLoadData", ptx.encode() + b"\0")
        return [int(self.call("cuModuleGetFunction", module, name.encode())) for name in symbols]

    def allocate(self, size: int) -> DeviceMemory:
        return DeviceMemory(self, size)

    @contextmanager
    def temporary(self, size: int, stream: int) -> Iterator[int]:
        """Gives the address of memory for the work that the block puts on `stream`."""
        if self.services.has_memory_pools:
            address = int(self.call("cuMemAllocAsync", size, stream=stream))
            try:
                yield address
            finally:
                self.call("cuMemFreeAsync", address, stream=stream)
        else:
            address = int(self.call("cuMemAlloc", size))
            try:
                yield address
            finally:
                self.call("cuStreamSynchronize", stream=stream)
                self.call("cuMemFree", address)

    def clock(self, stream: int) -> GpuClock:
        from klc.runtime.native.gpu import GpuClock

        return GpuClock(self.services, stream)

    def is_capturing(self, stream: int) -> bool:
        # The legacy stream never is, and asking about it is an error while some others are.
        return stream > LEGACY_STREAM and int(self.call("cuStreamIsCapturing", stream=stream)) != 0

    def mark(self, stream: int) -> object:
        """An event after the work that is now on `stream`. The caller must destroy it."""
        event = self.call("cuEventCreate", _EVENT_WITHOUT_TIMING)
        self.call("cuEventRecord", event, stream=stream)
        return event

    def discard_if_passed(self, event: object) -> bool:
        """Destroys `event` and gives true, unless the work before it has still to finish."""
        driver = _driver()
        with suppress(DeviceError), self._current():
            if driver.cuEventQuery(event)[0] == driver.CUresult.CUDA_ERROR_NOT_READY:
                return False
            driver.cuEventDestroy(event)
        return True

    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for what is now on the stream `first`."""
        event = self.mark(first)
        try:
            self.call("cuStreamWaitEvent", then or LEGACY_STREAM, event, 0)
        finally:
            self.call("cuEventDestroy", event)

    @contextmanager
    def _current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _driver().cuCtxPopCurrent()


_opened: dict[int, CudaDevice] = {}
_opening = threading.Lock()
_opened_by = os.getpid()


def chosen_arch(usable: Sequence[str], device: str) -> str:
    """The first of `usable`, unless `KLC_CUDA_ARCH` asks for another."""
    chosen = os.environ.get("KLC_CUDA_ARCH") or usable[0]
    if chosen not in usable:
        raise DeviceError(
            f"KLC_CUDA_ARCH is {chosen!r}, but {device} runs only {', '.join(usable)}"
        )
    return chosen


def _usable_archs(own: str, driver: int) -> list[str]:
    """Those that klc knows whose PTX runs on a GPU of architecture `own`, the newest first."""

    def runs(target: Target) -> bool:
        if target.portable_arch is not None:
            return target.portable_arch == own
        return target.capability <= int(own.removeprefix("sm_"))

    known = [arch for arch, target in TARGETS.items() if target.is_gpu and runs(target)]
    return [arch for arch in reversed(known) if FIRST_CUDA.get(arch, DRIVER_VERSION) <= driver]


def gpu(index: int) -> CudaDevice:
    global _opened_by
    if _opened and _opened_by != os.getpid():
        raise DeviceError(
            "CUDA does not survive `fork`, and this process's parent has used it; "
            'start workers with the "spawn" method'
        )
    if index not in _opened:
        with _opening:
            if index not in _opened:
                device = CudaDevice(index)
                _opened_by = os.getpid()
                _opened[index] = device
    return _opened[index]


def opened_gpus() -> list[CudaDevice]:
    """The devices that this process has run kernels on."""
    return list(_opened.values()) if _opened_by == os.getpid() else []


def ignore_captures() -> None:
    """Lets this thread query events, which would spoil a graph that another is capturing."""
    relaxed = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    _call("cuThreadExchangeStreamCaptureMode", relaxed)


def describe_gpus() -> list[GpuInfo]:
    return [_describe(index) for index in range(_call("cuDeviceGetCount"))]


def driver_version() -> str:
    """The newest CUDA that the driver supports."""
    major, minor = divmod(_call("cuDriverGetVersion"), 1000)
    return f"{major}.{minor // 10}"


def _describe(index: int) -> GpuInfo:
    if index >= (count := _call("cuDeviceGetCount")):
        raise DeviceError(f"there is no cuda:{index}; the number of GPUs here is {count}")
    device = _call("cuDeviceGet", index)
    attributes = _driver().CUdevice_attribute
    major, minor, multiprocessors = (
        _call("cuDeviceGetAttribute", getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    name = _call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
    memory = _call("cuDeviceTotalMem", device)
    return GpuInfo(index, name, f"sm_{major}{minor}", multiprocessors, memory)


def _free(device: CudaDevice, address: int) -> None:
    # Nobody is there to hear of a failure, which would mean that the context is gone anyway.
    with suppress(DeviceError):
        device.call("cuMemFree", address)


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        raise _failure(function, status)
    return results[0] if results else None


def _failure(function: str, status: Any) -> DeviceError:
    reasons = {
        "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory",
        "CUDA_ERROR_NO_DEVICE": "the NVIDIA driver finds no GPU",
        "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "the NVIDIA driver is too old for this code",
    }
    reason = reasons.get(status.name, "the NVIDIA driver failed")
    return DeviceError(f"{reason}: {function} gave {status.name}")


@cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except ImportError as error:
        raise DeviceError(f"GPUs need the package cuda-python: {error}") from None
    except (RuntimeError, OSError):
        raise DeviceError(
            "no NVIDIA driver was found (libcuda.so.1, version 525 or later); "
            'the device "sim" runs GPU code without one'
        ) from None
    if status:
        raise _failure("cuInit", status)
    if driver.cuDriverGetVersion()[1] < DRIVER_VERSION:
        raise DeviceError("the NVIDIA driver is too old: KL needs version 525 or later")
    return driver
