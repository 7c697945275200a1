"""The scheduler's choices. Each is put to a `Chooser` with its legal options, and recorded.

Legality and profit stay apart: a kernel is right under any of the options, and the default is the
one that the policy expects to be fastest, unless a `@schedule` asks for another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from klc.compiler.schedule.adviser import Adviser
from klc.lang.advice import Option as Option
from klc.lang.ir.ops import (
    Accumulate,
    AccumulateAt,
    Block,
    Compute,
    Extremum,
    Opcode,
    Operator,
    Prefix,
)
from klc.lang.ir.traverse import walk
from klc.lang.source import Span

OptionT = TypeVar("OptionT", bound=Option)

SWITCH = (False, True)


class ChoiceSite(NamedTuple):
    """Names a choice by the kernel's own text, so that it is the same in every compilation."""

    line: int
    column: int
    name: str
    ordinal: int
    """Tells apart the choices of one name at one place, as for the launches of a statement."""

    def __str__(self) -> str:
        return f"{self.line}:{self.column} {self.name}" + f"'{self.ordinal}" * (self.ordinal > 0)


@dataclass(frozen=True)
class Choice:
    site: ChoiceSite
    options: tuple[Option, ...]
    default: Option
    changes_bits: bool
    """Whether another option may round a result differently."""


Chooser = Callable[[Choice], Option]


def by_default(choice: Choice) -> Option:
    return choice.default


class Choices:
    """Those made for one kernel."""

    def __init__(self, body: Block, chooser: Chooser, adviser: Adviser) -> None:
        self.taken: dict[Choice, Option] = {}
        self._chooser, self._adviser = chooser, adviser
        self._asked: Counter[tuple[int, int, str]] = Counter()
        ops = list(walk(body))
        self._is_fast = any(isinstance(op, Compute) and op.fast for op in ops)
        self._order_matters = any(
            _rounds(op.operator) for op in ops if isinstance(op, Accumulate | AccumulateAt | Prefix)
        )

    def choose(
        self,
        name: str,
        span: Span,
        options: Iterable[OptionT],
        default: OptionT,
        regroups: bool = True,
    ) -> OptionT:
        """One of `options`. `regroups` is false if none can change the order of a reduction."""
        legal = tuple(dict.fromkeys(options))
        assert default in legal, f"the default for `{name}`, {default}, is not among {legal}"
        if (advised := self._adviser.advised(name, span, legal)) is not None:
            default = legal[legal.index(advised)]
        if len(legal) == 1:
            return default
        while span.called_from:
            span = span.called_from
        place = span.line, span.column, name
        site = ChoiceSite(*place, self._asked[place])
        self._asked[place] += 1
        choice = Choice(site, legal, default, self._is_fast or (regroups and self._order_matters))
        taken = self.taken[choice] = legal[legal.index(self._chooser(choice))]
        return taken


def _rounds(operator: Operator) -> bool:
    """Whether its result may depend on how its terms are grouped. A user's always may."""
    if isinstance(operator.kind, Opcode):
        return operator.kind in (Opcode.ADD, Opcode.MUL) and operator.elems[0].is_float
    return not isinstance(operator.kind, Extremum)
