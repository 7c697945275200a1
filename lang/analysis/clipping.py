"""Splits an access whose subscripts hold `min` or `max` into cases that hold neither.

Chunks such as `y[min(s * c, N) : min((s + 1) * c, N)]` are linear in each case.
"""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from itertools import product, takewhile

from klc.lang.analysis.feasibility import is_feasible
from klc.lang.analysis.places import axes
from klc.lang.analysis.touches import Touch
from klc.lang.elements import Elem
from klc.lang.ir.ops import Assume, Compute, For, Forall, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.values import Value

_MOST_EXTREMES = 3


@dataclass(frozen=True)
class Unclipped:
    """An access as cases whose subscripts hold no `min` or `max` that changes."""

    cases: list[Touch]
    """Whenever the access happens, it is one of these."""
    unwrapped: set[Poly]
    """That holds only if none of these wraps."""


def unclipped(touch: Touch, changing: Set[Value]) -> Unclipped:
    """`touch`, split at each `min` and `max` among the values that are `changing`."""
    mentioned = {value for subscript in touch.index for value in subscript.values()}
    ranges = {i: n for loop in touch.loops for i, n in axes(loop).items() if i in mentioned}
    limits = [pair for pair in _limits(touch) if any(map((pair[1] - pair[0]).mentions, ranges))]
    ends = [end for pair in limits for end in pair]
    extremes = _extremes([*touch.index, *ranges.values(), *ends], changing)
    if not (extremes or limits) or len(extremes) > _MOST_EXTREMES:
        return Unclipped([touch], set())
    found = Unclipped([], set())
    for sides in product((0, 1), repeat=len(extremes)):
        bindings: dict[Value, Poly] = {}
        known, unwrapped = [], set()
        for op, side in zip(extremes, sides, strict=True):
            chosen, rival = (Poly.of(op.args[k]).at(bindings) for k in (side, 1 - side))
            bindings[op.result] = chosen
            known.append(rival - chosen if op.opcode is Opcode.MIN else chosen - rival)
            unwrapped |= {chosen, rival}
        rooms = [extent.at(bindings) - 1 - Poly.of(index) for index, extent in ranges.items()]
        rooms += ((high - low).at(bindings) for low, high in limits)
        unwrapped.update(poly.at(bindings) for poly in (*ranges.values(), *ends))
        # The prover would not find that a chunk that is cut short is still within its stride.
        known += [*map(Poly.of, ranges), *rooms, *(a + b for a, b in product(rooms, known))]
        known += (poly.at(bindings) for poly in touch.known)
        subscripts = tuple(subscript.at(bindings) for subscript in touch.index)
        found.unwrapped.update(unwrapped, subscripts)
        if is_feasible((), known, [ZERO]):
            found.cases.append(replace(touch, index=subscripts, known=tuple(dict.fromkeys(known))))
    return found


def _limits(touch: Touch) -> Iterator[tuple[Poly, Poly]]:
    """Pairs in order, which a range states of its index when its length could wrap."""
    for loop in touch.loops:
        body = loop.body if isinstance(loop, For | Forall) else ()
        for op in takewhile(lambda op: isinstance(op, Compute | Assume), body):
            test = op.condition.definition if isinstance(op, Assume) else None
            if test and test.opcode is Opcode.LE and test.args[0].elem is Elem.I64:
                yield Poly.of(test.args[0]), Poly.of(test.args[1])


def _extremes(polys: list[Poly], changing: Set[Value]) -> list[Compute]:
    """Those that `polys` rest on, each after any that it rests on itself."""
    found: set[Compute] = set()
    while polys and len(found) <= _MOST_EXTREMES:
        for value in polys.pop().values():
            op = value.definition
            if op is None or op in found:
                continue
            if op.opcode in (Opcode.MIN, Opcode.MAX) and value in changing:
                polys += map(Poly.of, op.args)
                found.add(op)
    return sorted(found, key=lambda op: op.result.age)
