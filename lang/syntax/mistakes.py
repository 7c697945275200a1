"""Says why a token cannot stand where it does, in the user's terms and with the cure.

A statement is matched against the habits of other languages first. Failing that, the message
names the bracket left open, or what the grammar would have taken.
"""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Callable

from klc.grammar.words import RESERVED
from klc.lang.diagnostics import Label
from klc.lang.syntax.faults import SyntaxErrors
from klc.lang.syntax.habits import HABITS, HERE
from klc.lang.syntax.lexer import CLOSERS, END, END_OF_FILE, OPENERS, VALUE_ENDS, Token

_CONTEXT = 60
"""How many tokens a habit may look at, on each side of the error."""


def report_unexpected(
    statement: list[Token], position: int, accepts: Callable[[str], bool], faults: SyntaxErrors
) -> None:
    """Reports `statement[position]`. `accepts` tells which kinds of token could stand there."""
    token = statement[position]
    span = faults.span(token.start, token.end)
    if _report_habit(statement, position, accepts("kernel"), faults):
        return
    head = statement[0]
    if position <= 1 and token.kind in VALUE_ENDS and (meant := _keyword_like(head)):
        place = faults.span(head.start, head.end)
        faults.report(place, f"`{head.text}` is not a keyword", f"did you mean `{meant}`?")
    elif token.kind == "STRAY" and len(token.text) == 1 and token.text not in ";{}":
        faults.report(span, f"{_character(token.text)} has no meaning in KL", "remove it")
    elif opener := _unclosed(statement, position):
        closer = OPENERS[opener.kind]
        label = Label(faults.span(opener.start, opener.end), f"this `{opener.kind}` is still open")
        message = f"expected `{closer}`, found {_described(token)}"
        faults.report(span, message, f"close it with `{closer}`", label, code="unbalanced")
    elif token.kind in CLOSERS and not _open_brackets(statement[:position]):
        faults.report(span, f"this `{token.kind}` closes nothing", "remove it", code="unbalanced")
    else:
        expected, hint = _expectation(accepts)
        faults.report(span, f"expected {expected}, found {_described(token)}", hint)


def _report_habit(
    statement: list[Token], position: int, top_level: bool, faults: SyntaxErrors
) -> bool:
    first = max(position - _CONTEXT, 0)
    window = statement[first : position + _CONTEXT]
    text = "... " if first else ""
    if top_level:
        text = "top: "
    offsets = []
    for index, token in enumerate(window, first):
        text += HERE if index == position else ""
        offsets.append(len(text))
        text += f"{token.text[:80].replace(HERE, '?')} " if token.kind != END else "; "

    for habit in HABITS:
        if match := re.search(habit.pattern, text):
            marked = [statement[position]]
            if "at" in match.re.groupindex:
                start, end = match.span("at")
                marked = [t for t, at in zip(window, offsets, strict=True) if start <= at < end]
            words = {name: _tidy(part) for name, part in match.groupdict("").items()}
            span = faults.span(marked[0].start, marked[-1].end)
            faults.report(span, habit.message.format(**words), habit.hint.format(**words))
            return True
    return False


def _keyword_like(token: Token) -> str | None:
    """The reserved word that a name may be a slip for."""
    close = difflib.get_close_matches(token.text[:20].lower(), RESERVED, n=1, cutoff=0.75)
    return close[0] if close and token.kind == "NAME" else None


def _tidy(spaced: str) -> str:
    """Tokens that were joined by spaces, as a person would write them."""
    spaced = spaced.replace(HERE, "").strip()
    return re.sub(r"(?<=[(\[.]) | (?=[)\],.])|(?<=[\w\])]) (?=[(\[])", "", spaced)


def _open_brackets(tokens: list[Token]) -> list[Token]:
    pending = []
    for token in tokens:
        if token.kind in OPENERS:
            pending.append(token)
        elif token.kind in CLOSERS and pending:
            pending.pop()
    return pending


def _unclosed(statement: list[Token], position: int) -> Token | None:
    """The bracket around `position`, if the statement leaves one open or closes it wrongly."""
    around = _open_brackets(statement[:position])
    if not around:
        return None
    kind = statement[position].kind
    mismatched = kind in CLOSERS and kind != OPENERS[around[-1].kind]
    return around[-1] if mismatched or around[0] in _open_brackets(statement) else None


def _character(character: str) -> str:
    if character.isascii() and character.isprintable():
        return "a backquote" if character == "`" else f"`{character}`"
    name = unicodedata.name(character, "").lower()
    return f"the character U+{ord(character):04X}" + (f" ({name})" if name else "")


def _described(token: Token) -> str:
    if token.kind == END_OF_FILE:
        return "the end of the file"
    if not token.text:
        return "the end of the block" if token.kind == "}" else "the end of the line"
    return f"`{token.text}`" if len(token.text) <= 40 else f"`{token.text[:37]}...`"


def _expectation(accepts: Callable[[str], bool]) -> tuple[str, str]:
    """What could come next, and a hint."""
    if accepts("kernel"):
        return (
            "a declaration",
            "a file holds `kernel`, `fn`, `const`, `type`, `struct`, `import` and `test`",
        )
    if accepts("let"):
        return "a statement", ""
    if accepts("true"):
        return "a value", ""
    if accepts("NAME"):
        return "a name", ""
    if accepts("STRING"):
        return "text in double quotes", ""
    after_value = accepts("+")
    if after_value and accepts(END):
        return "the end of the statement", "is an operator missing, or a `;`?"
    marks = [",", ")", "]", "{", "in", "import", "else"]
    if not after_value:
        marks += "(", ":", "="
    choices = [f"`{mark}`" for mark in marks if accepts(mark)]
    if accepts(END):
        choices.append("the end of the line")
    return " or ".join(choices) or "an operator", ""
