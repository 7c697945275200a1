"""What is known of integers at one point of a program, and the prover that uses it.

Every answer is sound: False means "not proved". Polynomials are exact while the program's
arithmetic wraps, so a comparison is believed only of operands that cannot wrap.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from klc.lang.elements import Elem, int_range
from klc.lang.ir.intervals import Interval, interval_of, interval_product
from klc.lang.ir.ops import Bounds, Compute, Opcode
from klc.lang.ir.poly import Atom, Monomial, Poly, Quotient
from klc.lang.ir.values import Dimension, Value

_LEAST, _GREATEST = int_range(Elem.I64)
_FUEL = 60
"""Steps for one proof. It keeps compile time linear in the size of the program."""
_CANDIDATES = 5
"""How many of an atom's oldest constraints a proof tries, and how many of its newest."""
_RELATED_ATOMS = 24
"""How many atoms `Facts.about` follows."""
_CHOICE_DEPTH = 4
"""How many `min`s and `max`es a proof looks through. Each doubles its cases."""
_INTERVAL_DEPTH = 16


class _Constraint(NamedTuple):
    """`poly >= 0`, where `poly` is `scale * atom + rest` for the atom that it is filed under."""

    poly: Poly
    scale: Poly
    rest: Poly

    @staticmethod
    def on(atom: Atom, poly: Poly) -> _Constraint:
        return _Constraint(poly, *poly.split(atom))


