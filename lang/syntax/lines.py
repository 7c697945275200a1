"""Groups tokens into logical lines, and tells the keywords that depend on place from names.

A line that was plainly meant to go on, such as one that ends in `+`, is reported and joined.
"""

from __future__ import annotations

from klc.grammar.words import CLAUSE_WORDS, DECLARING_WORDS
from klc.lang.syntax.faults import SyntaxErrors
from klc.lang.syntax.lexer import ASSIGNMENTS, CLOSERS, OPENERS, OPERATORS, VALUE_ENDS, Token

Line = list[Token]
SEPARATORS = frozenset({"{", "}", ";"})

_UNFINISHED = OPERATORS | ASSIGNMENTS | {",", "\\", "&&", "||"}
_CONTINUING = (OPERATORS - {"@"}) | {"&&", "||"}


def logical_lines(tokens: list[Token], faults: SyntaxErrors) -> list[Line]:
    """`tokens` without comments, split at the newlines that count."""
    tokens = [token for token in tokens if token.kind != "COMMENT"]
    closers = _closers(tokens)
    lines: list[Line] = []
    bracket_end = -1
    unclosed_indent: int | None = None
    head = None

    for position, token in enumerate(tokens):
        previous = tokens[position - 1]
        inside = position <= bracket_end
        if head is None or (token.line > previous.line and not inside):
            hangs = unclosed_indent is not None and token.indent > unclosed_indent
            if head is None or not (hangs or _continues(head, previous, token, faults)):
                lines.append([])
                head, unclosed_indent = token, None
        if previous.kind in SEPARATORS:
            head = token

        if token.kind in OPENERS:
            bracket_end = max(bracket_end, closers.get(position, -1))
            if position not in closers:
                unclosed_indent = lines[-1][0].indent if lines[-1] else token.indent
        elif token.kind in SEPARATORS:
            unclosed_indent = None
            if inside:
                token = token._replace(kind="STRAY")
        elif token.kind == "NAME":
            if head is token:
                is_keyword = DECLARING_WORDS.get(token.text) == _kind_at(tokens, position + 1)
            else:
                is_keyword = token.text in CLAUSE_WORDS and previous.kind in VALUE_ENDS
            if is_keyword:
                token = token._replace(kind=token.text)
        tokens[position] = token
        lines[-1].append(token)
    return lines


def starts_declaration(tokens: list[Token], position: int) -> bool:
    """Whether a declaration with a body starts there, beyond doubt."""
    start = tokens[position].text, _kind_at(tokens, position + 1)
    if start == ("fn", "NAME"):
        return _kind_at(tokens, position + 2) not in ("=", ",", "]")  # Those follow a generic.
    return start in (("kernel", "NAME"), ("struct", "NAME"), ("test", "STRING"))


def _kind_at(tokens: list[Token], position: int) -> str:
    return tokens[position].kind if position < len(tokens) else ""


def _closers(tokens: list[Token]) -> dict[int, int]:
    """Where each `(` and `[` is closed. One that is open where a block starts or ends never is."""
    closers: dict[int, int] = {}
    pending: list[int] = []
    for position, token in enumerate(tokens):
        if pending and token.line > tokens[position - 1].line:
            at_block_edge = tokens[position - 1].kind == "{" or token.kind == "}"
            if at_block_edge or starts_declaration(tokens, position):
                pending.clear()
        if token.kind in OPENERS:
            pending.append(position)
        elif token.kind in CLOSERS and pending:
            closers[pending.pop()] = position
    return closers


def _continues(head: Token, last: Token, first: Token, faults: SyntaxErrors) -> bool:
    """Whether `first`, on a new line, belongs to the statement that runs from `head` to `last`."""
    in_signature = head.kind in ("kernel", "fn") and last.kind not in SEPARATORS
    if first.kind == "->" or (first.text == "requires" and in_signature):
        return True
    if last.text in _UNFINISHED and first.indent > head.indent:
        token, message = last, f"the line ends after `{last.text}`, and that ends the statement"
    elif first.text in _CONTINUING and last.kind in VALUE_ENDS:
        token, message = first, f"a statement cannot start with `{first.text}`"
    else:
        return False
    if in_signature and last.kind == ",":
        hint = "keep the conditions of `requires` on one line"
    else:
        hint = "to go on over several lines, put the whole expression in parentheses"
    faults.report(faults.span(token.start, token.end), message, hint)
    return True
