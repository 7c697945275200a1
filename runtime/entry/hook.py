"""Lets native code take over the calls of an object, through CPython's vectorcall protocol.

A class written in Python is called through `__call__`, for which CPython packs the arguments in a
tuple and a dictionary. That would cost as much as all the rest of a small call.
"""

from __future__ import annotations

import ctypes
import sys
from typing import TypeVar

from klc.compiler.abi.structures import EntryHook
from klc.runtime.cpython import python_api

IS_SUPPORTED = sys.implementation.name == "cpython" and object.__basicsize__ == 16
"""The entry reads objects in place and leans on the GIL. Builds without one have larger objects."""

# From CPython's headers.
_HAVE_VECTORCALL = 1 << 11
_TP_MEMBERS = 72
_T_PYSSIZET, _READONLY = 19, 1

_Class = TypeVar("_Class", bound=type)


class _MemberDefinition(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


class _TypeSlot(ctypes.Structure):
    _fields_ = [("slot", ctypes.c_int), ("value", ctypes.POINTER(_MemberDefinition))]


class _TypeSpecification(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        *[(name, ctypes.c_int) for name in ("basic_size", "item_size", "flags")],
        ("slots", ctypes.POINTER(_TypeSlot)),
    ]


_specifications: list[_TypeSpecification] = []
"""CPython keeps pointers into them."""


def with_entry_hook(base: _Class) -> _Class:
    """A subclass of the same name whose instances end in an `EntryHook`.

    While its function is null, calls go to `__call__` as usual.
    """
    if not IS_SUPPORTED:
        return base
    offset = _MemberDefinition(b"__vectorcalloffset__", _T_PYSSIZET, base.__basicsize__, _READONLY)
    specification = _TypeSpecification(
        name=f"{base.__module__}.{base.__name__}".encode(),
        basic_size=base.__basicsize__ + ctypes.sizeof(EntryHook),
        flags=_HAVE_VECTORCALL,
        slots=(_TypeSlot * 2)(_TypeSlot(_TP_MEMBERS, (_MemberDefinition * 2)(offset))),
    )
    _specifications.append(specification)
    new_type = python_api(
        "PyType_FromSpecWithBases", ctypes.py_object, ctypes.c_void_p, ctypes.py_object
    )
    hooked: _Class = new_type(ctypes.addressof(specification), (base,))
    hooked.__doc__ = base.__doc__
    return hooked


def hook_offset(owner: object) -> int:
    return type(owner).__basicsize__ - ctypes.sizeof(EntryHook)
