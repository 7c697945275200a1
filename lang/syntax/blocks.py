"""Turns logical lines into the parser's input: statements ended, and braces balanced.

Indentation means nothing to a correct program. In one whose braces are wrong it shows what was
meant, so the fault is reported where it was made and the rest parses as its author sees it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from klc.lang.diagnostics import Label
from klc.lang.source import Span
from klc.lang.syntax.faults import SyntaxErrors
from klc.lang.syntax.lexer import END, END_OF_FILE, Token
from klc.lang.syntax.lines import SEPARATORS, Line, starts_declaration

_HEADERS = frozenset({
    "kernel", "fn", "test", "struct",
    "if", "else", "while", "for", "elementwise", "parallel", "sweep",
})  # fmt: skip


@dataclass
class _OpenBrace:
    opener: Token
    """The `{`, the `:` written in its place, or an empty token where it is missing."""
    indent: int
    """Of its header."""
    indented: bool
    """Whether its body is indented further."""


def token_stream(lines: list[Line], faults: SyntaxErrors) -> list[Token]:
    """The tokens of `lines`, with `END` after every statement, then `END_OF_FILE`."""
    stream = _Stream(lines, faults)
    for line, following in zip(lines, [*lines[1:], None], strict=False):
        stream.add_line(line, following[0] if following else None)
    return stream.finish()


class _Stream:
    def __init__(self, lines: list[Line], faults: SyntaxErrors) -> None:
        self.faults = faults
        self.tokens = [Token(END, "", 0, 0, 0, 0)]
        self.blocks: list[_OpenBrace] = []
        kinds = [token.kind for line in lines for token in line]
        self.unclosed = kinds.count("{") - kinds.count("}")
        """How many more `{` than `}` the source has, less those that have been accounted for."""
        self.colon_reported = False

    def add_line(self, line: Line, following: Token | None) -> None:
        indent = line[0].indent
        indents = following is not None and following.indent > indent
        self._close_outdented(line)
        if not self.blocks:
            self.colon_reported = False
        for clause in _clauses(line):
            head, last = clause[0], clause[-1]
            if head.text == "elif" and last.kind in ("{", ":"):
                self.faults.report(self._span(head), "KL has no `elif`", "write `else if`")
                clause[:1] = head._replace(kind="else"), head._replace(kind="if")
            self._join_previous(clause[0])

            if last.kind in SEPARATORS:
                self.tokens += clause[:-1]
                self._add_separator(last, indent, indents)
            elif indents and last.kind == ":":
                self.tokens += clause[:-1]
                self._open_without_brace(last, indent)
            else:
                self.tokens += clause
                if indents and following and following.kind != "{" and clause[0].kind in _HEADERS:
                    self._open_without_brace(self._empty("{"), indent)
        self._end_statement()

    def finish(self) -> list[Token]:
        while self.blocks:
            self._close_without_brace()
        return [*self.tokens[1:], self._empty(END_OF_FILE)]

    def _join_previous(self, head: Token) -> None:
        """Takes back the newline before an `else`, or before a `{` on a line of its own."""
        last = self.tokens[-1]
        if last.kind != END or last.text or len(self.tokens) == 1:
            return
        last_of_header = self.tokens[-2]
        if head.kind == "{" and last_of_header.kind != "}":
            hint = "move it up, to the end of that line"
            header = Label(self._span(last_of_header), "the header ends here")
            self.faults.report(self._span(head), "`{` must be on its header's line", hint, header)
            self.tokens.pop()
        elif head.kind == "else":
            self.tokens.pop()

    def _add_separator(self, token: Token, indent: int, indents: bool) -> None:
        if token.kind == "{":
            self.tokens.append(token)
            self.blocks.append(_OpenBrace(token, indent, indents))
        elif token.kind == ";":
            if self.tokens[-1].kind not in (END, "{"):
                self.tokens.append(token._replace(kind=END))
        elif not self.blocks or (self.unclosed < 0 and indent > self.blocks[-1].indent):
            self.unclosed += 1
            self.faults.report(
                self._span(token), "this `}` closes nothing", "remove it", code="unbalanced"
            )
        else:
            self._end_statement()
            self.tokens.append(token)
            if self.blocks.pop().opener.text != "{":
                self.unclosed += 1

    def _open_without_brace(self, opener: Token, indent: int) -> None:
        span = self._span(opener)
        if not opener.text:
            hint = "a body always has braces, even if it is one statement"
            self.faults.report(span, "expected `{` to start the body", hint)
        elif not self.colon_reported:
            self.colon_reported = True
            hint = "write `{` in place of `:`, and `}` after the body"
            self.faults.report(span, "a body goes in braces, not after `:`", hint)
        self.tokens.append(opener._replace(kind="{"))
        self.blocks.append(_OpenBrace(opener, indent, indented=True))

    def _close_outdented(self, line: Line) -> None:
        """Closes the blocks that `line` is outside of, by the look of it, and that have no `}`."""
        first = line[0]
        while self.blocks and first.indent <= (block := self.blocks[-1]).indent:
            if first.kind == "}" and first.indent == block.indent:
                return
            lacks_brace = block.opener.text != "{" or (self.unclosed > 0 and block.indented)
            # A function may be declared in a body, so it ends one only if a `}` is missing.
            is_top = starts_declaration(line, 0) and (first.kind != "fn" or self.unclosed > 0)
            if not lacks_brace and not is_top:
                return
            self._close_without_brace()

    def _close_without_brace(self) -> None:
        opener = self.blocks.pop().opener
        self._end_statement()
        closer = self._empty("}")
        if opener.text == "{":
            self.unclosed -= 1
            self.faults.report(
                self._span(opener),
                "this `{` is never closed",
                "add `}` after the last line of its body",
                Label(self._span(closer), "its body seems to end here"),
                code="unbalanced",
            )
        self.tokens.append(closer)
        self._end_statement()

    def _end_statement(self) -> None:
        if self.tokens[-1].kind not in (END, "{"):
            self.tokens.append(self._empty(END))

    def _empty(self, kind: str) -> Token:
        """A token with no text, just after the last."""
        last = self.tokens[-1]
        return Token(kind, "", last.end, last.end, last.line, last.indent)

    def _span(self, token: Token) -> Span:
        return self.faults.span(token.start, token.end)


def _clauses(line: Line) -> Iterator[Line]:
    """The pieces of `line`, each but the last ending in a brace or `;`."""
    start = 0
    for stop, token in enumerate(line, 1):
        if token.kind in SEPARATORS or stop == len(line):
            yield line[start:stop]
            start = stop
