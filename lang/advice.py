"""`@schedule` as data. The checker reads it, and only the scheduler knows what its names mean."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.formula import Formula
from klc.lang.source import Span

Option = int | str
"""A switch is a `bool`."""


class Setting(NamedTuple):
    """One `name = value`."""

    name: str
    value: Option
    span: Span


@dataclass(frozen=True)
class Advice:
    """One `@schedule`, where it was inlined."""

    span: Span
    statement: Span
    """What stands under it, without any attribute."""
    target: Setting | None
    when: Formula
    """Over the dimensions and scalar parameters of the outermost kernel."""
    settings: tuple[Setting, ...]
    faults: tuple[Diagnostic, ...]
    """Warnings for the parts that could not be read."""

    def covers(self, span: Span) -> bool:
        own = self.statement
        is_inside = own.start <= span.start and span.end <= own.end
        return is_inside and (span.source, span.called_from) == (own.source, own.called_from)


def spelled(value: Option) -> str:
    """As `@schedule` takes it."""
    return f'"{value}"' if isinstance(value, str) else str(value).lower()


def ignored(span: Span, message: str, hint: str = "") -> Diagnostic:
    """The warning for advice that has no effect."""
    return Diagnostic("ignored-schedule", message, (Label(span),), hint, "warning")
