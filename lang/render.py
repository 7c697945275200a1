"""Draws diagnostics: the code and message, the source with its labels, and the hint.

What comes from a user is only ever text. It is never read as markup, and characters that a
terminal would act on are shown as escapes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.source import Source, Span

MAX_LINE_LENGTH = 120
"""Of a longer source line, only the part around a label is shown."""
MAX_CALLS = 4

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow"}
_FRAME_STYLE = "bold blue"
_ELLIPSIS = "..."


class _Mark(NamedTuple):
    """The part of a label that lies on one line, in characters from the line's start."""

    start: int
    end: int
    text: str
    primary: bool


def render(diagnostic: Diagnostic) -> Text:
    """`diagnostic`, styled. Print it with `soft_wrap=True`, so that its columns stay aligned."""
    style = _SEVERITY_STYLES[diagnostic.severity]
    calls = _calls(diagnostic.span)
    spans = [label.span for label in diagnostic.labels] + calls
    page = _Page(style, max(len(str(span.source.position(span.end)[0])) for span in spans))

    page.prose(f"{diagnostic.severity}[{diagnostic.code}]", style, diagnostic.message, "bold")
    for source in dict.fromkeys(label.span.source for label in diagnostic.labels):
        labels = [label for label in diagnostic.labels if label.span.source == source]
        page.excerpt(source, labels, primary=diagnostic.labels[0])
    for call in calls:
        page.prose("note", "bold green", "this call led there")
        page.excerpt(call.source, [Label(call)], primary=None)
    if diagnostic.hint:
        page.prose("hint", "bold cyan", diagnostic.hint)
    return Text("\n").join(page.lines)


def plain_text(diagnostics: Iterable[Diagnostic]) -> str:
    """`diagnostics` without colour, with a blank line between them."""
    return "\n\n".join(render(diagnostic).plain for diagnostic in diagnostics)


def printable(text: str) -> str:
    """`text` with tabs as spaces, and whatever else is invisible as an escape."""
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1]
        for character in text.replace("\t", "    ")
    )


def _calls(span: Span) -> list[Span]:
    """The calls that led to `span`, innermost first. Of many, the outermost are the user's own."""
    calls = []
    while span.called_from:
        span = span.called_from
        calls.append(span)
    return calls[-MAX_CALLS:]


class _Page:
    def __init__(self, style: str, gutter: int) -> None:
        self.lines: list[Text] = []
        self._style = style
        self._gutter = gutter

    def prose(self, title: str, title_style: str, words: str, style: str = "") -> None:
        body = ("\n" + " " * (len(title) + 2)).join(map(printable, words.split("\n")))
        self.lines.append(Text.assemble((title, title_style), (f": {body}", style)))

    def excerpt(self, source: Source, labels: list[Label], primary: Label | None) -> None:
        first = labels[0].span
        place = f"{printable(source.path)}:{first.line}:{first.column}"
        self.lines.append(Text.assemble((" " * self._gutter + "--> ", _FRAME_STYLE), place))
        if not source.text:
            return
        marks: dict[int, list[_Mark]] = {}
        for label in labels:
            for line_start, mark in _marks(label, label is primary):
                marks.setdefault(line_start, []).append(mark)

        self._row("")
        shown = None
        for line_start in sorted(marks):
            number = source.position(line_start)[0]
            if shown == number - 2:
                between = _line_at(source, line_start - 1)[1]
                self._row(str(number - 1), _window(between, 0))
            elif shown not in (None, number - 1):
                self.lines.append(Text(_ELLIPSIS, _FRAME_STYLE))
            self._source_line(number, _line_at(source, line_start)[1], marks[line_start])
            shown = number
        self._row("")

    def _source_line(self, number: int, line: str, marks: list[_Mark]) -> None:
        """Shows `line` with a row for each mark; a long line, once for each part that has marks."""
        shown = None
        for mark in sorted(marks):
            if shown is None or mark.start >= shown + MAX_LINE_LENGTH:
                fits = len(line) <= MAX_LINE_LENGTH or mark.start < MAX_LINE_LENGTH // 2
                shown = 0 if fits else mark.start - MAX_LINE_LENGTH // 4
                self._row(str(number), _window(line, shown))
            before = (_ELLIPSIS if shown else "") + printable(line[shown : mark.start])
            marked = printable(line[mark.start : min(mark.end, shown + MAX_LINE_LENGTH)])
            underline = ("^" if mark.primary else "-") * max(cell_len(marked), 1)
            style = self._style if mark.primary else _FRAME_STYLE
            row = f"{' ' * cell_len(before)}{underline} {printable(mark.text)}"
            self._row("", Text(row, style))

    def _row(self, number: str, content: Text | str = "") -> None:
        row = Text.assemble((f"{number:>{self._gutter}} | ", _FRAME_STYLE), content)
        row.rstrip()
        self.lines.append(row)


def _window(line: str, start: int) -> str:
    """As much of `line` as is shown, from `start` on."""
    stop = start + MAX_LINE_LENGTH
    before = _ELLIPSIS if start else ""
    after = _ELLIPSIS if stop < len(line) else ""
    return before + printable(line[start:stop]) + after


def _line_at(source: Source, offset: int) -> tuple[int, str]:
    """Where the line around `offset` starts, and its text."""
    start = source.text.rfind("\n", 0, offset) + 1
    end = source.text.find("\n", offset)
    return start, source.text[start : end if end >= 0 else None]


def _marks(label: Label, primary: bool) -> Iterator[tuple[int, _Mark]]:
    """The marks of `label`, each with its line's start. Of several lines, the first and last."""
    span = label.span
    first_start, first = _line_at(span.source, span.start)
    last_start, last = _line_at(span.source, max(span.end - 1, span.start))
    start, end = span.start - first_start, span.end - last_start
    if first_start != last_start:
        yield first_start, _Mark(start, len(first), "", primary)
        start = len(last) - len(last.lstrip())
    yield last_start, _Mark(start, end, label.text, primary)
