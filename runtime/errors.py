"""The errors of calls and modules, and how they are worded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from klc.compiler.abi.variant import Site
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.errors import ArgumentError, Error, KernelError
from klc.lang.signature import Signature
from klc.lang.source import Source, Span


class ModuleError(Error):
    """A `.klm` file is damaged, too large, or of a newer format."""


class Misfit(Exception):
    """An argument is at fault. `argument_error` adds the kernel that it was meant for."""


@contextmanager
def about(name: str) -> Iterator[None]:
    """Makes `name` the subject of a fault."""
    try:
        yield
    except Misfit as fault:
        raise Misfit(f"`{name}` {fault}") from None


def argument_error(signature: Signature, reason: object) -> ArgumentError:
    return ArgumentError(
        f"{signature.name}: {reason}\n  {signature.text}\n  at {signature.file}:{signature.line}"
    )


def spelled(shape: Iterable[object]) -> str:
    """A shape as KL writes it."""
    return f"[{', '.join(map(str, shape))}]"


def shown(value: object) -> str:
    """Its `repr`, unless that is a number of great length, or holds one that Python won't print."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    try:
        return repr(value)
    except ValueError:
        return described(value)


def text_of(value: object) -> str:
    """Its `str`, for something that may be named by text."""
    try:
        return str(value)
    except ValueError:
        return described(value)


def described(value: object) -> str:
    shape = getattr(value, "shape", None)
    extents = f" and shape {spelled(shape)}" if isinstance(shape, tuple) else ""
    return f"a value of type {type(value).__name__}{extents}"


class LocatedKernelError(KernelError):
    """A `KernelError` that knows its place in the source."""

    def __init__(self, site: Site, values: Sequence[int]) -> None:
        super().__init__(site, tuple(values))
        self._site = site
        self._message = site.message.format(*values)

    @property
    def diagnostic(self) -> Diagnostic:
        site = self._site
        start = site.line - 1 + site.column - 1
        source = Source(site.file, "\n" * (site.line - 1) + site.source_line)
        label = Label(Span(source, start, min(start + site.width, len(source.text))))
        return Diagnostic("check-failed", self._message, (label,))

    def __str__(self) -> str:
        from klc.lang.render import plain_text

        return plain_text([self.diagnostic])
