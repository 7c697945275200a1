"""Turns the faults of many elaborations into one list that says each thing once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from klc.lang.check.model.modules import is_library
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.signature import Generics
from klc.lang.source import Source, Span


def key(diagnostic: Diagnostic) -> Hashable:
    """What is equal for two reports of one mistake."""
    span = diagnostic.span
    return diagnostic.code, span.source.path, span.start, span.end


def blamed(diagnostic: Diagnostic, root: Source) -> Diagnostic:
    """The diagnostic, pointing first at the user's call if the fault is inside the library."""
    for span in _chain(diagnostic.span):
        if span.source is root or not is_library(span.source):
            if span is diagnostic.span:
                break
            inner = Label(replace(diagnostic.span, called_from=None), "inside the library")
            return replace(diagnostic, labels=(Label(span), inner))
    return diagnostic


def across_choices(results: Sequence[tuple[Generics, Sequence[Diagnostic]]]) -> list[Diagnostic]:
    """Each fault once. One that only some choices of generics have says which was the first."""
    found: dict[Hashable, dict[int, Diagnostic]] = {}
    for number, (_, diagnostics) in enumerate(results):
        for diagnostic in diagnostics:
            found.setdefault(key(diagnostic), {}).setdefault(number, diagnostic)
    merged = []
    for reports in found.values():
        number, first = next(iter(reports.items()))
        if len(reports) < len(results):
            choice = ", ".join(f"{name} = {value}" for name, value in results[number][0].items())
            first = replace(first, message=f"{first.message} (when {choice})")
        merged.append(first)
    return merged


def in_order(diagnostics: Iterable[Diagnostic], root: Source) -> list[Diagnostic]:
    """The diagnostics without repeats, by position: those of imported files first."""
    unique: dict[Hashable, Diagnostic] = {}
    for diagnostic in diagnostics:
        unique.setdefault(key(diagnostic), diagnostic)
    return sorted(
        unique.values(), key=lambda each: (each.span.source is root, each.file, each.span.start)
    )


def _chain(span: Span | None) -> Iterator[Span]:
    while span is not None:
        yield span
        span = span.called_from
