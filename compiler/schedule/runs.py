"""Quotients that stay the same along a run of neighbours, as those of a reshaped view do.

If 16 divides `n`, then `(16 * a + lane) // n` is `16 * a // n` in all of 16 lanes. A subscript made
of such quotients then needs one division for the vector, and no gather.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from klc.compiler.schedule.assumptions import Assumptions
from klc.compiler.schedule.loops import accesses_in
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Forall
from klc.lang.ir.poly import ZERO, Atom, Poly, Quotient


def learn_runs(loop: Forall, width: int, assumptions: Assumptions) -> None:
    """Specialises on whether `width` divides what the subscripts divide the last index by."""
    for quotient in quotients_in(loop):
        if quotient.numerator.slope(loop.indices[-1]) == 1:
            for value in quotient.denominator.values():
                assumptions.learn_divisor(value, width)


def by_runs(poly: Poly, facts: Facts, known: Mapping[Poly, Poly] | None = None) -> Poly:
    """`poly` without the terms of each numerator that can never change its quotient.

    `known` gives the value of some quotients in this vector.
    """

    def settled(atom: Atom) -> Poly:
        if not isinstance(atom, Quotient):
            return Poly.of(atom)
        if known and Poly.of(atom) in known:
            return known[Poly.of(atom)]
        numerator = by_runs(atom.numerator, facts, known)
        denominator = by_runs(atom.denominator, facts, known)
        if facts.nonnegative(denominator):
            divisor = facts.divisor(denominator)
            # Only a power of two still divides a numerator that has wrapped.
            numerator -= _remainder(numerator, divisor & -divisor, facts)
        return numerator // denominator

    return poly.map_atoms(settled) if any(isinstance(a, Quotient) for a in poly.atoms()) else poly


def quotients_in(loop: Forall) -> list[Quotient]:
    """Those of its subscripts. Inner ones come first, since they may decide those around them."""

    def within(poly: Poly) -> Iterator[Quotient]:
        for atom in poly.atoms():
            if isinstance(atom, Quotient):
                yield from within(atom.numerator)
                yield atom

    subscripts = (at for op in accesses_in(loop.body) for at in op.index)
    return list(dict.fromkeys(each for at in subscripts for each in within(at)))


def _remainder(poly: Poly, unit: int, facts: Facts) -> Poly:
    """Terms that are what is left over by some factor of `unit`, which divides all the others."""
    terms = [Poly({monomial: scale}) for monomial, scale in poly.terms.items()]
    steps = [math.gcd(facts.divisor(term), unit) for term in terms]
    for step in sorted({*steps} - {1}, reverse=True):
        low = sum((term for term, own in zip(terms, steps, strict=True) if own % step), ZERO)
        if low != 0 and facts.in_range(low, Poly.of(step)):
            return low
    return ZERO