class Facts:
    """Constraints `poly >= 0`, each filed under its newest atom, and known divisors."""

    def __init__(self) -> None:
        self._constraints: dict[Atom, list[_Constraint]] = {}
        self._divisors: dict[Atom, list[int]] = {}
        self.zeros: list[Poly] = []
        """What is known to be 0 modulo 2^64, whether or not it can wrap."""
        self._undo: list[list[_Constraint] | list[int] | list[Poly]] = []
        self._fuel = 0
        # These are kept until the constraints change.
        self._intervals: dict[Atom, Interval] = {}
        self._usable: dict[Atom, list[_Constraint]] = {}
        self._verdicts: dict[Poly, bool] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets on exit what was assumed inside."""
        mark = len(self._undo)
        try:
            yield
        finally:
            while len(self._undo) > mark:
                self._undo.pop().pop()
                self._forget_conclusions()

    def _forget_conclusions(self) -> None:
        for conclusions in self._intervals, self._usable, self._verdicts:
            conclusions.clear()

    # Learning

    def assume_nonnegative(self, poly: Poly) -> None:
        if poly.constant is not None:
            return
        atom = _newest(poly)
        if any(poly == each.poly for each in self._candidates(atom)):
            return
        known = self._constraints.setdefault(atom, [])
        known.append(_Constraint.on(atom, poly))
        self._forget_conclusions()
        self._undo.append(known)
        for factor in _positive_factors(poly):
            self.assume_nonnegative(Poly.of(factor) - 1)

    def assume_multiple(self, atom: Atom, divisor: int) -> None:
        known = self._divisors.setdefault(atom, [])
        known.append(divisor)
        self._undo.append(known)

    def assume_index(self, index: Poly, extent: Poly) -> None:
        """The run-time values satisfy `0 <= index < extent`."""
        if self.interval(index)[0] >= _LEAST:
            self.assume_nonnegative(index)
        if self.interval(extent)[0] >= _LEAST:
            self.assume_nonnegative(extent - 1)
            if self.interval(index)[1] <= _GREATEST:
                self.assume_nonnegative(extent - 1 - index)

    def assume(self, condition: Value, truth: bool = True) -> None:
        """The `bool` value `condition` equals `truth`."""
        if condition.lanes > 1:
            return
        for part, its_truth in conjuncts(condition, truth):
            if part.definition is not None:
                self._assume_comparison(part.definition, its_truth)

    def _assume_comparison(self, op: Compute, truth: bool) -> None:
        if len(op.args) == 2 and op.args[0].elem is Elem.I64:
            left, right = map(Poly.of, op.args)
            match op.opcode, truth:
                case Opcode.IN_RANGE, True:
                    self.assume_index(left, right)
                case ((Opcode.LT | Opcode.LE), True):
                    self._assume_order(left, right, strict=op.opcode is Opcode.LT)
                case ((Opcode.LT | Opcode.LE), False):
                    self._assume_order(right, left, strict=op.opcode is Opcode.LE)
                case (Opcode.EQ, True) | (Opcode.NE, False):
                    self._assume_equal(left, right)
                case (Opcode.EQ, False) | (Opcode.NE, True):
                    self._assume_unequal(left, right)

    def _assume_order(self, low: Poly, high: Poly, strict: bool) -> None:
        if self.interval(low)[1] <= _GREATEST and self.interval(high)[0] >= _LEAST:
            self.assume_nonnegative(high - low - int(strict))

    def _assume_zero(self, poly: Poly) -> None:
        self.zeros.append(poly)
        self._undo.append(self.zeros)

    def _assume_equal(self, left: Poly, right: Poly) -> None:
        self._assume_zero(left - right)
        self._assume_order(left, right, strict=False)
        self._assume_order(right, left, strict=False)
        for atom in (left - right).atoms():
            if isinstance(atom, Quotient) and (divisor := atom.denominator.constant):
                dividend, remainder = atom.numerator.atom, atom.numerator % divisor
                if dividend is not None and remainder in (left - right, right - left):
                    self.assume_multiple(dividend, abs(divisor))

    def _assume_unequal(self, left: Poly, right: Poly) -> None:
        for low, high in (left, right), (right, left):
            if self.at_most(low, high):
                self._assume_order(low, high, strict=True)
                if self.at_most(high, low + 1):
                    self._assume_zero(high - low - 1)
                return
        # Whatever its sign, no factor of a product that is not 0 is 0.
        if len(terms := (left - right).terms) == 1:
            [monomial] = terms
            for factor in map(Poly.of, monomial):
                self.assume_nonnegative(factor * factor - 1)

    # Asking

    def nonnegative(self, poly: Poly) -> bool:
        if poly not in self._verdicts:
            self._fuel = _FUEL
            self._verdicts[poly] = self._prove(poly, _CHOICE_DEPTH)
        return self._verdicts[poly]

    def at_most(self, low: Poly | int, high: Poly | int) -> bool:
        return self.nonnegative(Poly.of(high) - low)

    def equal(self, left: Poly, right: Poly) -> bool:
        return left == right or (self.at_most(left, right) and self.at_most(right, left))

    def in_range(self, index: Poly, extent: Poly) -> bool:
        return self.nonnegative(index) and self.at_most(index + 1, extent)

    def in_bounds(self, bounds: Bounds) -> bool:
        return all(map(self.in_range, bounds.index, bounds.shape))

    def cannot_wrap(self, poly: Poly) -> bool:
        low, high = self.interval(poly)
        return low >= _LEAST and high <= _GREATEST

    def interval(self, poly: Poly) -> Interval:
        """Constant bounds, from each atom's own. Quick, and blind to relations between atoms."""
        return self._interval(poly, _INTERVAL_DEPTH)

    def divisor(self, poly: Poly) -> int:
        """A number that is known to divide it; 0 only for the polynomial 0."""
        return self._divisor(poly, _CHOICE_DEPTH)

    def simplify(self, poly: Poly) -> Poly:
        """Without the quotients that ranges decide, such as `(i * N + j) // N` for `j < N`."""

        def simplified(atom: Atom) -> Poly:
            if isinstance(atom, Value):
                return Poly.of(atom)
            numerator, denominator = map(self.simplify, (atom.numerator, atom.denominator))
            whole, rest = numerator.divide(denominator)
            return whole if self.in_range(rest, denominator) else numerator // denominator

        has_quotient = any(isinstance(atom, Quotient) for atom in poly.atoms())
        return poly.map_atoms(simplified) if has_quotient else poly

    def upper_bounds(self, atom: Atom) -> Iterator[Poly]:
        """Polynomials over older atoms that `atom` does not exceed."""
        self._fuel = _FUEL
        for _, scale, rest in self._constraints_on(atom):
            if scale.constant is None or scale.constant >= 0:
                continue
            # A quotient's own definition gives it back.
            if (bound := rest // -scale.constant) != Poly.of(atom):
                yield bound

    def about(self, polys: Iterable[Poly]) -> tuple[Poly, ...]:
        """Polynomials that are at least 0 here, and bear on the atoms of `polys`."""
        atoms = list(dict.fromkeys(atom for poly in polys for atom in poly.atoms()))
        found: dict[Poly, None] = {}
        for atom in itertools.islice(atoms, _RELATED_ATOMS):
            self._fuel = _FUEL
            for constraint, _, _ in self._constraints_on(atom):
                found[constraint] = None
                atoms += [each for each in dict.fromkeys(constraint.atoms()) if each not in atoms]
        return tuple(found)

    def _interval(self, poly: Poly, depth: int) -> Interval:
        low = high = 0
        for monomial, factor in poly.terms.items():
            term = (factor, factor)
            for atom in monomial:
                term = interval_product(term, self._atom_interval(atom, depth))
            low, high = low + term[0], high + term[1]
        return low, high

    def _atom_interval(self, atom: Atom, depth: int) -> Interval:
        if atom in self._intervals:
            return self._intervals[atom]
        if isinstance(atom, Value):
            low, high = self._value_interval(atom, depth)
        else:
            low, high = self._quotient_interval(atom, depth)
        if depth:
            for _, scale, rest in self._candidates(atom):
                if step := scale.constant:
                    room = self._interval(rest, depth - 1)[1] // abs(step)
                    low, high = (max(low, -room), high) if step > 0 else (low, min(high, room))
            self._intervals[atom] = low, high
        return low, high

    def _value_interval(self, atom: Value, depth: int) -> Interval:
        low, high = interval_of(atom)
        for opcode, pick in (Opcode.MIN, min), (Opcode.MAX, max):
            if depth and (choices := _choices(atom, opcode)):
                fitted = (_fitted(self._interval(each, depth // 2)) for each in choices)
                least, most = map(pick, zip(*fitted, strict=True))
                return max(low, least), min(high, most)
        return low, high

    def _quotient_interval(self, atom: Quotient, depth: int) -> Interval:
        low, high = _fitted(self._interval(atom.numerator, depth))
        least, most = self._interval(atom.denominator, depth)
        if least < 0 or most > _GREATEST:
            return _LEAST, _GREATEST
        corners = [n // d if d else 0 for n in (low, high) for d in (least, max(least, 1), most)]
        return min(corners), max(corners)

    def _divisor(self, poly: Poly, depth: int) -> int:
        if depth and any(isinstance(atom, Quotient) for atom in poly.atoms()):
            poly = poly.map_atoms(lambda atom: self._congruent(atom, depth))
        return math.gcd(
            *(
                factor * math.prod(self._atom_divisor(atom, depth) for atom in monomial)
                for monomial, factor in poly.terms.items()
            )
        )

    def _congruent(self, atom: Atom, depth: int) -> Poly:
        """What `atom` equals, with itself for an unknown: `(16 * k - 1) // 2` is `8 * k - 1`."""
        if isinstance(atom, Quotient) and not self._divisors.get(atom):
            numerator, by = atom.numerator, atom.denominator.constant
            step = self._divisor(numerator - numerator.offset, depth - 1)
            if by and step % by == 0 and self.cannot_wrap(numerator):
                return Poly.of(atom) * (step // by) + numerator.offset // by
        return Poly.of(atom)

    def _atom_divisor(self, atom: Atom, depth: int) -> int:
        divisor = math.lcm(*self._divisors.get(atom, ()))
        if depth and (choices := _choices(atom, Opcode.MIN) or _choices(atom, Opcode.MAX)):
            common = math.gcd(*(self._divisor(choice, depth - 1) for choice in choices))
            # Only powers of two still divide a choice that has wrapped.
            return math.lcm(divisor, (common & -common) or 1)
        return divisor

    def _candidates(self, atom: Atom) -> list[_Constraint]:
        """The first constraints, which are a loop's own, and the newest."""
        known = self._constraints.get(atom, [])
        if len(known) <= 2 * _CANDIDATES:
            return known
        return known[:_CANDIDATES] + known[-_CANDIDATES:]

    def _constraints_on(self, atom: Atom) -> list[_Constraint]:
        """Those with `atom` as their newest. Of two that differ by a constant, the tighter."""
        if (usable := self._usable.get(atom)) is not None:
            return usable
        defining = [_Constraint.on(atom, poly) for poly in self._by_definition(atom)]
        tightest: dict[Poly, _Constraint] = {}
        for each in (*reversed(self._candidates(atom)), *defining):
            other = tightest.setdefault(key := each.poly - each.poly.offset, each)
            if each.poly.offset < other.poly.offset:
                tightest[key] = each
        usable = list(tightest.values())
        if self._fuel > 0:
            self._usable[atom] = usable
        return usable

    def _by_definition(self, atom: Atom) -> Iterator[Poly]:
        """Polynomials that are at least 0 because of what `atom` is."""
        this = Poly.of(atom)
        if isinstance(atom, Quotient):
            operands = atom.numerator, atom.denominator
            if all(map(self.cannot_wrap, operands)) and self._is_positive(atom.denominator):
                remainder = atom.numerator - atom.denominator * this
                yield remainder
                yield atom.denominator - 1 - remainder
            low, high = self._quotient_interval(atom, _INTERVAL_DEPTH)
        else:
            yield from (c - this for c in _choices(atom, Opcode.MIN) if self.cannot_wrap(c))
            yield from (this - c for c in _choices(atom, Opcode.MAX) if self.cannot_wrap(c))
            for modulus in _choices(atom, Opcode.MOD)[1:]:
                if self.cannot_wrap(modulus) and self._is_positive(modulus):
                    yield this
                    yield modulus - 1 - this
            low, high = interval_of(atom)
        if low > _LEAST:
            yield this - low
        if high < _GREATEST:
            yield high - this

    def _is_positive(self, poly: Poly, sign: int = 1) -> bool:
        """Of `poly * sign`, within the proof that is under way."""
        if (number := poly.constant) is not None:
            return number * sign > 0
        return self._prove(poly * sign - 1, _CHOICE_DEPTH)

    def _prove(self, goal: Poly, depth: int) -> bool:
        """Eliminates the newest atom against each constraint that bounds it on the right side."""
        if (number := goal.constant) is not None:
            return number >= 0
        self._fuel -= 1
        if self._fuel < 0:
            return False
        atom = _newest(goal)
        if any(goal == each.poly for each in self._candidates(atom)):
            return True
        opcode = atom.definition.opcode if isinstance(atom, Value) and atom.definition else None
        if opcode in (Opcode.MIN, Opcode.MAX) and (depth := depth - 1) < 0:
            return self.interval(goal)[0] >= 0
        slope, _ = goal.split(atom)
        # The goal rises with the atom if this is 1, and falls if -1. It is 0 if neither is proved.
        sign = next((each for each in (1, -1) if self._prove(slope * each, depth)), 0)
        for constraint, scale, _ in self._constraints_on(atom) if sign else ():
            # A square eliminates nothing, unless it cancels.
            if scale != slope and atom in scale.atoms():
                continue
            # Among integers, `scale * goal > -scale` already gives `goal >= 0`.
            if self._is_positive(scale, sign) and self._prove(
                (scale * (goal + 1) - slope * constraint) * sign - 1, depth
            ):
                return True
            if self._fuel < 0:
                return False
        # A `min` is one of its operands. From above, its constraints have said as much.
        if opcode not in (Opcode.MIN, Opcode.MAX) or sign == (-1 if opcode is Opcode.MIN else 1):
            return False
        return all(
            self.cannot_wrap(choice) and self._prove(goal + slope * (choice - Poly.of(atom)), depth)
            for choice in _choices(atom, opcode)
        )


def conjuncts(condition: Value, truth: bool) -> Iterator[tuple[Value, bool]]:
    """Conditions, each with a truth, that together say just that `condition` equals `truth`."""
    pending, seen = [(condition, truth)], set()
    while pending:
        if (claim := pending.pop()) in seen:
            continue
        seen.add(claim)
        op, truth = claim[0].definition, claim[1]
        if op and op.opcode is Opcode.NOT:
            pending.append((op.args[0], not truth))
        elif op and op.opcode is (Opcode.AND if truth else Opcode.OR) and len(seen) < _FUEL:
            pending += [(part, truth) for part in reversed(op.args)]
        else:
            yield claim


def _fitted(exact: Interval) -> Interval:
    """Bounds of what the run computes, which may have wrapped."""
    return exact if exact[0] >= _LEAST and exact[1] <= _GREATEST else (_LEAST, _GREATEST)


def _newest(poly: Poly) -> Atom:
    return max(poly.atoms(), key=lambda atom: atom.age)


def _positive_factors(constraint: Poly) -> Monomial:
    """The dimensions that cannot be 0, if `constraint` says that their product is positive."""
    if len(constraint.terms) == 2 and constraint.offset < 0:
        atoms = max(constraint.terms, key=len)
        if len(atoms) > 1 and all(isinstance(atom, Dimension) for atom in atoms):
            return atoms
    return ()


def _choices(atom: Atom, opcode: Opcode) -> list[Poly]:
    """The operands of the operation that defines `atom`, if it is an `opcode`."""
    if isinstance(atom, Value) and atom.definition and atom.definition.opcode is opcode:
        return [Poly.of(arg) for arg in atom.definition.args]
    return []
