"""What the services of both devices do alike."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from klc.compiler.abi.entry import FailureField, Status
from klc.compiler.abi.structures import ExecutableRecord
from klc.compiler.native import libc
from klc.compiler.native.processor import ieee_arithmetic
from klc.compiler.native.words import StructView, Word, atomic_load, choose, loop, when


def enter(context: StructView, slots: Word) -> Word:
    """Calls the entry, and frees the scratch that it leaves."""
    context.print = libc.dprintf.address
    with ieee_arithmetic():
        executable = StructView(ExecutableRecord, context.executable)
        status = executable.entry(context.address, slots).as_int()
    with loop() as leave_if:
        leave_if(context.scratch == 0)
        context.release(context.address)
    return status


def has_failed(context: StructView) -> Word:
    return atomic_load(context.failure + 8 * FailureField.CLAIMED) != 0


def status_of(context: StructView) -> Word:
    return choose(has_failed(context), Status.FAILED, Status.OK)


@contextmanager
def observed(context: StructView, launch: Word) -> Iterator[None]:
    with when(context.observer):
        context.observer(launch, False)
    yield
    with when(context.observer):
        context.observer(launch, True)
