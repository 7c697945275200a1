"""Feeds tokens to lark's LALR parser, and builds each node as its rule is reduced.

Nothing here recurses, so the depth of the source costs no stack.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any, cast

import lark
from lark.grammar import Rule
from lark.parse_tree_builder import ParseTreeBuilder
from lark.parsers.lalr_parser_state import ParseConf, ParserState

from klc.grammar.table import START, ParseTable, load_table
from klc.lang.syntax.builder import NodeBuilder
from klc.lang.syntax.faults import ParseLimitError, SyntaxErrors
from klc.lang.syntax.lexer import END_OF_FILE, Token

MAX_DEPTH = 200
"""Of blocks, brackets and operators together. Later stages recurse over the tree."""
_MAX_STACK = 10 * MAX_DEPTH

_Callback = Callable[[list[Any]], Any]


@cache
def _grammar() -> tuple[ParseTable, dict[Rule, _Callback]]:
    """The table, and for each rule what drops its punctuation and splices in its repetitions."""
    table = load_table()
    shaper = cast(Any, ParseTreeBuilder)(table.rules, lark.Tree, maybe_placeholders=True)
    return table, shaper.create_callback()


class Automaton:
    """One parse in progress, which can also try tokens out and take symbols back."""

    def __init__(self, faults: SyntaxErrors) -> None:
        self._faults = faults
        self._builder = NodeBuilder(faults)
        table, shapers = _grammar()
        callbacks: dict[Any, Any] = {
            rule: itemgetter(0) if _passes_through(rule) else partial(self._reduce, shape)
            for rule, shape in shapers.items()
        }
        self._parser = ParserState(ParseConf(table.states, callbacks, START), cast(Any, None))
        self._recogniser = ParseConf(table.states, {}, START)
        # Beside each value on lark's stack: where its text starts, and the depth of its tree.
        self._marks: list[tuple[int, int]] = []
        self._next_start = self._last_end = 0

    @property
    def result(self) -> Any:
        """The value of the whole input, once `END_OF_FILE` has been fed."""
        return self._parser.value_stack[0]

    def feed(self, token: Token) -> bool:
        """Takes `token`, if it can come next."""
        self._next_start = token.start
        try:
            self._parser.feed_token(cast(lark.Token, token), is_end=token.kind == END_OF_FILE)
        except lark.UnexpectedToken:
            return False
        self._marks.append((token.start, 0))
        self._last_end = token.end
        if len(self._marks) > _MAX_STACK:
            raise self._too_deep(token.start, token.end)
        return True

    def accepts(self, *kinds: str) -> bool:
        """Whether tokens of these kinds could come next."""
        states = self._parser.state_stack
        if kinds[0] not in self._recogniser.states[states[-1]]:
            return False
        trial = ParserState(self._recogniser, self._parser.lexer, states.copy())
        try:
            for kind in kinds:
                trial.feed_token(lark.Token(kind, ""), is_end=kind == END_OF_FILE)
        except lark.UnexpectedToken:
            return False
        return True

    def discard(self) -> int:
        """Forgets the last symbol, or with a `}` its whole block. Gives where that started."""
        open_blocks = 0
        while True:
            self._parser.state_stack.pop()
            value, (start, _) = self._parser.value_stack.pop(), self._marks.pop()
            if isinstance(value, Token):
                open_blocks += (value.kind == "}") - (value.kind == "{")
            if open_blocks <= 0:
                return start

    def _reduce(self, shape: _Callback, parts: list[Any]) -> object:
        first = len(self._marks) - len(parts)
        marks = self._marks[first:] or [(self._next_start, 0)]
        start, depth = marks[0][0], max(depth for _, depth in marks)
        value = shape(parts)
        if isinstance(value, lark.Tree) and not value.data.startswith("_"):
            # An arm of `else if` is one level, though it takes two rules.
            if value.data != "otherwise":
                depth += 1
            if depth > MAX_DEPTH:
                raise self._too_deep(start, self._last_end)
            span = self._faults.span(start, self._last_end)
            value = self._builder.build(value.data, span, value.children)
        self._marks[first:] = [(start, depth)]
        return value

    def _too_deep(self, start: int, end: int) -> ParseLimitError:
        message = f"blocks, brackets and operators nest more than {MAX_DEPTH} deep here"
        hint = "name some of the parts with `let`, or move them into a function"
        return self._faults.limit(self._faults.span(start, end), message, hint)


def _passes_through(rule: Rule) -> bool:
    """Whether the value of `rule` is that of its one part. Most reductions are of this kind."""
    return rule.options.expand1 and len(rule.expansion) == 1 and not rule.alias
