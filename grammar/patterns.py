"""What editors colour, as regular expressions that both Python and TextMate's engine read.

Each is tried in order. Its scopes name its groups, or the whole match if it has none.
"""

from __future__ import annotations

from collections.abc import Iterable

from klc.grammar.words import CLAUSE_WORDS, CONSTANT_WORDS, RESERVED, TYPE_WORDS


def _any_of(words: Iterable[str]) -> str:
    return rf"\b(?:{'|'.join(sorted(words))})\b"


# A clause word is a keyword where it stands between two values.
_BEFORE_VALUE = rf"(?= +(?!{_any_of(RESERVED)})(?:[\w(]|-\S))"

PATTERNS: tuple[tuple[str, tuple[str, ...]], ...] = (
    (r"#.*", ("comment.line.number-sign",)),
    (r'"(?:[^"\\\n]|\\.)*"?', ("string.quoted.double",)),
    (r"^([ \t]*)(@\w+)(?=\(|[ \t]*(?:#|$))", ("", "entity.name.function.decorator")),
    (r"\b(fn|kernel)([ \t]+)(\w+)", ("keyword.control", "", "entity.name.function")),
    (r"^(struct|type)([ \t]+)(\w+)", ("keyword.control", "", "storage.type")),
    (r'\btest(?=[ \t]*")', ("keyword.control",)),
    (r"\bis(?= +not\b)", ("keyword.control",)),
    (r"(?<!\S)" + _any_of(CLAUSE_WORDS) + _BEFORE_VALUE, ("keyword.control",)),
    (_any_of(CONSTANT_WORDS), ("constant.language",)),
    (_any_of(RESERVED - CONSTANT_WORDS), ("keyword.control",)),
    (r"(?!any\()" + _any_of(TYPE_WORDS), ("storage.type",)),
    (r"(?<=[^.]\.)\d+", ("constant.numeric",)),
    (r"0[xX][\da-fA-F_]+(?:(?:\.[\da-fA-F_]+)?[pP][+-]?\d+)?", ("constant.numeric",)),
    (r"\d[\d_]*(?:\.\d[\d_]*)?(?:[eE][+-]?\d+)?j?", ("constant.numeric",)),
    (r"\w+", ("variable.other",)),
    (r"\.\.|[-+*/%@&|^~<>=!]+", ("keyword.operator",)),
    (r"[.,:;()\[\]{}]", ("punctuation",)),
)


def textmate_grammar() -> dict[str, object]:
    """The patterns in the form that VS Code and Sublime Text load."""
    rules: list[dict[str, object]] = []
    for pattern, scopes in PATTERNS:
        if len(scopes) == 1:
            rules.append({"match": pattern, "name": f"{scopes[0]}.kl"})
        else:
            named = {str(n): {"name": f"{scope}.kl"} for n, scope in enumerate(scopes, 1) if scope}
            rules.append({"match": pattern, "captures": named})
    return {"name": "KL", "scopeName": "source.kl", "fileTypes": ["kl"], "patterns": rules}
