"""Parses a source into a tree, whatever its text, in time linear in its length.

    text -lexer-> tokens -lines-> logical lines -blocks-> statements -automaton-> tree

After an error the parser skips to the end of the statement or its header, leaves an `Invalid`,
and goes on. A mistake gives one diagnostic.
"""

from __future__ import annotations

from bisect import bisect_left

from klc.grammar.words import RESERVED
from klc.lang.diagnostics import Diagnostic
from klc.lang.imports import MAX_SOURCE_BYTES, too_large
from klc.lang.source import Source
from klc.lang.syntax import ast
from klc.lang.syntax.automaton import Automaton
from klc.lang.syntax.blocks import token_stream
from klc.lang.syntax.faults import ParseLimitError, SyntaxErrors
from klc.lang.syntax.lexer import ASSIGNMENTS, END, END_OF_FILE, Token, tokenize
from klc.lang.syntax.lines import logical_lines

_BOUNDARIES = frozenset({END, END_OF_FILE, "{", "}"})


def parse(
    source: Source, start: int = 0, end: int | None = None
) -> tuple[ast.Module, list[Diagnostic]]:
    """The declarations of `source`, or of a part of it, and the syntax errors among them."""
    faults = SyntaxErrors(source)
    whole = faults.span(start, len(source.text) if end is None else end)
    unparsed = ast.Module((ast.Invalid(span=whole),), span=whole)
    if len(source.text) > MAX_SOURCE_BYTES:
        return unparsed, [too_large(source.path)]

    tokens: list[Token] = []
    try:
        tokens = token_stream(logical_lines(tokenize(faults, start, whole.end), faults), faults)
        module = ast.Module(_Parser(tokens, faults).run().declarations, span=whole)
    except ParseLimitError:
        *earlier, limit = faults.diagnostics
        return unparsed, [*_one_for_each_mistake(earlier, tokens, unparsed), limit]
    return module, _one_for_each_mistake(faults.diagnostics, tokens, module)


class _Parser:
    def __init__(self, tokens: list[Token], faults: SyntaxErrors) -> None:
        self.tokens = tokens
        self.faults = faults
        self.automaton = Automaton(faults)
        self.misused_words: set[str] = set()

    def run(self) -> ast.Module:
        position = 0
        while position < len(self.tokens):
            token = self.tokens[position]
            if token.kind in RESERVED and self._is_meant_as_name(position):
                token = token._replace(kind="NAME")
            position = position + 1 if self.automaton.feed(token) else self._recover(position)
        module: ast.Module = self.automaton.result
        return module

    def _is_meant_as_name(self, position: int) -> bool:
        """Whether a reserved word is being used as a name. Reports the first such use."""
        previous, token, following = (self.tokens[position + step] for step in (-1, 0, 1))
        word = token.kind
        is_bound = (
            following.kind in ASSIGNMENTS
            or (following.kind in (":", ",", ")") and previous.kind in ("(", ",", "let", "var"))
            or following.kind == "in"
            or previous.kind in ("fn", "kernel")
        )
        if not is_bound and word not in self.misused_words:
            return False
        if self.automaton.accepts(word, following.kind) and following.kind != "[":
            return False
        if not self.automaton.accepts("NAME", following.kind):
            return False
        if word not in self.misused_words:
            self.misused_words.add(word)
            message = f"`{word}` is a reserved word, and cannot be a name"
            hint = f"choose another, such as `{word}_`"
            self.faults.report(self.faults.span(token.start, token.end), message, hint)
        return True

    def _recover(self, position: int) -> int:
        """Reports the token at `position`, and gives the position at which to go on."""
        from klc.lang.syntax.mistakes import report_unexpected

        tokens = self.tokens
        first = resume = position
        while first and tokens[first - 1].kind not in (END, "{"):
            first -= 1
        while tokens[resume].kind not in _BOUNDARIES:
            resume += 1
        statement = tokens[first : resume + 1]
        report_unexpected(statement, position - first, self.automaton.accepts, self.faults)

        follower = "{" if tokens[resume].kind == "{" else END
        start = tokens[position].start
        while not self.automaton.accepts("INVALID", follower):
            start = self.automaton.discard()
        end = max(start, tokens[resume - 1].end if resume else 0)
        skipped = tokens[position]._replace(kind="INVALID", start=start, end=end)
        self.automaton.feed(skipped)
        if tokens[resume].kind != follower:
            self.automaton.feed(skipped._replace(kind=END, start=end))
        return resume


def _statement_ends(tokens: list[Token]) -> list[int]:
    """Where each statement or header ends. An attribute is part of what follows it."""
    ends = []
    head = None
    for token in tokens:
        head = head or token.kind
        if token.kind in (END, "{"):
            if head != "@":
                ends.append(token.start)
            head = None
    return ends


def _one_for_each_mistake(
    diagnostics: list[Diagnostic], tokens: list[Token], module: ast.Module
) -> list[Diagnostic]:
    """The first diagnostic of each line, statement, and declaration in another language."""
    if not diagnostics:
        return []
    ends = _statement_ends(tokens)
    foreign = [
        declaration.span
        for declaration in module.declarations
        if isinstance(declaration, ast.Invalid)
        and declaration.binds
        and declaration.mentions[0] not in RESERVED
    ]
    kept = []
    seen: set[tuple[str, int]] = set()
    for diagnostic in sorted(diagnostics, key=lambda diagnostic: diagnostic.span.start):
        offset = diagnostic.span.start
        places = {("line", diagnostic.line)}
        places |= {("foreign", span.start) for span in foreign if span.start <= offset <= span.end}
        # A comment between two statements is part of neither.
        if not module.span.source.text.startswith(("//", "/*", '"""'), offset):
            places.add(("statement", bisect_left(ends, offset)))
        if not places & seen:
            kept.append(diagnostic)
        seen |= places
    return kept
