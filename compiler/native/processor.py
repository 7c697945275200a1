"""What differs between x86-64 and aarch64: the floating-point mode, and the hint to spin."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from klc.compiler.native.words import (
    Word,
    WordOperand,
    current_module,
    intrinsic,
    load,
    pointer,
    stack,
    store,
    when,
)

IEEE_MODES = {"x86_64": 0x1F80, "aarch64": 0}
"""Round to nearest, keep subnormals, trap on nothing."""

X86_STATUS_FLAGS = 0x3F


def _is_x86() -> bool:
    return current_module().target.family == "x86_64"


def pause() -> None:
    if _is_x86():
        intrinsic("x86.sse2.pause", "void")
    else:
        intrinsic("aarch64.isb", "void", ("i32", 15))


def _float_mode() -> Word:
    if not _is_x86():
        return Word(intrinsic("aarch64.get.fpcr", "i64"))
    cell = stack(1)
    intrinsic("x86.sse.stmxcsr", "void", ("ptr", pointer(cell)))
    return load(cell, 4) & ~X86_STATUS_FLAGS


def _set_float_mode(mode: WordOperand) -> None:
    if _is_x86():
        cell = stack(1)
        store(cell, mode, 4)
        intrinsic("x86.sse.ldmxcsr", "void", ("ptr", pointer(cell)))
    else:
        intrinsic("aarch64.set.fpcr", "void", ("i64", mode))


@contextmanager
def ieee_arithmetic() -> Iterator[None]:
    """Sets the default mode and restores the caller's. Writing it is slow, and seldom needed."""
    wanted, found = IEEE_MODES[current_module().target.family], _float_mode()
    with when(found != wanted):
        _set_float_mode(wanted)
    yield
    with when(found != wanted):
        _set_float_mode(found)
