"""How many CPU threads kernels may use."""

from __future__ import annotations

import operator
import os

from klc.compiler.abi.structures import MAX_THREADS
from klc.lang.errors import ArgumentError
from klc.runtime.errors import shown
from klc.runtime.native import services

_is_settled = False


def set_num_threads(count: int) -> None:
    """Sets how many threads CPU kernels use. Their results do not depend on it."""
    _set(count, "the number of threads")


def get_num_threads() -> int:
    """How many threads CPU kernels use."""
    apply_thread_setting()
    return services.threads()


def apply_thread_setting() -> None:
    """Applies `KLC_NUM_THREADS`, unless the number has been set already."""
    if not _is_settled and (text := os.environ.get("KLC_NUM_THREADS", "").strip()):
        _set(int(text) if text.isdecimal() and len(text) < 10 else text, "KLC_NUM_THREADS")


def _set(count: int | str, subject: str) -> None:
    global _is_settled
    if not hasattr(count, "__index__") or not 1 <= operator.index(count) <= MAX_THREADS:
        raise ArgumentError(
            f"{subject} must be a whole number from 1 to {MAX_THREADS}, not {shown(count)}"
        )
    services.set_threads(operator.index(count))
    _is_settled = True
