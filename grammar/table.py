"""The LALR table of kl.lark, as plain data.

lark takes longer to build the table than klc takes to compile a kernel, so the package ships it
as kl.json. If the grammar has changed since, lark builds it afresh.
"""

from __future__ import annotations

import json
import zlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import lark.grammar

GRAMMAR_FILE = Path(__file__).with_name("kl.lark")
TABLE_FILE = GRAMMAR_FILE.with_suffix(".json")


class Rule(NamedTuple):
    symbol: str
    size: int
    """How many symbols it replaces."""
    kept: list[int | None]
    """The positions of those that carry a value, with None for an absent `[option]`."""
    builder: str
    """What makes its value. One that starts with `_` adds its parts to the rule above."""
    transparent: bool
    """Whether a lone part is its value as it stands."""


class Table(NamedTuple):
    """Parsing starts in state 0. A fixed token goes by its spelling."""

    checksum: int
    rules: list[Rule]
    actions: list[dict[str, int]]
    """For each state and token, the state to shift to, or `~n` to reduce by rule `n`."""
    gotos: list[dict[str, int]]
    """For each state and rule symbol, the next state."""


@cache
def load_table() -> Table:
    """The table of the grammar as it is now."""
    grammar = GRAMMAR_FILE.read_text("utf-8")
    shipped = Table(**json.loads(TABLE_FILE.read_bytes()))
    if shipped.checksum != zlib.crc32(grammar.encode()):
        return build_table(grammar)
    return shipped._replace(rules=[Rule(*rule) for rule in shipped.rules])


def build_table(grammar: str) -> Table:
    """Has lark analyse `grammar`, refusing any conflict. The numbering is reproducible."""
    import lark
    from lark.parsers.lalr_analysis import Shift

    class NoLexer(lark.lexer.Lexer):
        def __init__(self, configuration: object) -> None: ...
        def lex(self, lexer_state: Any, parser_state: Any) -> Any: ...

    parser = lark.Lark(grammar, parser="lalr", lexer=NoLexer, strict=True)
    analysis = parser.parse_interactive("").parser_state.parse_conf
    spellings = {terminal.name: terminal.pattern.value for terminal in parser.terminals}
    symbols = {rule.origin.name for rule in parser.rules}
    table = Table(zlib.crc32(grammar.encode()), [], [], [])
    states: list[Any] = [analysis.start_state]
    rules: list[Any] = []
    for state in states:
        table.actions.append({})
        table.gotos.append({})
        for name, (action, target) in sorted(analysis.states[state].items()):
            found = states if action is Shift else rules
            if target not in found:
                found.append(target)
            number = found.index(target)
            row = table.gotos[-1] if name in symbols else table.actions[-1]
            row[spellings.get(name, str(name))] = number if action is Shift else ~number
    table.rules.extend(map(_plain_rule, rules))
    return table


def _plain_rule(rule: lark.grammar.Rule) -> Rule:
    symbols = iter(enumerate(rule.expansion))
    kept: list[int | None] = []
    for absent in rule.options.empty_indices or [False] * len(rule.expansion):
        if absent:
            kept.append(None)
            continue
        position, symbol = next(symbols)
        if rule.options.keep_all_tokens or not getattr(symbol, "filter_out", False):
            kept.append(position)
    name = str(rule.origin.name)
    transparent = rule.options.expand1 and not rule.alias
    return Rule(name, len(rule.expansion), kept, str(rule.alias or name), transparent)
