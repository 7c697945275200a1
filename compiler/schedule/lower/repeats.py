"""Reads a vector whose lanes repeat a few neighbouring elements, as `x[i // 2]` does.

That is one narrow read and a permutation, where it would otherwise be a gather.
"""

from __future__ import annotations

import math

from klc.compiler.lane.ops import Read
from klc.compiler.schedule.lower.storage import locate
from klc.compiler.schedule.lower.vectors import lane_numbers, take
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.poly import Atom, Poly
from klc.lang.ir.values import Value


def read_repeats(builder: Builder, gather: Read, lane: Value) -> Value | None:
    """`lane` is the vector 0, 1, ..."""
    offset, elem = Poly.of(gather.place.offset), gather.result.elem
    if gather.mask is not None or any(
        each.lanes > 1 and each is not lane for each in offset.values()
    ):
        return None
    offsets = [_in_lane(offset, lane, number, builder.facts) for number in range(lane.lanes)]
    distances = [(each - offsets[0]).constant for each in offsets]
    count = len(set(distances))
    if set(distances) != {*range(0, count * elem.size, elem.size)} or count.bit_count() > 1:
        return None
    narrow = lane_numbers(builder, Elem.I64, count)
    first = offsets[0] + Poly.of(narrow) * elem.size
    place = locate(builder, gather.place.memory, first, elem.size, narrow)
    builder.emit(read := Read(Value(elem, gather.result.name, count), place, None, gather.cache))
    return take(builder, read.result, [(each or 0) // elem.size for each in distances])


def _in_lane(poly: Poly, lane: Value, number: int, facts: Facts) -> Poly:
    """With as little of `number` left inside its quotients as their alignment allows."""

    def settled(atom: Atom) -> Poly:
        if isinstance(atom, Value):
            return Poly.of(number if atom is lane else atom)
        numerator = _in_lane(atom.numerator, lane, number, facts)
        if (divisor := atom.denominator.constant or 0) <= 0:
            return numerator // atom.denominator
        rest, (whole, part) = numerator - numerator.offset, divmod(numerator.offset, divisor)
        return (rest + part - part % math.gcd(facts.divisor(rest), divisor)) // divisor + whole

    return poly.map_atoms(settled)
