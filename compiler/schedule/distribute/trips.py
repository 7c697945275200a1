"""How often the code inside a parallel loop runs, as far as constants bound that."""

from __future__ import annotations

import math
from collections.abc import Iterable

from klc.compiler.schedule.extents import MODEST_EXTENT
from klc.lang.analysis.places import axes, enter
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Block, Forall, Index, Op
from klc.lang.ir.values import Value


class Trips:
    """A survey of the loops inside one loop."""

    def __init__(self, loop: Forall) -> None:
        self.most: dict[Value, int] = {}
        """The most values that each inner index takes, up to `MODEST_EXTENT`."""
        self.around: dict[Op, tuple[Value, ...]] = {}
        """The indices of the inner loops around each operation."""
        self._facts = Facts()
        for body in enter(self._facts, loop):
            self._survey(body, ())

    def _survey(self, block: Block, around: tuple[Value, ...]) -> None:
        for op in block:
            self.around[op] = around
            for index, extent in axes(op).items():
                self.most[index] = int(min(max(self._facts.interval(extent)[1], 0), MODEST_EXTENT))
            for inner in enter(self._facts, op):
                self._survey(inner, (*around, *axes(op)))

    def over(self, indices: Iterable[Value]) -> int:
        """The most combinations of `indices`."""
        return math.prod(self.most[index] for index in indices)

    def moving(self, op: Op, index: Index) -> list[Value]:
        """The indices around `op` that `index` mentions."""
        return [each for each in self.around[op] if any(at.mentions(each) for at in index)]
