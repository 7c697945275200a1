"""One open file as the checker sees it, in the protocol's terms."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from lsprotocol import types
from pygls.workspace import PositionCodec

from klc.compiler.schedule.vocabulary import review
from klc.lang.check.model.references import Reference
from klc.lang.diagnostics import Diagnostic
from klc.lang.imports import Resolver
from klc.lang.program import Program
from klc.lang.source import Source, Span

_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}


class Document:
    """One version of a file. `codec` counts columns as the editor does, in UTF-16 by default."""

    def __init__(self, uri: str, source: Source, resolver: Resolver, codec: PositionCodec) -> None:
        self.uri = uri
        self.source = source
        self.resolver = resolver
        self._codec = codec

    @cached_property
    def program(self) -> Program:
        return Program(self.source, self.resolver)

    @cached_property
    def _references(self) -> list[Reference]:
        return self.program.references()

    def diagnostics(self) -> list[types.Diagnostic]:
        return [self._diagnostic(found) for found in self.program.check(review=review)]

    def hover(self, position: types.Position) -> types.Hover | None:
        """The type and documentation of the name there."""
        reference = self._reference_at(position)
        if reference is None:
            return None
        text = f"```kl\n{reference.type_text}\n```\n\n{reference.doc}".rstrip()
        content = types.MarkupContent(types.MarkupKind.Markdown, text)
        return types.Hover(content, self.range(reference.use))

    def definition(self, position: types.Position) -> types.Location | None:
        reference = self._reference_at(position)
        return self._location(reference.definition) if reference and reference.definition else None

    def offset(self, position: types.Position) -> int:
        # Only a newline ends a line; pygls would also break one at a form feed.
        lines = self.source.text.split("\n")
        found = self._codec.position_from_client_units([f"{line}\n" for line in lines], position)
        return sum(len(line) + 1 for line in lines[: found.line]) + found.character

    def range(self, span: Span) -> types.Range:
        def position(offset: int) -> types.Position:
            line, column = span.source.position(offset)
            before = span.source.text[offset - column + 1 : offset]
            return types.Position(line - 1, self._codec.client_num_units(before))

        return types.Range(position(span.start), position(span.end))

    def _reference_at(self, position: types.Position) -> Reference | None:
        offset = self.offset(position)
        return next((it for it in self._references if it.use.start <= offset <= it.use.end), None)

    def _location(self, span: Span) -> types.Location:
        uri = self.uri if span.source == self.source else Path(span.source.path).absolute().as_uri()
        return types.Location(uri, self.range(span))

    def _diagnostic(self, found: Diagnostic) -> types.Diagnostic:
        """`found`, placed in this file: a fault in another shows at the call that led to it."""
        trail = list(_call_chain(found.span))
        place = next((span for span in trail if span.source == self.source), None)
        related = [(label.span, label.text or "see here") for label in found.labels[1:]]
        related += [(span, "this call led there") for span in trail[1:] if span is not place]
        message = found.message
        if place is not found.span:
            related.insert(0, (found.span, message))
            message = f"in {Path(found.file).name}: {message}"
        lines = [message, found.labels[0].text, found.hint and f"hint: {found.hint}"]
        return types.Diagnostic(
            self.range(place or Span(self.source, 0, 0)),
            "\n".join(filter(None, lines)),
            _SEVERITIES[found.severity],
            code=found.code,
            source="klc",
            related_information=[
                types.DiagnosticRelatedInformation(self._location(span), text)
                for span, text in related
            ],
        )


def _call_chain(span: Span | None) -> Iterator[Span]:
    while span:
        yield span
        span = span.called_from
