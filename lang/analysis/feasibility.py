"""Whether polynomial equations and inequalities can hold together over the integers.

"No" is a proof; "yes" only means that none was found.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from klc.lang.ir.facts import Facts
from klc.lang.ir.poly import Atom, Poly
from klc.lang.ir.values import Value


def is_feasible(
    zeros: Iterable[Poly], nonnegatives: Sequence[Poly], alternatives: Sequence[Poly]
) -> bool:
    """Whether all `zeros` can be 0 while all `nonnegatives`, and one alternative, are 0 or more."""
    known, options = list(nonnegatives), list(alternatives)
    pending = sorted(zeros, key=_size, reverse=True)
    while pending:
        equation = pending.pop()
        if equation.constant is not None:
            if equation.constant != 0:
                return False
            continue
        common = math.gcd(*(factor for atoms, factor in equation.terms.items() if atoms))
        if equation.offset % common:
            return False
        equation //= common
        if (atom := _common_atom(equation)) is not None:
            factors = Poly.of(atom), equation.split(atom)[0]
            return any(is_feasible([*pending, each], known, options) for each in factors)
        if digits := _digits(equation, known):
            pending += digits
        elif solution := _solved(equation):
            for polys in pending, known, options:
                polys[:] = [_replaced(poly, *solution) for poly in polys]
        else:
            known += equation, -equation
    return any(not _is_contradictory([*known, option]) for option in options)


def _common_atom(equation: Poly) -> Atom | None:
    """One that divides every term, and is not the whole."""
    first, *others = equation.terms
    shared = (atom for atom in first if all(atom in monomial for monomial in others))
    return next(shared, None) if others else None


def assuming(nonnegatives: Iterable[Poly]) -> Facts:
    """The facts that each of these is at least 0."""
    facts = Facts()
    for poly in dict.fromkeys(nonnegatives):
        facts.assume_nonnegative(poly)
    return facts


def _is_contradictory(nonnegatives: list[Poly]) -> bool:
    if any((poly.constant or 0) < 0 for poly in nonnegatives):
        return True
    facts = assuming(nonnegatives)
    return any(facts.at_most(poly, -1) for poly in dict.fromkeys(reversed(nonnegatives)))


def _digits(equation: Poly, known: list[Poly]) -> list[Poly]:
    """`[q, r]`, if the equation is `q * stride + r` and `r` is smaller than the stride."""
    slopes = dict.fromkeys(equation.split(atom)[0] for atom in equation.atoms())
    strides = [slope for slope in slopes if slope.constant not in (1, -1)]
    facts = assuming(known if strides else ())
    for stride in dict.fromkeys(each for slope in strides for each in (slope, -slope)):
        leading = max(stride.terms, key=lambda atoms: (len(atoms), [atom.age for atom in atoms]))
        quotient, _ = equation.divide(Poly({leading: stride.terms[leading]}))
        rest = equation - quotient * stride
        if quotient != 0 and facts.at_most(rest + 1, stride) and facts.at_most(1 - stride, rest):
            return [quotient, rest] if _size(rest) < _size(equation) else []
    return []


def _size(poly: Poly) -> int:
    return sum(len(atoms) + 1 for atoms in poly.terms)


def _solved(equation: Poly) -> tuple[Atom, Poly] | None:
    """The newest atom that the equation gives in terms of the others, and what it equals."""
    for atom in sorted(set(equation.atoms()), key=lambda atom: -atom.age):
        scale, rest = equation.split(atom)
        if scale.constant in (1, -1) and not (isinstance(atom, Value) and rest.mentions(atom)):
            return atom, -rest * scale
    return None


def _replaced(poly: Poly, atom: Atom, replacement: Poly) -> Poly:
    if isinstance(atom, Value):
        return poly.at({atom: replacement}) if poly.mentions(atom) else poly
    return poly.map_atoms(lambda each: replacement if each is atom else Poly.of(each))
