"""Calls CPython's own C functions."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any


def python_api(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    """The function `name`. Setting types on `ctypes.pythonapi` would change them for everyone."""
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


capsule_pointer = python_api(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)
_capsule_name = python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)


def capsule_name(thing: object) -> bytes | None:
    """None for anything but a capsule that has a name."""
    return _capsule_name(thing) if type(thing).__name__ == "PyCapsule" else None
