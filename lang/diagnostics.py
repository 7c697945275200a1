"""Diagnostics as data. `klc.lang.render` is the one place that draws them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from klc.lang.source import Span


@dataclass(frozen=True)
class Label:
    """A place in the source, with what to say of it."""

    span: Span
    text: str = ""


@dataclass(frozen=True)
class Diagnostic:
    """One error or warning."""

    code: str
    """Stable and readable, such as `shape-mismatch`. `klc explain` knows each one."""
    message: str
    labels: tuple[Label, ...]
    """The first marks the fault; the others mark what bears on it."""
    hint: str = ""
    """What to write instead."""
    severity: Literal["error", "warning"] = "error"

    @property
    def span(self) -> Span:
        return self.labels[0].span

    @property
    def file(self) -> str:
        return self.span.source.path

    @property
    def line(self) -> int:
        return self.span.line

    @property
    def column(self) -> int:
        return self.span.column
