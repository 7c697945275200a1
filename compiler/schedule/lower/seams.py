"""The value that each of a loop's `Seams` has in one vector, and whether all its lanes share it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from klc.compiler.schedule.seams import Seams
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.values import Value

_Ends = tuple[Poly, Poly]
"""A polynomial in a vector's first lane, and in its last."""


class Agreement(NamedTuple):
    holds: Value
    """The vector straddles no seam."""
    tests: dict[Value, Value]
    divisions: list[tuple[Poly, Poly]]
    """The first lane's dividends, with their divisors."""


def agreement_between(ends: _Ends, index: Value, seams: Seams, scalar: Rewriter) -> Agreement:
    """For the vector in which `index` goes from one of `ends` to the other."""
    builder, conditions, tests, divisions = scalar.builder, [], {}, []

    def at_ends(poly: Poly) -> _Ends:
        found = []
        for end in ends:
            scalar.bind([index], [end])
            found.append(scalar.mapped(poly))
        if slope := (poly.slope(index) or ZERO).constant:
            # What wraps between the ends need not lie between them.
            conditions.append(builder.relate(Opcode.LE, *found[:: 1 if slope > 0 else -1]))
        return found[0], found[1]

    for test in seams.tests:
        assert test.definition is not None
        opcode, (left, right) = test.definition.opcode, map(Poly.of, test.definition.args)
        lefts, rights = at_ends(left), at_ends(right)
        conditions += _agreements(builder, opcode, lefts, rights)
        tests[test] = builder.relate(opcode, lefts[0], rights[0])
    for dividend, divisor in seams.divisions:
        (first, last), divisor = at_ends(dividend), scalar.mapped(divisor)
        room = divisor - first % divisor
        conditions += (
            builder.relate(Opcode.LT, 0, divisor),
            builder.relate(Opcode.LT, last - first, room),
        )
        divisions.append((first, divisor))
    return Agreement(builder.all_of(*conditions), tests, divisions)


def _agreements(builder: Builder, opcode: Opcode, left: _Ends, right: _Ends) -> Iterator[Value]:
    """A range test may fail at both ends and hold between them, so it counts as two orders."""
    if opcode is Opcode.IN_RANGE:
        yield from _agreements(builder, Opcode.LE, (ZERO, ZERO), left)
        opcode = Opcode.LT
    outcomes = (builder.relate(opcode, *sides) for sides in zip(left, right, strict=True))
    yield builder.compute(Opcode.EQ, *outcomes)
