"""The highlighters agree with the grammar and the lexer."""

import json

import pytest
from pygments.token import Token
from syntax.corpus import FILES, ROOT

from klc.grammar.highlight import KLLexer
from klc.grammar.patterns import textmate_grammar
from klc.grammar.table import load_table
from klc.grammar.words import CLAUSE_WORDS, CONSTANT_WORDS, DECLARING_WORDS, RESERVED, TYPE_WORDS
from klc.lang.elements import ELEMS
from klc.lang.imports import read_source, source_from_text
from klc.lang.syntax.faults import SyntaxErrors
from klc.lang.syntax.lexer import tokenize
from klc.lang.syntax.lines import logical_lines

KEYWORDS = RESERVED | CLAUSE_WORDS | {*DECLARING_WORDS}
EXTENSION = ROOT / "grammar" / "vscode"
TRICKY = """
kernel k(step: i64, at: i64)
    requires step > 0 {
    sweep j in 0..n step -1 simd 4 at at { test = step - 1 if at else simd }
    for step in 0..step step step { print("let # ", 0x1.8p3, 1e-6, p.0.1) }  # let
}
"""


def test_the_word_lists_are_the_grammars():
    rules, table = load_table()
    tokens = {kind for row in table.states.values() for kind in row}
    tokens -= {rule.origin.name for rule in rules}
    assert {kind for kind in tokens if kind.islower()} == KEYWORDS
    assert {name for name in ELEMS if name.isidentifier()} <= TYPE_WORDS


@pytest.mark.parametrize("path", [None, *FILES], ids=lambda path: path.name if path else "tricky")
def test_pygments_colours_what_the_lexer_sees(path):
    source = read_source(path) if path else source_from_text(TRICKY)
    found = {at: (kind, text) for at, kind, text in KLLexer().get_tokens_unprocessed(source.text)}
    assert all(kind is not Token.Error for kind, _ in found.values())
    faults = SyntaxErrors(source)
    for line in logical_lines(tokenize(faults, 0, len(source.text)), faults):
        for token in line:
            if token.kind in KEYWORDS - CONSTANT_WORDS:
                assert found[token.start] == (Token.Keyword, token.text)
            elif token.kind in ("NUMBER", "STRING"):
                assert found[token.start][0] in Token.Literal
                assert found[token.start][1] == token.text
            elif token.kind == "NAME" and line[0].kind != "@":
                assert found[token.start][0] is not Token.Keyword, token


def test_the_extension_holds_the_current_textmate_grammar():
    contributions = json.loads((EXTENSION / "package.json").read_text())["contributes"]
    (grammar,), (language,) = contributions["grammars"], contributions["languages"]
    shipped = json.loads((EXTENSION / grammar["path"]).read_text())
    assert shipped == textmate_grammar(), "run `python -m klc.grammar`"
    assert shipped["scopeName"] == grammar["scopeName"]
    assert json.loads((EXTENSION / language["configuration"]).read_text())["comments"]
