"""Describes, for the fast entry, arrays that native code cannot look into.

A reader gives an array's address, then integers that tell all else about it.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def read_buffer(buffer: Any) -> tuple[int, ...]:
    array = np.asarray(memoryview(buffer))
    dtype, address = array.dtype, array.__array_interface__["data"][0]
    return address, dtype.num, dtype.isnative, array.flags.writeable, *array.shape, *array.strides


def read_cupy(array: Any) -> tuple[int, ...]:
    """The stream is part of the description, so a record serves one stream."""
    place = array.device.id, cupy_stream(array)
    return array.data.ptr, array.dtype.num, *place, *array.shape, *array.strides


def cupy_stream(array: Any) -> int:
    return int(sys.modules["cupy"].cuda.get_current_stream(array.device.id).ptr)
