"""Solves subscripts for the loop indices that reach a given element, so that a read can gather.

A solution need only be complete. Whoever uses it tests the ranges and the subscripts again.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Index
from klc.lang.ir.poly import ZERO, Poly, Quotient, flatten
from klc.lang.ir.values import Value


class Inverse(NamedTuple):
    solved: dict[Value, Poly]
    """In terms of the element and of the other indices, which are to be summed over."""
    is_direct: bool
    """False if that sum would search, as it must for a subscript that comes from data."""


def invert(
    index: Index,
    element: Index,
    shape: Index,
    axes: Mapping[Value, Poly],
    computed: Container[Value],
    facts: Facts,
) -> Inverse:
    """Solves `index == element`. `axes` are outermost first, and the loops define `computed`."""
    with facts.scope():
        for axis, extent in axes.items():
            facts.assume_index(Poly.of(axis), extent)
        solver = _Solver(axes, computed, facts)
        gaps = sorted(_gaps(index, element, shape, axes), key=lambda gap: len(solver.unknown(gap)))
        stuck = [gap for gap in gaps if not solver.solve(gap.at(solver.solved))]
    order = list(axes)
    for axis, position in solver.solved.items():
        deeper = order[order.index(axis) :]
        if any(solver.is_jagged(each) and position.mentions(each) for each in deeper):
            return Inverse({}, False)
    return Inverse(solver.solved, not stuck or len(solver.solved) == len(axes))


def _gaps(index: Index, element: Index, shape: Index, axes: Container[Value]) -> Iterator[Poly]:
    """Polynomials that must be 0. Axes that a reshape has split are put together again."""

    def divides_an_axis(poly: Poly) -> bool:
        quotients = (Poly.of(atom) for atom in poly.atoms() if isinstance(atom, Quotient))
        return any(value in axes for quotient in quotients for value in quotient.values())

    def gap(start: int, stop: int) -> Poly:
        part = slice(start, stop)
        return flatten(index[part], shape[part]) - flatten(element[part], shape[part])

    start = 0
    while start < len(index):
        stops = range(start + 1, len(index) + 1)
        stop = next((each for each in stops if not divides_an_axis(gap(start, each))), start + 1)
        yield gap(start, stop)
        start = stop


class _Solver:
    def __init__(
        self, axes: Mapping[Value, Poly], computed: Container[Value], facts: Facts
    ) -> None:
        self._axes, self._computed, self._facts = axes, computed, facts
        self.solved: dict[Value, Poly] = {}
        self._summed: set[Value] = set()

    def unknown(self, gap: Poly) -> list[Value]:
        return [axis for axis in self._axes if axis not in self._summed and gap.mentions(axis)]

    def is_jagged(self, axis: Value) -> bool:
        return self._varies(self._axes[axis])

    def solve(self, gap: Poly) -> bool:
        """Settles each index in `gap`, as the digits of a mixed radix if they are that."""
        signs = {axis: self._sign(gap.slope(axis)) for axis in self.unknown(gap)}
        if not all(signs.values()) or any(value in self._computed for value in gap.values()):
            return False
        while signs:
            strides = {axis: gap.split(axis)[0] * sign for axis, sign in signs.items()}
            lead = next((axis for axis in signs if self._outweighs(axis, strides)), None)
            if lead is None:
                self._summed.add(shortest := self._shortest(list(signs)))
                del signs[shortest]
                continue
            rest = gap.at(dict.fromkeys(signs, ZERO))
            sign = signs.pop(lead)
            opposed = [axis for axis in signs if signs[axis] != sign]
            self.solved[lead] = (self._reach(opposed, strides) - rest * sign) // strides[lead]
            gap = gap.at({lead: self.solved[lead]})
        return True

    def _varies(self, poly: Poly) -> bool:
        return any(value in self._axes or value in self._computed for value in poly.values())

    def _sign(self, slope: Poly | None) -> int:
        if slope is None or self._varies(slope):
            return 0
        return next((sign for sign in (1, -1) if self._facts.at_most(1, slope * sign)), 0)

    def _reach(self, axes: Sequence[Value], strides: Mapping[Value, Poly]) -> Poly:
        return sum((strides[axis] * (self._axes[axis] - 1) for axis in axes), ZERO)

    def _outweighs(self, axis: Value, strides: Mapping[Value, Poly]) -> bool:
        """Whether one step of `axis` goes further than all the others can together."""
        others = [each for each in strides if each is not axis]
        is_bounded = not any(map(self.is_jagged, others))
        return is_bounded and self._facts.at_most(self._reach(others, strides) + 1, strides[axis])

    def _shortest(self, axes: list[Value]) -> Value:
        """The one to sum over. Of unknown extents, the innermost is most likely a window."""
        straight = [axis for axis in reversed(axes) if not self.is_jagged(axis)]
        return min(
            straight, key=lambda axis: self._axes[axis].constant or math.inf, default=axes[0]
        )
