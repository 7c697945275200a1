"""Collects the syntax errors of one source."""

from __future__ import annotations

from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.source import Source, Span

MAX_FAULTS = 100


class ParseLimitError(Exception):
    """Parsing stops here. The reason is the last diagnostic."""


class SyntaxErrors:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.diagnostics: list[Diagnostic] = []

    def span(self, start: int, end: int) -> Span:
        return Span(self.source, start, end)

    def report(
        self, span: Span, message: str, hint: str = "", *related: Label, code: str = "syntax"
    ) -> None:
        if len(self.diagnostics) == MAX_FAULTS:
            raise self.limit(span, "too many syntax errors to go on", "is this file KL source?")
        self.diagnostics.append(Diagnostic(code, message, (Label(span), *related), hint))

    def limit(self, span: Span, message: str, hint: str) -> ParseLimitError:
        """Reports that a limit was passed, and gives the exception that ends the parse."""
        self.diagnostics.append(Diagnostic("source-limit", message, (Label(span),), hint))
        return ParseLimitError()
