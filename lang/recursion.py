"""Room on Python's stack for the recursive walks of the checker, compiler and simulator."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PYTHON_FRAMES = 20_000
_lock = threading.Lock()
_saved_limits: list[int] = []


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Lets Python recurse as far as a program inside the limits needs."""
    with _lock:
        _saved_limits.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_saved_limits[-1], _PYTHON_FRAMES))
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(_saved_limits.pop())
