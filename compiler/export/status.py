"""The `KLStatus` that exported functions return, and the native code that words it.

Routines of the export take its address first, and give a `StatusCode`: 0 unless they fill it in.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from itertools import count
from string import Formatter

from klc.compiler.abi.entry import FailureField
from klc.compiler.abi.variant import Site
from klc.compiler.native import libc
from klc.compiler.native.words import (
    StructView,
    Word,
    WordOperand,
    choose,
    each,
    give,
    give_if,
    routine,
    string,
    when,
)

MESSAGE_BYTES = 508


class StatusCode(IntEnum):
    OK = 0
    ARGUMENT_ERROR = 1
    KERNEL_ERROR = 2
    DEVICE_ERROR = 3


class CStatus(ctypes.Structure):
    _fields_ = [("code", ctypes.c_int32), ("message", ctypes.c_char * MESSAGE_BYTES)]


def say(status: Word, *parts: str | Word | tuple[Word]) -> None:
    """Adds text, numbers and C strings, each of those in a tuple, to the message."""
    template, values = "", []
    for part in parts:
        if isinstance(part, str):
            template += part.replace("%", "%%")
        else:
            template += "%s" if isinstance(part, tuple) else "%lld"
            values.append(part[0] if isinstance(part, tuple) else part)
    message = StructView(CStatus, status).message
    used = libc.strlen(message)
    libc.snprintf(message + used, -used + MESSAGE_BYTES, string(template), *values)


@routine
def say_shape(status: Word, extents: Word, rank: Word, step: Word) -> None:
    """`extents` is the address of the outermost, and the next is `step` words on."""
    say(status, "[")
    with each(rank) as axis:
        say(status, (choose(axis, string(", "), string("")),), extents[axis * step])
    say(status, "]")


@contextmanager
def failing(condition: WordOperand, code: StatusCode = StatusCode.ARGUMENT_ERROR) -> Iterator[None]:
    """Returns `code` if the condition holds, after a block that says why."""
    with when(condition):
        yield
        give(code)


def refuse_if(condition: WordOperand, status: Word, *reason: str | Word | tuple[Word]) -> None:
    with failing(condition):
        say(status, *reason)


def attempt(code: Word) -> None:
    """Passes on the failure of another routine."""
    give_if(code, code)


def say_failure(status: Word, record: Word, sites: Iterable[Site]) -> None:
    for site in sites:
        with when(record[FailureField.SITE] == site.key):
            parts: list[str | Word] = [f"{site.file}:{site.line}:{site.column}: "]
            values = count(int(FailureField.VALUES))
            for text, field, _, _ in Formatter().parse(site.message):
                parts += [text] if field is None else [text, record[next(values)]]
            say(status, *parts)
