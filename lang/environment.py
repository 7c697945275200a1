"""The state of the thread that the checker, the compiler and the simulator count on.

Their results are cached and shared, so they must not depend on what the caller has set.
"""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PYTHON_FRAMES = 20_000
_lock = threading.Lock()
_saved_limits: list[int] = []

_libm = ctypes.CDLL(None)
_FE_DFL_ENV = ctypes.c_void_p(-1)
_FloatEnvironment = ctypes.c_uint64 * 8
"""Room for a `fenv_t`, which has 32 bytes on x86-64 and 8 on aarch64."""


@contextmanager
def standard_environment() -> Iterator[None]:
    """Default floating-point arithmetic, and room to recurse. The caller's settings come back."""
    with default_float_mode(), _deep_recursion():
        yield


@contextmanager
def default_float_mode() -> Iterator[None]:
    """Rounds to nearest, keeps subnormals and traps on nothing, in Python, NumPy and LLVM alike."""
    saved = _FloatEnvironment()
    _libm.fegetenv(saved)
    _libm.fesetenv(_FE_DFL_ENV)
    try:
        yield
    finally:
        _libm.fesetenv(saved)


@contextmanager
def _deep_recursion() -> Iterator[None]:
    """Lets Python recurse as far as a program inside the limits needs."""
    with _lock:
        _saved_limits.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_saved_limits[-1], _PYTHON_FRAMES))
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_saved_limits.pop())
