"""Lays source out in the one standard way, for `klc fmt`.

It sets indentation, the spaces between tokens, and blank lines. Where a long expression or list
breaks is the author's choice, and stays. No token is changed, and none is dropped but a spare `;`.
"""

from __future__ import annotations

from dataclasses import dataclass

from klc.lang.errors import CompileError
from klc.lang.source import Source
from klc.lang.syntax import ast
from klc.lang.syntax.faults import SyntaxErrors
from klc.lang.syntax.lexer import CLOSERS, OPENERS, VALUE_ENDS, Token, tokenize
from klc.lang.syntax.lines import logical_lines
from klc.lang.syntax.parser import parse

INDENT = "    "
_PREFIXES = frozenset({"-", "+", "~", "*", "@"})


@dataclass
class _Group:
    """An open brace or bracket, or the file."""

    opener: str
    level: int
    """The indentation of its closer. What it holds is one level further in."""
    tall: bool = False
    """Whether it is a block of several lines."""
    slice_gap: str | None = None
    """What goes around a colon, while a slice is being written."""


def format_source(source: Source) -> str:
    """The text of `source`, formatted. Raises `CompileError` if it does not parse."""
    module, diagnostics = parse(source)
    if diagnostics:
        raise CompileError(diagnostics)
    writer = _Writer(module)
    for token in _tokens(source):
        writer.write(token)
    return "".join(writer.pieces) + "\n" if writer.pieces else ""


def _tokens(source: Source) -> list[Token]:
    """Code and comments in order, with only those `;` that part two statements on a line."""
    faults = SyntaxErrors(source)
    raw = tokenize(faults, 0, len(source.text))
    tokens = [token for token in raw if token.kind == "COMMENT"]
    for line in logical_lines(raw, faults):
        kinds = ["{", *(token.kind for token in line), "}"]
        for position, token in enumerate(line):
            is_spare = kinds[position] == "{" or kinds[position + 2] in (";", "}")
            if token.kind == ";" and is_spare:
                kinds[position + 1] = kinds[position]
            else:
                tokens.append(token)
    return sorted(tokens, key=lambda token: token.start)


class _Writer:
    def __init__(self, module: ast.Module) -> None:
        self.pieces: list[str] = []
        self._groups = [_Group("{", -1, tall=True)]
        self._level = 0
        self._last: Token | None = None
        self._hugs_next = self._follows_value = self._is_literal = False
        self._breaks_due = 0
        self._tall_blocks: set[int] = set()
        self._slice_gaps: dict[int, str] = {}
        for node in ast.walk(module):
            if isinstance(node, ast.Block | ast.Fields) and "\n" in node.span.text:
                self._tall_blocks.add(node.span.start)
            elif isinstance(node, ast.Slice):
                simple = all(map(_is_simple, node.children()))
                self._slice_gaps[node.span.start] = "" if simple else " "

    def write(self, token: Token) -> None:
        group, last = self._groups[-1], self._last
        if token.kind == ";" and len(self._groups) == 1:
            self._breaks_due = max(self._breaks_due, 1)
            return
        breaks = self._breaks(last, token) if last else 0
        if breaks:
            self._level = self._indentation(token)
            self._breaks_due = 0
            self.pieces.append("\n" * breaks + INDENT * self._level)
        elif last:
            self.pieces.append(self._gap(last, token))
        self.pieces.append(token.text.rstrip())

        starts_statement = bool(breaks) and group.opener == "{"
        if token.kind != "COMMENT":
            self._track_groups(token)
            is_prefix = starts_statement or not self._follows_value
            self._hugs_next = token.kind in _PREFIXES and is_prefix
            self._follows_value = token.kind in VALUE_ENDS
            self._is_literal = token.kind == "NUMBER" and not (last and last.kind == ".")
        self._last = token

    def _track_groups(self, token: Token) -> None:
        group = self._groups[-1]
        group.slice_gap = self._slice_gaps.get(token.start, group.slice_gap)
        if token.kind == "{":
            tall = token.start in self._tall_blocks
            self._groups.append(_Group("{", group.level + 1, tall))
            self._breaks_due = int(tall)
        elif token.kind in OPENERS:
            self._groups.append(_Group(token.kind, self._level))
        elif token.kind in CLOSERS or token.kind == "}":
            self._groups.pop()
            if group.tall and len(self._groups) == 1:
                self._breaks_due = 2

    def _breaks(self, last: Token, token: Token) -> int:
        """How many newlines go before `token`."""
        written = min(token.line - last.line, 2)
        if token.kind == "COMMENT" and not written:
            return 0
        if token.kind == "else" and last.kind == "}":
            return 0
        if token.kind == "}":
            return int(self._groups[-1].tall)
        at_edge = last.kind == "{" or last.kind in OPENERS or token.kind in CLOSERS
        return max(min(written, 1) if at_edge else written, self._breaks_due)

    def _indentation(self, token: Token) -> int:
        group = self._groups[-1]
        if token.kind in CLOSERS or token.kind == "}":
            return group.level
        return group.level + (2 if token.kind in ("->", "requires") else 1)

    def _gap(self, last: Token, token: Token) -> str:
        """The spaces between two tokens on a line."""
        slice_gap = self._groups[-1].slice_gap
        if token.kind == "COMMENT":
            return "  "
        if token.kind == "." and self._is_literal:
            return " "  # `1 .0` is not `1.0`
        if self._hugs_next or last.kind in ("(", "[", ".", ".."):
            return ""
        if token.kind in (")", "]", ",", ";", ".", "..") or last.kind + token.kind in ("{}", "::"):
            return ""
        if token.kind == ":" and last.kind != ",":
            return slice_gap or ""
        if last.kind == ":" and slice_gap is not None:
            return slice_gap
        return "" if token.kind in OPENERS and last.kind in (*VALUE_ENDS, "fn") else " "


def _is_simple(bound: ast.Node) -> bool:
    """Whether a slice's bound reads well with no space beside its colon."""
    operand = bound.operand if isinstance(bound, ast.Unary) else bound
    return isinstance(operand, ast.Name | ast.Int)
