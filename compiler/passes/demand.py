"""Where, and how often, the body of each lazy tensor would run if it were inlined."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from klc.lang.analysis.places import Loop, axes, is_bijection
from klc.lang.ir.ops import Block, Element, For, Forall, Generate, Index, Op, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks
from klc.lang.ir.values import Lazy, Value

_LONG = 8


class Step(NamedTuple):
    """The way into one block of an operation."""

    op: Op
    side: int
    copy: object = None
    """Tells apart the copies of a block that inlining makes."""


@dataclass(frozen=True, eq=False)
class Demand:
    """One copy of a lazy tensor's body."""

    index: Index
    path: tuple[Step, ...]
    """From the tensor's definition to the copy."""
    order: tuple[int, ...]
    """Sorts copies as they will be written."""

    @property
    def loops(self) -> list[Loop]:
        return [step.op for step in self.path if isinstance(step.op, Loop)]

    @property
    def axes(self) -> dict[Value, Poly]:
        return {i: n for loop in self.loops for i, n in axes(loop).items() if n != 1}

    @property
    def repeats(self) -> bool:
        """Whether it is likely to compute one element many times, as a broadcast does."""
        moving: set[Value] = set()
        for subscript in self.index:
            slopes = {i: subscript.split(i)[0] for i in self.axes if i in subscript.atoms()}
            if len(set(slopes.values())) == len(slopes):
                moving.update(slopes)
        return moving != set(self.axes) or any(isinstance(loop, While) for loop in self.loops)

    @property
    def is_broadcast_outwards(self) -> bool:
        """Whether a long loop repeats it, and it cannot be hoisted out of the innermost."""
        ignored = [i for i in self.axes if not any(each.mentions(i) for each in self.index)]
        is_long = any((self.axes[i].constant or _LONG) >= _LONG for i in ignored)
        return is_long and list(self.axes)[-1] not in ignored

    def is_total(self, shape: Index) -> bool:
        """Whether it takes every element, unless its loops have nothing to do."""
        is_certain = all(
            isinstance(op, Forall | Generate) or (isinstance(op, For) and not op.running)
            for op, _, _ in self.path
        )
        used = {i: n for i, n in self.axes.items() if any(s.mentions(i) for s in self.index)}
        return is_certain and is_bijection(self.index, used, shape)


class Demands:
    def __init__(self, block: Block) -> None:
        self.definitions: dict[Generate, tuple[Step, ...]] = {}
        """In order, each with the way to it."""
        self.uses: dict[Lazy, list[Demand]] = defaultdict(list)
        """The `Element`s, with paths that start at the top."""
        self.copies: dict[Lazy, list[Demand]] = {}
        self._count = 0
        self._index(block, ())

    def _index(self, block: Block, path: tuple[Step, ...]) -> None:
        for op in block:
            if isinstance(op, Element):
                self._count += 1
                self.uses[op.tensor].append(Demand(op.index, path, (self._count,)))
            elif isinstance(op, Generate):
                self.definitions[op] = path
            for side, inner in enumerate(blocks(op)):
                self._index(inner, (*path, Step(op, side)))

    def resolve(self, op: Generate, stored: Container[Lazy]) -> list[Demand]:
        """The copies of `op`. Every later tensor must have been resolved."""
        depth = len(self.definitions[op])
        found = []
        for use in self.uses[op.tensor]:
            partial = [Demand(use.index, (), use.order)]
            for step in reversed(use.path[depth:]):
                if isinstance(step.op, Generate) and step.op.tensor not in stored:
                    outers = self.copies[step.op.tensor]
                    partial = [_within(step.op, a, b) for a in outers for b in partial]
                else:
                    partial = [Demand(d.index, (step, *d.path), d.order) for d in partial]
            found += partial
        self.copies[op.tensor] = _without_repeats(found)
        return self.copies[op.tensor]


def _within(op: Generate, outer: Demand, inner: Demand) -> Demand:
    bindings = dict(zip(op.indices, outer.index, strict=True))
    index = tuple(subscript.at(bindings) for subscript in inner.index)
    path = tuple(step._replace(copy=(outer, step.copy)) for step in inner.path)
    return Demand(index, outer.path + path, outer.order + inner.order)


def _without_repeats(demands: list[Demand]) -> list[Demand]:
    """Less those that can reuse an earlier copy, in their own block or one around it."""
    kept, seen = [], set()
    for demand in sorted(demands, key=lambda demand: demand.order):
        index, path = demand.index, demand.path
        if not any((index, path[:length]) in seen for length in range(len(path) + 1)):
            seen.add((index, path))
            kept.append(demand)
    return kept
