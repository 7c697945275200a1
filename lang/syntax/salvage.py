"""Guesses what text that did not parse was about, so that checking reports nothing twice."""

from __future__ import annotations

import re

from klc.grammar.words import RESERVED
from klc.lang.source import Span
from klc.lang.syntax import ast

_NAME = r"\b[^\W\d]\w*"
# In each alternative, the group holds the names that a statement of that form declares.
_DECLARING = r"""(?x)
      (?:let|var)\b ([^=:\n{]*)
    | (?:import|from\s+\w+\s+import)\b ([^\n{]*)
    | (?:\w+[ \t*&]+)+ (\w+) [ \t]* (?:[=(\[{:;<]|$)  # def f(, const N =, float x =
    | (\w+) [ \t]* :                                  # x := 1, x: f32 = 1
"""
_DECLARES_NOTHING = RESERVED - {"let", "var", "const", "mut", "fn", "kernel", "import", "from"}


def invalid_node(span: Span, declares: bool = False) -> ast.Invalid:
    """The node for `span`, which `declares` names if it is a whole statement or declaration."""
    mentions = tuple(dict.fromkeys(re.findall(_NAME, span.text)))
    declares = declares and bool(mentions) and mentions[0] not in _DECLARES_NOTHING
    return ast.Invalid(_declared(span) if declares else (), mentions, span=span)


def _declared(span: Span) -> tuple[ast.Name, ...]:
    text = span.source.text
    form = re.compile(_DECLARING).match(text, span.start, span.end)
    if not form or not form.lastindex:
        return ()
    return tuple(
        ast.Name(name[0], span=Span(span.source, *name.span()))
        for name in re.compile(_NAME).finditer(text, *form.span(form.lastindex))
        if name[0] not in RESERVED
    )
