"""Sets up the native fast entry in this interpreter, and makes Python functions of it."""

from __future__ import annotations

import ctypes
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from types import ModuleType, NoneType
from typing import Any

import numpy as np

from klc.compiler.abi.records import Interpreter, Kind
from klc.lang.elements import Elem
from klc.runtime.native import readers, services, tracing

IS_SUPPORTED = sys.implementation.name == "cpython" and object.__basicsize__ == 16
"""The entry reads objects in place and leans on the GIL. Builds without one have larger objects."""

FASTCALL_WITH_KEYWORDS = 0x80 | 0x02

KINDS: dict[type, Kind] = {
    np.ndarray: Kind.NUMPY,
    **dict.fromkeys((float, np.float64, np.float32), Kind.FLOAT),
    **dict.fromkeys((int, np.int64, np.int32), Kind.INTEGER),
    tuple: Kind.TUPLE,
    **dict.fromkeys((bool, NoneType, str, Elem), Kind.CONSTANT),
}

READERS: dict[type, Callable[[Any], tuple[int, ...]]] = dict.fromkeys(
    (array, bytearray, bytes, memoryview), readers.read_buffer
)
KINDS.update(dict.fromkeys(READERS, Kind.FOREIGN))

_lent: list[object] = []
"""What native code points to. Nothing leaves this list."""


class _MethodDefinition(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


def _python_api(name: str, result: Any, *parameters: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


_new_function = _python_api(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)
_open_capsule = _python_api(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)


def table(rows: Iterable[Sequence[int]]) -> array[int]:
    """A count of rows, then the rows."""
    listed = list(rows)
    return array("Q", [len(listed), *(word % 2**64 for row in listed for word in row)])


def _lend(thing: object) -> int:
    _lent.append(thing)
    return thing.buffer_info()[0] if isinstance(thing, array) else id(thing)


def _publish_kinds(state: Interpreter) -> None:
    rows = [(id(known), kind, id(READERS.get(known))) for known, kind in list(KINDS.items())]
    state.kinds = _lend(table(rows))


@cache
def _state() -> Interpreter:
    state = Interpreter.from_address(services.symbol("entry", "interpreter"))
    state.none, state.true, state.exception = id(None), id(True), id(Exception)
    state.open_traces = ctypes.addressof(tracing.active)
    state.interrupt = ctypes.addressof(services.interrupt())
    state.watch_for_interrupts = _lend(services.watch_for_interrupts)
    _publish_kinds(state)
    return state


@cache
def _meet_torch(torch: ModuleType) -> None:
    """Teaches the entry about tensors, if this PyTorch has version 1 of DLPack's C interface."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return
    exchange_api = _open_capsule(capsule, b"dlpack_exchange_api")
    if ctypes.c_uint32.from_address(exchange_api).value != 1:
        return
    state = _state()
    state.exchange_api = exchange_api
    state.requires_grad = _lend(sys.intern("requires_grad"))
    state.is_neg = _lend(torch.Tensor.is_neg)
    state.is_grad_enabled = _lend(torch.is_grad_enabled)
    state.increment_version = _lend(torch.autograd.graph.increment_version)
    KINDS.update(dict.fromkeys((torch.Tensor, torch.nn.Parameter), Kind.TORCH))
    _publish_kinds(state)


@cache
def _meet_cupy(cupy: ModuleType) -> None:
    READERS[cupy.ndarray], KINDS[cupy.ndarray] = readers.read_cupy, Kind.FOREIGN
    _publish_kinds(_state())


_FRAMEWORKS = {"torch": _meet_torch, "cupy": _meet_cupy}


def can_read(things: Iterable[object]) -> bool:
    """Whether the entry knows the types of all these leaves."""
    if not IS_SUPPORTED:
        return False
    for thing in things:
        if (package := type(thing).__module__.partition(".")[0]) in _FRAMEWORKS:
            _FRAMEWORKS[package](sys.modules[package])
        if type(thing) not in KINDS:
            return False
    return True


@cache
def _definition(routine: str) -> int:
    _state()
    definition = _MethodDefinition(b"kernel", services.symbol("entry", routine))
    definition.flags = FASTCALL_WITH_KEYWORDS
    _lent.append(definition)
    return ctypes.addressof(definition)


def native_function(routine: str, first_argument: object = None) -> Callable[..., Any]:
    function: Callable[..., Any] = _new_function(_definition(routine), first_argument, None)
    return function
