"""lark's LALR table for kl.lark.

lark takes longer to build the table than klc takes to compile a kernel, so the package ships it
as plain data, in kl.json. If the grammar has changed since, lark builds it afresh.
"""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import lark
from lark.grammar import Rule
from lark.parsers.lalr_analysis import IntParseTable, Reduce, Shift

GRAMMAR_FILE = Path(__file__).with_name("kl.lark")
TABLE_FILE = GRAMMAR_FILE.with_suffix(".json")
START = "start"


class StoredTable(TypedDict):
    checksum: int
    """Of the grammar."""
    rules: list[dict[str, Any]]
    states: list[dict[str, int]]
    """For each symbol, the state to go to, or `~n` to reduce by rule `n`. State 0 starts."""


class ParseTable(NamedTuple):
    rules: list[Rule]
    states: IntParseTable
    """A fixed token goes by its spelling."""


def load_table() -> ParseTable:
    """The table of the grammar as it is now."""
    grammar = GRAMMAR_FILE.read_text("utf-8")
    stored: StoredTable = json.loads(TABLE_FILE.read_bytes())
    if stored["checksum"] != zlib.crc32(grammar.encode()):
        stored = build_table(grammar)
    rules = [Rule.deserialize(rule, {}) for rule in stored["rules"]]
    states = {
        number: {symbol: (Shift, n) if n >= 0 else (Reduce, rules[~n]) for symbol, n in row.items()}
        for number, row in enumerate(stored["states"])
    }
    first, last = {START: 0}, {START: stored["states"][0][START]}
    return ParseTable(rules, IntParseTable(states, first, last))  # type: ignore[no-untyped-call]


def build_table(grammar: str) -> StoredTable:
    """Has lark analyse `grammar`, refusing any conflict. The numbering is reproducible."""

    class NoLexer(lark.lexer.Lexer):
        def __init__(self, configuration: object) -> None: ...
        def lex(self, lexer_state: Any, parser_state: Any) -> Any: ...

    parser = lark.Lark(grammar, parser="lalr", lexer=NoLexer, strict=True)
    analysis = parser.parse_interactive("").parser_state.parse_conf
    spellings = {terminal.name: terminal.pattern.value for terminal in parser.terminals}
    states: list[Any] = [analysis.start_state]
    rules: list[Any] = []
    rows: list[dict[str, int]] = []
    for state in states:
        rows.append({})
        for symbol, (action, target) in sorted(analysis.states[state].items()):
            found = states if action is Shift else rules
            if target not in found:
                found.append(target)
            number = found.index(target)
            rows[-1][spellings.get(symbol, str(symbol))] = number if action is Shift else ~number
    checksum = zlib.crc32(grammar.encode())
    return StoredTable(checksum=checksum, rules=[rule.serialize() for rule in rules], states=rows)
