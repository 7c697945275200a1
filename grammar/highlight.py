"""A Pygments lexer for KL. Installing the package registers it under the name `kl`."""

from __future__ import annotations

from pygments.lexer import RegexLexer, bygroups
from pygments.token import Token

from klc.grammar.patterns import PATTERNS

_TOKEN_TYPES = {
    "": Token.Text.Whitespace,
    "comment.line.number-sign": Token.Comment.Single,
    "constant.language": Token.Keyword.Constant,
    "constant.numeric": Token.Literal.Number,
    "entity.name.function": Token.Name.Function,
    "entity.name.function.decorator": Token.Name.Decorator,
    "keyword.control": Token.Keyword,
    "keyword.operator": Token.Operator,
    "punctuation": Token.Punctuation,
    "storage.type": Token.Keyword.Type,
    "string.quoted.double": Token.Literal.String,
    "variable.other": Token.Name,
}


def _rule(pattern: str, scopes: tuple[str, ...]) -> tuple[str, object]:
    types = [_TOKEN_TYPES[scope] for scope in scopes]
    return pattern, types[0] if len(types) == 1 else bygroups(*types)  # type: ignore[no-untyped-call]


class KLLexer(RegexLexer):
    """The KL kernel language."""

    name = "KL"
    aliases = ("kl",)
    filenames = ("*.kl",)
    tokens = {"root": [_rule(*entry) for entry in (*PATTERNS, (r"\n|[^\S\n]+", ("",)))]}  # noqa: RUF012
