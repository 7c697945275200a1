"""The exceptions that users catch."""

from __future__ import annotations

from collections.abc import Iterable

from klc.lang.diagnostics import Diagnostic


class Error(Exception):
    """The base of every error that KL raises."""


class CompileError(Error):
    """The source is at fault. `diagnostics` says where and why."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__(self.diagnostics)

    def __str__(self) -> str:
        from klc.lang.render import plain_text

        return plain_text(self.diagnostics)


class CompileWarning(UserWarning):
    """What is found only while code is made for a call, and does not stop it."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        self.diagnostic = diagnostic
        super().__init__(diagnostic)

    def __str__(self) -> str:
        found = self.diagnostic
        return "; ".join(filter(None, [found.message, found.hint])) + f" [{found.code}]"


class ArgumentError(Error):
    """A call's arguments do not fit the kernel. Nothing was written."""


class KernelError(Error):
    """A bounds check or an `assert` failed. The outputs are unspecified."""


class DeviceError(Error):
    """The device is missing, unsupported or out of memory."""


class InternalError(Error):
    """The compiler is at fault. The message names the kernel and the pass."""
