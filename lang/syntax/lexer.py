"""Splits text into tokens.

Any text will do: what is not KL becomes a `STRAY` token, for the parser to explain in context.
Only other languages' comments are reported here, since their insides must not be read as code.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from klc.grammar.words import CLAUSE_WORDS, RESERVED
from klc.lang.syntax.faults import SyntaxErrors

END = "_END"
END_OF_FILE = "$END"
OPENERS = {"(": ")", "[": "]"}
CLOSERS = frozenset(OPENERS.values())
VALUE_ENDS = CLOSERS | {"NAME", "NUMBER", "STRING", "true", "false"}
OPERATORS = frozenset({
    "+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "^", "<<", ">>",
    "<", "<=", ">", ">=", "==", "!=", "and", "or",
})  # fmt: skip
ASSIGNMENTS = frozenset({
    "=", "+=", "-=", "*=", "/=", "//=", "%=", "**=", "@=", "&=", "|=", "^=", "<<=", ">>=",
})  # fmt: skip

# No possessive repeats and no atomic groups: before Python 3.11.5 they can match too much.
# A number runs to the first character that cannot continue it, which needs no backtracking stack.
_TOKEN = re.compile(
    r"""[^\S\n]*(?:
      (?P<newline> \n[ \t]* )
    | (?P<COMMENT> \#.* )
    | (?P<foreign> /\*(?s:.*?)(?:\*/|\Z) | "{3}(?s:.*?)(?:"{3}|\Z) )
    | (?P<NUMBER>  (?<=[^.]\.)[0-9]+  # the 0 of p.0.1
                 | 0[xX] .*? (?! \w | \.[0-9a-fA-F] | (?<=[pP])[+-][0-9] )
                 | [0-9] .*? (?! \w | \.(?!\.) | (?<=[eE])[+-][0-9] ) )
    | (?P<NAME>    \w+ )
    | (?P<STRING>  "[^"\\\n]*(?:\\.[^"\\\n]*)*" )
    | (?P<STRAY>   ".* | '[^'\n]*' | && | \|\| | \.\.[.=] | := | => )
    | (?P<fixed>   -> | \.\. | (?:\*\*|//|<<|>>|[-+*/%@&|^<>=])=? | != | [~.,:;()\[\]{}] )
    | (?P<other>   . )
    | \Z )""",
    re.VERBOSE,
)
_TWO_WORDS = re.compile(r" *(\w+) +(\w+)")


class Token(NamedTuple):
    kind: str
    """A terminal of the grammar, a fixed token's spelling, `COMMENT` or `STRAY`."""
    text: str
    start: int
    end: int
    line: int
    """Grows with each line. It is not a line number."""
    indent: int
    """Of the line that it is on."""

    @property
    def type(self) -> str:
        """`kind`, under the name that lark asks for."""
        return self.kind


def tokenize(faults: SyntaxErrors, start: int, end: int) -> list[Token]:
    """The tokens of that part of the source, comments included."""
    text = faults.source.text
    tokens: list[Token] = []
    line = brackets = 0
    first_line = text[start:end].partition("\n")[0].expandtabs(4)
    indent = len(first_line) - len(first_line.lstrip())
    previous = Token(END, "", start, start, -1, 0)
    foreign_line = -2
    odd_names: set[str] = set()

    while (match := _TOKEN.match(text, start, end)) and (kind := match.lastgroup):
        word, start = match[kind], match.end()
        place = start - len(word)
        if kind == "newline":
            line, indent = line + 1, len(word[1:].expandtabs(4))
            continue
        if word == "//":
            follows_value = previous.kind in VALUE_ENDS and (previous.line == line or brackets)
            if not follows_value or _is_prose(text, start):
                newline = text.find("\n", start, end)
                kind, start = "foreign", end if newline < 0 else newline
        if kind == "foreign":
            if line > foreign_line + 1:
                _report_comment(faults, place, word)
            foreign_line = line
            continue

        if kind == "fixed" or word in RESERVED:
            kind = word
            brackets = max(brackets + (word in OPENERS) - (word in CLOSERS), 0)
        elif kind == "other":
            kind = "STRAY"
        elif kind == "NAME" and not word.isascii() and word not in odd_names:
            odd_names.add(word)
            hint = "spell it with the letters A to Z, digits and `_`"
            faults.report(faults.span(place, start), "a name must be ASCII", hint)
        tokens.append(Token(kind, word, place, start, line, indent))
        if kind != "COMMENT":
            previous = tokens[-1]
    return tokens


def _is_prose(text: str, offset: int) -> bool:
    """Whether two plain words stand side by side there, as they never do in an expression."""
    words = _TWO_WORDS.match(text, offset)
    return bool(words and not {*words.groups()} & (RESERVED | CLAUSE_WORDS))


def _report_comment(faults: SyntaxErrors, place: int, word: str) -> None:
    if word.startswith('"'):
        width, hint = 3, "the `#` lines just above a declaration are its documentation"
    elif word == "//":
        width, hint = 2, "write `#` in place of `//`, which divides and rounds down"
    else:
        width, hint = 2, "put `#` at the start of each line of the comment"
    faults.report(faults.span(place, place + width), "a comment starts with `#`", hint)
