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

from klc.compiler.abi.targets import TARGETS
from klc.lang.errors import DeviceError

if TYPE_CHECKING:
    from klc.runtime.native.gpu import Gpu

_EVENT_WITHOUT_TIMING = 2


class GpuInfo(NamedTuple):
    index: int  # type: ignore[assignment]
    name: str
    arch: str
    multiprocessors: int
    memory: int


class Memory:
    """Device memory that is freed when the last reference to it goes."""

    def __init__(self, device: CudaDevice, size: int) -> None:
        self.address = int(device.call("cuMemAlloc", max(size, 1)))
        weakref.finalize(self, _free, device, self.address).atexit = False


class CudaDevice:
    def __init__(self, index: int) -> None:
        self.info = _describe(index)
        capability = int(self.info.arch.removeprefix("sm_"))
        usable = [
            arch
            for arch, target in TARGETS.items()
            if target.is_gpu and int(arch.removeprefix("sm_")) <= capability
        ]
        if not usable:
            raise DeviceError(f"{self.info.name} is {self.info.arch}, but KL needs sm_80 or later")
        self.arch = usable[-1]
        """The newest architecture that klc knows whose PTX runs here."""
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))

    @cached_property
    def native(self) -> Gpu:
        from klc.runtime.native.gpu import Gpu

        with self._current():
            return Gpu(self.info.index, int(self._context))

    def call(self, function: str, *arguments: object) -> Any:
        """Calls a driver function in this device's context, and gives its result."""
        with self._current():
            return _call(function, *arguments)

    def load(self, ptx: str, symbols: Sequence[str]) -> list[int]:
        """The functions of `ptx`. It is never unloaded, since a CUDA graph may hold them."""
        if not symbols:
            return []
        module = self.call("cuModuleLoadData", ptx.encode() + b"\0")
        return [int(self.call("cuModuleGetFunction", module, name.encode())) for name in symbols]

    def allocate(self, size: int) -> Memory:
        return Memory(self, size)

    def is_capturing(self, stream: int) -> bool:
        return int(self.call("cuStreamIsCapturing", stream)) != 0

    @contextmanager
    def event(self, *, timed: bool = False) -> Iterator[object]:
        event = self.call("cuEventCreate", 0 if timed else _EVENT_WITHOUT_TIMING)
        try:
            yield event
        finally:
            self.call("cuEventDestroy", event)

    def order(self, first: int, then: int) -> None:
        """Makes later work on the stream `then` wait for what is now on the stream `first`."""
        with self.event() as event:
            self.call("cuEventRecord", event, first)
            self.call("cuStreamWaitEvent", then, event, 0)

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
            'no NVIDIA driver was found (libcuda.so.1); the device "sim" runs GPU code without one'
        ) from None
    if status:
        raise _failure("cuInit", status)
    return driver
