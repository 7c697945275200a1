"""What Python tells the fast entry: for each *form* of call, a script of steps that makes it.

A form is all that decides how the arguments are read: their places, Python types, element types
and devices, and any generics given. Shapes, strides, addresses and numbers are no part of it.
Those go into the binder's frame.

A script works on a list of Python objects: None, the arguments, the keywords, and then whatever
its steps make. If a step before the launch does not succeed, the script declines the call.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum, auto

from klc.compiler.abi.structures import words


class ScriptAction(IntEnum):
    """What a step does with the object `source`, the frame at `place`, and its other fields."""

    CALL = 0
    """Makes `function(*objects)`, for the indices in the table `detail`."""
    NEW_TUPLE = auto()
    """Makes a tuple of such objects."""
    REQUIRE_EQUAL = auto()
    """The object must equal the Python object `detail`."""
    REQUIRE_FALSE = auto()
    READ_INTEGER = auto()
    """It must lie from `low` to `high`."""
    READ_REAL = auto()
    """Its bits must lie from `low` to `high`."""
    READ_NUMPY = auto()
    """Its dtype must equal `detail`, and it must have the flags `low` of those in `high`."""
    READ_TORCH = auto()
    """Its device and dtype must be the `DLTensor` `detail`'s. `function` is `storage_offset`."""
    READ_LAYOUT = auto()
    """Of a tuple: an address, a shape, and strides in bytes."""
    READ_TORCH_STREAM = auto()
    """PyTorch's current stream on the GPU `detail`."""
    BIND = auto()
    """Runs the binder's program `detail`."""
    NEW_NUMPY = auto()
    """Makes an aligned array of the dtype `detail`. Its shape is that of the record `batch`,
    unless that is 0, and then the `named` extents at `place`."""
    NEW_ARRAY = auto()
    """Makes `function(shape)` for such a shape, or `detail(shape)` past `high` bytes."""
    SELECT = auto()
    """Finds the candidate that serves the call."""
    LAUNCH = auto()
    """Runs it, on the stream at `place`."""


class ScriptStep(ctypes.Structure):
    """Unless `type` is null, the object must be of just that type. `size` is an element's."""

    _fields_ = words(
        *("action", "source", "type", "place", "function", "detail"),
        *("low", "high", "size", "batch", "named"),
    )


class CallForm(ctypes.Structure):
    """One of a linked list. `steps` is a table, and `result` the index of the object to return."""

    _fields_ = words("next", "positional", "keywords", "steps", "result", "dispatch")


class DispatchTable(ctypes.Structure):
    """The loaded code for some forms. `gpu_failure` is their GPU's failure record, or null."""

    _fields_ = words("frame_size", "candidates", "gpu_failure")


class CodeCandidate(ctypes.Structure):
    """It serves the calls that `selector` accepts, and no program in the table `rivals` does.

    `fail(status, failure record)` is Python, and raises.
    """

    _fields_ = words("selector", "rivals", "slots", "executable", "fail")


class InterpreterState(ctypes.Structure):
    """One for the process: Python objects, and the parts of C interfaces that the entry uses."""

    _fields_ = words(
        *("none", "exception", "open_traces", "interrupt", "hook_offset", "exchange_api"),
        *("array_type", "byte_dtype", "new_array", "set_base"),
    )


class NumpyArray(ctypes.Structure):
    """The start of `PyArrayObject`."""

    _fields_ = [
        *words("references", "type", "data"),
        ("ndim", ctypes.c_int32),
        *words("shape", "strides", "base", "dtype"),
        ("flags", ctypes.c_uint32),
    ]


NUMPY_WRITEABLE, NUMPY_WARN_ON_WRITE = 0x400, 1 << 31
