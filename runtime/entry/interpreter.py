"""Sets up the native fast entry in this interpreter, with the C interfaces that it may trust."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from klc.compiler.abi.script import (
    NUMPY_WARN_ON_WRITE,
    NUMPY_WRITEABLE,
    InterpreterState,
    NumpyArray,
)
from klc.compiler.abi.structures import EntryHook
from klc.runtime.cpython import capsule_name, capsule_pointer
from klc.runtime.entry.hook import hook_offset
from klc.runtime.native import services, tracing

_NUMPY_ABI = 0x2000000
_ABI_VERSION, _NEW_FROM_DESCR, _SET_BASE_OBJECT = 0, 94, 282
"""Places in NumPy's table of C functions."""
_BYTE = np.dtype(np.uint8)


def install_entry(kernel: object, general: Callable[..., Any]) -> EntryHook:
    """Sends the calls of `kernel` to the native entry. It must keep `general` alive."""
    _state().hook_offset = offset = hook_offset(kernel)
    hook = EntryHook.from_address(id(kernel) + offset)
    hook.general = id(general)
    hook.function = services.symbol("entry", "fast_entry")
    return hook


@cache
def _state() -> InterpreterState:
    state = InterpreterState.from_address(services.symbol("entry", "interpreter"))
    state.none, state.exception = id(None), id(Exception)
    state.open_traces = ctypes.addressof(tracing.active)
    state.interrupt = ctypes.addressof(services.interrupt())
    return state


@cache
def knows_numpy() -> bool:
    """Whether the entry may read and make NumPy's arrays itself. If so, it is now ready to."""
    try:
        capsule = import_module("numpy._core._multiarray_umath")._ARRAY_API
        functions = ctypes.cast(capsule_pointer(capsule, None), ctypes.POINTER(ctypes.c_void_p))
    except (ImportError, AttributeError, ValueError):
        return False
    version = ctypes.PYFUNCTYPE(ctypes.c_uint)(functions[_ABI_VERSION])()
    if version != _NUMPY_ABI or not _has_known_layout():
        return False
    state = _state()
    state.array_type, state.byte_dtype = id(np.ndarray), id(_BYTE)
    state.new_array, state.set_base = functions[_NEW_FROM_DESCR], functions[_SET_BASE_OBJECT]
    return True


def _has_known_layout() -> bool:
    """Compares what `NumpyArray` reads in some arrays with what they say of themselves."""
    whole = np.empty((3, 5, 7), np.float32)
    if np.ndarray.__basicsize__ < ctypes.sizeof(NumpyArray):
        return False
    for array in (whole[1:, ::-2], np.broadcast_to(whole[0, 0], (2, 7))):
        seen = NumpyArray.from_address(id(array))
        address, is_read_only = array.__array_interface__["data"]
        is_writeable = seen.flags & (NUMPY_WRITEABLE | NUMPY_WARN_ON_WRITE) == NUMPY_WRITEABLE
        fields = seen.data, seen.ndim, seen.base, seen.dtype, is_writeable
        # Only once the fields around them agree is it safe to follow the two pointers.
        if fields != (address, array.ndim, id(array.base), id(array.dtype), not is_read_only):
            return False
        axes = ctypes.c_int64 * array.ndim
        shape, strides = (
            tuple(axes.from_address(seen.shape)),
            tuple(axes.from_address(seen.strides)),
        )
        if shape != array.shape or strides != array.strides:
            return False
    return True


@cache
def knows_torch() -> bool:
    """Whether PyTorch has version 1 of DLPack's C interface. If so, the entry now uses it."""
    capsule = getattr(sys.modules["torch"].Tensor, "__dlpack_c_exchange_api__", None)
    if (name := capsule_name(capsule)) != b"dlpack_exchange_api":
        return False
    exchange_api = capsule_pointer(capsule, name)
    if ctypes.c_uint32.from_address(exchange_api).value != 1:
        return False
    _state().exchange_api = exchange_api
    return True
