"""Finds where, and how often, the body of each lazy tensor would run if it were inlined."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from klc.lang.analysis.places import Loop, axes, is_bijection
from klc.lang.ir.ops import Block, Element, For, Forall, Generate, Index, Op, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, definitions
from klc.lang.ir.values import Lazy, Value


class BlockEntry(NamedTuple):
    """The way into one block of an operation."""

    op: Op
    side: int
    copy: object = None
    """Tells apart the copies of a block that inlining makes."""


@dataclass(frozen=True, eq=False)
class Demand:
    """One copy of a lazy tensor's body."""

    index: Index
    path: tuple[BlockEntry, ...]
    """From the tensor's definition to the copy."""
    order: tuple[int, ...]
    """Sorts copies as they will be written."""

    @cached_property
    def loops(self) -> list[Loop]:
        around = (entry.op for entry in self.path if isinstance(entry.op, Loop))
        return [loop for loop in around if isinstance(loop, While) or axes(loop)]

    @cached_property
    def axes(self) -> dict[Value, Poly]:
        return {i: n for loop in self.loops for i, n in axes(loop).items() if n != 1}

    @cached_property
    def ignored_axes(self) -> dict[Value, Poly]:
        """Those that its index does not mention."""
        return {i: n for i, n in self.axes.items() if not any(s.mentions(i) for s in self.index)}

    @property
    def repeats(self) -> bool:
        """Whether it is likely to compute one element many times, as a broadcast does."""
        moving: set[Value] = set()
        for subscript in self.index:
            slopes = {i: subscript.split(i)[0] for i in self.axes if i in subscript.atoms()}
            if len(set(slopes.values())) == len(slopes):
                moving.update(slopes)
        return moving != set(self.axes) or any(isinstance(loop, While) for loop in self.loops)

    def is_total(self, shape: Index) -> bool:
        """Whether it takes every element, unless one of its ignored axes is empty."""
        is_certain = all(
            isinstance(op, Forall | Generate) or (isinstance(op, For) and not op.running)
            for op, _, _ in self.path
        )
        used = {i: n for i, n in self.axes.items() if i not in self.ignored_axes}
        return is_certain and is_bijection(self.index, used, shape)


class Demands:
    def __init__(self, block: Block) -> None:
        self.definitions: dict[Generate, tuple[BlockEntry, ...]] = {}
        """In order, each with the way to it."""
        self.uses: dict[Lazy, list[Demand]] = defaultdict(list)
        """The `Element`s, with paths that start at the top."""
        self.copies: dict[Lazy, list[Demand]] = {}
        self.computed: dict[Value, Generate] = {}
        """The values that a lazy tensor's body computes, each with the innermost such tensor."""
        self._count = 0
        self._variants: dict[tuple[Value, Index], Poly] = {}
        """Stand-ins for the copies that inlining makes of a computed value, by element."""
        self._index(block, (), None)

    def _index(self, block: Block, path: tuple[BlockEntry, ...], lazy: Generate | None) -> None:
        for op in block:
            if isinstance(op, Element):
                self._count += 1
                self.uses[op.tensor].append(Demand(op.index, path, (self._count,)))
            elif isinstance(op, Generate):
                self.definitions[op] = path
            if lazy and not op.nested:
                self.computed |= dict.fromkeys(definitions(op), lazy)
            for side, inner in enumerate(blocks(op)):
                holder = op if isinstance(op, Generate) else lazy
                self._index(inner, (*path, BlockEntry(op, side)), holder)

    def resolve(self, op: Generate, stored: Container[Lazy]) -> list[Demand]:
        """The copies of `op`. Every later tensor must have been resolved."""
        depth = len(self.definitions[op])
        found = []
        for use in self.uses[op.tensor]:
            partial = [Demand(use.index, (), use.order)]
            for entry in reversed(use.path[depth:]):
                if isinstance(entry.op, Generate) and entry.op.tensor not in stored:
                    outers = self.copies[entry.op.tensor]
                    partial = [self._within(entry.op, a, b) for a in outers for b in partial]
                else:
                    partial = [Demand(d.index, (entry, *d.path), d.order) for d in partial]
            found += partial
        self.copies[op.tensor] = _without_repeats(found)
        return self.copies[op.tensor]

    def _within(self, op: Generate, outer: Demand, inner: Demand) -> Demand:
        """`inner`, which is made in the body of `op`, as seen from the copy `outer` of that."""
        bindings = dict(zip(op.indices, outer.index, strict=True))
        for value in (value for subscript in inner.index for value in subscript.values()):
            if self._is_computed_in(op, value):
                bindings[value] = self._variant(value, op, outer.index)
        index = tuple(subscript.at(bindings) for subscript in inner.index)
        path = tuple(entry._replace(copy=(outer, entry.copy)) for entry in inner.path)
        return Demand(index, outer.path + path, outer.order + inner.order)

    def _is_computed_in(self, op: Generate, value: Value) -> bool:
        lazy = self.computed.get(value)
        return bool(lazy and (lazy is op or any(op is e.op for e in self.definitions[lazy])))

    def _variant(self, value: Value, op: Generate, element: Index) -> Poly:
        """A clamped or gathered subscript is another value in each element that computes it."""
        if (value, element) not in self._variants:
            variant = Value(value.elem)
            self._variants[value, element], self.computed[variant] = Poly.of(variant), op
        return self._variants[value, element]


def _without_repeats(demands: list[Demand]) -> list[Demand]:
    """`demands`, less those that can reuse an earlier copy, in their own block or one around it."""
    kept, seen = [], set()
    for demand in sorted(demands, key=lambda demand: demand.order):
        index, path = demand.index, demand.path
        if not any((index, path[:length]) in seen for length in range(len(path) + 1)):
            seen.add((index, path))
            kept.append(demand)
    return kept
