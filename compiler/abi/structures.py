"""The structures of the services. Native code and Python both take their offsets from here."""

from __future__ import annotations

import ctypes
from typing import Any

from klc.compiler.abi.entry import FAILURE_FIELDS, ContextField

MAX_THREADS = 1024
SPARE_BLOCKS = 4


def words(*names: str, count: int | None = None) -> list[tuple[str, Any]]:
    """Fields of one word each, or arrays of `count` words."""
    return [(name, ctypes.c_int64 * count if count else ctypes.c_int64) for name in names]


class ExecutableRecord(ctypes.Structure):
    """A loaded variant: `Status run(this, i64 *slots, i64 *failure, stream, observer)`.

    `observer(index, finished)`, unless it is null, is called on both sides of each launch.
    On a GPU, `launches` holds a `LoadedLaunch` for each launch.
    """

    _fields_ = words("run", "entry", "gpu", "launches")


class LoadedLaunch(ctypes.Structure):
    """A `CUfunction`, with the numbers of its `LaunchInfo`."""

    _fields_ = words("function", "threads", "shared_bytes", "tensor_maps")


class EntryHook(ctypes.Structure):
    """The end of a kernel's Python object: its vectorcall function, and what that needs.

    `general` is the Python function for the calls that no `CallForm` takes.
    """

    _fields_ = words("function", "first_form", "general")


class EntryContext(ctypes.Structure):
    """`scratch` is the newest live allocation, and `depth` counts them."""

    _fields_ = words(
        *(field.name.lower() for field in ContextField),
        *("scratch", "depth", "executable", "stream", "observer"),
    )


class Scratch(ctypes.Structure):
    """One allocation. A CPU's memory follows this header; a GPU's is at `memory`."""

    _fields_ = words("older", "capacity", "memory")


class Spares(ctypes.Structure):
    _fields_ = words("blocks", count=SPARE_BLOCKS)


class Sleeper(ctypes.Structure):
    """Where a worker waits, with room for any host's `pthread_mutex_t` and `pthread_cond_t`."""

    _fields_ = words("asleep") + words("mutex", "condition", count=8) + words("padding", count=7)


class Share(ctypes.Structure):
    """The tasks from `next` up to `end`. It has a pair of cache lines to itself."""

    _fields_ = words("next", "end") + words("padding", count=14)


class Pool(ctypes.Structure):
    """Each group of fields has a pair of cache lines to itself."""

    _fields_ = [
        *words("threads", "busy", "started"),
        *words("padding_0", count=13),
        *words("job", "workers", "context", "task", "captures", "share_count"),
        *words("padding_1", count=10),
        *words("latch"),
        *words("padding_2", count=15),
        ("shares", Share * MAX_THREADS),
        ("sleepers", Sleeper * MAX_THREADS),
    ]


class Interrupt(ctypes.Structure):
    """The handler of SIGINT that ours stands before, and the main thread's failure record."""

    _fields_ = words("previous", "main_thread") + words("failure", count=FAILURE_FIELDS)


DRIVER_FUNCTIONS = (
    "cuCtxGetCurrent",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuFuncSetAttribute",
    "cuLaunchKernel",
    "cuMemAlloc",
    "cuMemAllocFromPoolAsync",
    "cuMemFree",
    "cuMemFreeAsync",
    "cuMemHostAlloc",
    "cuMemPoolCreate",
    "cuMemPoolSetAttribute",
    "cuMemcpyDtoHAsync",
    "cuStreamSynchronize",
    "cuTensorMapEncodeTiled",
)
DRIVER_VERSION = 12000
"""The version of the CUDA API whose forms of those functions we call."""


class Gpu(ctypes.Structure):
    _fields_ = words("context", "multiprocessors", "failure", "pool", *DRIVER_FUNCTIONS)


DL_CPU, DL_CUDA, DL_CUDA_HOST, DL_CUDA_MANAGED = 1, 2, 3, 13


class DLTensor(ctypes.Structure):
    """DLPack's, with its small structures flattened."""

    _fields_ = [
        *words("data"),
        *[(name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")],
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        *words("shape", "strides", "byte_offset"),
    ]
