"""Runs the grammar's LALR table over tokens, building nodes as it goes. Nothing here recurses."""

from __future__ import annotations

from typing import Any

from klc.grammar.table import Rule, load_table
from klc.lang.syntax.builder import Builder
from klc.lang.syntax.faults import Faults, LimitError
from klc.lang.syntax.lexer import END_OF_FILE, Token

MAX_DEPTH = 200
"""Of blocks, brackets and operators together. Later stages recurse over the tree."""
_MAX_STACK = 10 * MAX_DEPTH

# A symbol on the stack: its value, where it starts, and the depth of its tree.
_Entry = tuple[Any, int, int]


class Automaton:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._builder = Builder(faults)
        _, self._rules, self._actions, self._gotos = load_table()
        self._states = [0]
        self._entries: list[_Entry] = []
        self._end = 0

    @property
    def result(self) -> Any:
        """The value of the whole input, once `END_OF_FILE` has been fed."""
        return self._entries[0][0]

    def feed(self, token: Token) -> bool:
        """Takes `token`, if it can come next."""
        states, kind = self._states, token.kind
        while (action := self._actions[states[-1]].get(kind)) is not None:
            if action >= 0:
                states.append(action)
                self._entries.append((token, token.start, 0))
                self._end = token.end
                if len(states) > _MAX_STACK:
                    raise self._too_deep(token.start, token.end)
                return True
            rule = self._rules[~action]
            if not (rule.transparent and rule.size == 1):
                self._reduce(rule, token)
            del states[len(states) - rule.size :]
            states.append(self._gotos[states[-1]][rule.symbol])
            if kind == END_OF_FILE and rule.symbol == "start":
                return True
        return False

    def accepts(self, *kinds: str) -> bool:
        """Whether tokens of these kinds could come next."""
        if kinds[0] not in self._actions[self._states[-1]]:
            return False
        states = self._states.copy()
        for kind in kinds:
            while (action := self._actions[states[-1]].get(kind)) is not None and action < 0:
                rule = self._rules[~action]
                del states[len(states) - rule.size :]
                states.append(self._gotos[states[-1]][rule.symbol])
            if action is None:
                return False
            states.append(action)
        return True

    def discard(self) -> int:
        """Forgets the last symbol, and gives the offset where it started."""
        self._states.pop()
        return self._entries.pop()[1]

    def _reduce(self, rule: Rule, lookahead: Token) -> None:
        first = len(self._entries) - rule.size
        entries = self._entries[first:]
        start = entries[0][1] if entries else lookahead.start
        parts: list[Any] = []
        depth = 0
        for position in rule.kept:
            value, _, below = (None, 0, 0) if position is None else entries[position]
            depth = max(depth, below)
            if not isinstance(value, list):
                parts.append(value)
            elif parts:
                parts += value
            else:
                # A repetition grows in place, which keeps a long one linear.
                parts = value

        built: object = parts
        if not rule.builder.startswith("_"):
            depth += 1
            if depth > MAX_DEPTH:
                raise self._too_deep(start, self._end)
            built = self._builder.build(rule.builder, self._faults.span(start, self._end), parts)
        self._entries[first:] = [(built, start, depth)]

    def _too_deep(self, start: int, end: int) -> LimitError:
        message = f"blocks, brackets and operators nest more than {MAX_DEPTH} deep here"
        hint = "name some of the parts with `let`, or move them into a function"
        return self._faults.limit(self._faults.span(start, end), message, hint)
