"""The scheduler's only window on the call that it is tuning for.

Each answer is recorded as a guard, so code is specialised on exactly what was asked: a range of
sizes, a stride pattern, an alignment. Of a slot with no example, nothing is ever claimed.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import reduce

from klc.compiler.abi.slots import Slot, Slots
from klc.compiler.schedule.extents import greatest_over
from klc.compiler.schedule.guards import Guards
from klc.lang.elements import Elem
from klc.lang.formula import Formula, evaluate, variables_in
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Block, For, Opcode
from klc.lang.ir.poly import Atom, Poly, Quotient
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Value

_LARGE = 1 << 30
"""A bound above this says nothing of how large an extent will be."""


class Assumptions:
    def __init__(self, example: Slots, granted: Formula = True) -> None:
        self.guards = Guards()
        self.facts = Facts()
        """What holds throughout the kernel."""
        self._example, self._granted = example, granted
        self._counts: dict[Value, Poly] = {}

    def slot(self, value: Value, slot: Slot) -> Value:
        self.guards.inputs[value] = slot
        return value

    def note_loops(self, block: Block) -> None:
        """Lets questions see through the indices of its serial loops."""
        for loop in find(block, For):
            self.facts.assume_nonnegative(Poly.of(loop.index))
            self._counts[loop.index] = Poly.of(loop.count)

    def ceiling(self, poly: Poly) -> Poly:
        """The most that it is on any trip of the noted loops, if it only grows or shrinks."""
        return greatest_over(poly, self._counts)

    # Questions whose answers only steer a choice

    def is_known(self, poly: Poly) -> bool:
        """Whether the slots alone decide it."""
        return self._formula(poly) is not None

    def follows_data(self, poly: Poly) -> bool:
        """Whether only the run can tell how large it is, as with a row of a sparse matrix."""
        is_shape = all(value in self.guards.inputs for value in poly.values())
        return not (is_shape or self.is_known(poly)) and self.facts.interval(poly)[1] > _LARGE

    def at_most(self, poly: Poly, limit: int) -> bool:
        return self._compare(poly, limit) is True

    def exceeds(self, poly: Poly, limit: int) -> bool:
        return self._compare(poly, limit) is False

    def magnitude(self, poly: Poly, classes: Iterable[int]) -> int | None:
        """The first of the ascending `classes` that holds it."""
        return next((limit for limit in classes if self.at_most(poly, limit)), None)

    # Questions whose answers the code may rely on

    def bound(self, poly: Poly, classes: Iterable[int]) -> int | None:
        """Like `magnitude`, but a guard keeps it in that class, at both its ends.

        `facts.interval` may still be wider: it sees little through sums, products or noted loops.
        """
        below = None
        for limit in classes:
            if self.at_most(poly, limit):
                self._rely(limit - self.ceiling(poly))
                if below is not None and self.exceeds(poly, below):
                    self._rely(poly - below - 1)
                    if below + 1 == limit:
                        self._note_constant(poly, limit)
                return limit
            below = limit
        return None

    def equal(self, left: Poly, right: Poly) -> bool:
        a, b = self._formula(left), self._formula(right)
        if a is None or b is None:
            return False
        holds = bool(evaluate(("==", a, b), self._example))
        (self.guards.needs if holds else self.guards.prefers)["==" if holds else "!=", a, b] = None
        return holds

    def holds(self, condition: Formula) -> bool:
        """Whether a condition on the slots is true of the example, or else granted."""
        if not (slots := variables_in(condition)):
            return bool(evaluate(condition, {}))
        is_known = all(slot in self._example for slot in slots)
        if evaluate(condition, self._example) if is_known else condition == self._granted:
            self.guards.needs[condition] = None
            return True
        if is_known:
            self.guards.prefers["==", condition, False] = None
        return False

    def learn_divisor(self, value: Value, greatest: int) -> None:
        """Makes a fact of the largest power of two, up to `greatest`, that divides a slot."""
        slot = self.guards.inputs.get(value)
        if slot is None or slot not in self._example:
            return
        divisor = math.gcd(int(self._example[slot]), greatest)
        if divisor < greatest:
            self.guards.prefers["!=", ("%", slot, 2 * divisor), 0] = None
        if divisor > self.guards.multiples.get(value, 1):
            self.guards.needs["==", ("%", slot, divisor), 0] = None
            self.promise_divisor(value, divisor)

    def is_multiple(self, poly: Poly, divisor: int) -> bool:
        """Whether `divisor` is sure to divide it, once the slots in it have been learnt from."""
        for value in poly.values():
            missing = divisor // math.gcd(self.facts.divisor(poly), divisor)
            self.learn_divisor(value, (missing & -missing) * self.guards.multiples.get(value, 1))
        return self.facts.divisor(poly) % divisor == 0

    def promise_divisor(self, value: Value, divisor: int) -> None:
        """Makes a fact of what every caller guarantees."""
        self.guards.multiples[value] = divisor
        self.facts.assume_multiple(value, divisor)

    def _compare(self, poly: Poly, limit: int) -> bool | None:
        """Whether `poly <= limit`, or None if that is not known."""
        least, greatest = self.facts.interval(poly)
        if greatest <= limit or least > limit:
            return greatest <= limit
        formula = self._formula(poly)
        if formula is None:
            # A ceiling above the limit says nothing of the other trips.
            ceiling = self.ceiling(poly)
            return True if ceiling != poly and self.at_most(ceiling, limit) else None
        holds = evaluate(formula, self._example) <= limit
        self.guards.prefers[("<=", formula, limit) if holds else ("<", limit, formula)] = None
        return holds

    def _note_constant(self, poly: Poly, number: int) -> None:
        for value in poly.values():
            if poly == Poly.of(value) and value in self.guards.inputs:
                self.guards.constants[value] = number

    def _rely(self, nonnegative: Poly) -> None:
        formula = self._formula(nonnegative)
        if formula is not None and not self.facts.nonnegative(nonnegative):
            self.guards.needs["<=", 0, formula] = None
            self.guards.nonnegative.append(nonnegative)
            self.facts.assume_nonnegative(nonnegative)

    def _formula(self, poly: Poly) -> Formula | None:
        """`poly` in terms of slots that have examples, if it depends on nothing else."""
        terms: list[Formula] = []
        for monomial, scale in poly.terms.items():
            factors: list[Formula] = [] if scale == 1 and monomial else [scale]
            for atom in monomial:
                if (factor := self._atom_formula(atom)) is None:
                    return None
                factors.append(factor)
            terms.append(reduce(lambda a, b: ("*", a, b), factors))
        return reduce(lambda a, b: ("+", a, b), terms) if terms else 0

    def _atom_formula(self, atom: Atom) -> Formula | None:
        if isinstance(atom, Quotient):
            name, operands = "//", [atom.numerator, atom.denominator]
        elif atom in self.guards.inputs:
            slot = self.guards.inputs[atom]
            is_known = slot in self._example and atom.elem.is_int and atom.elem is not Elem.U64
            return slot if is_known else None
        elif atom.definition and atom.definition.opcode is Opcode.CAST:
            source = atom.definition.args[0]
            return self._atom_formula(source) if source in self.guards.inputs else None
        elif atom.definition and atom.definition.opcode in (Opcode.MIN, Opcode.MAX):
            name, operands = atom.definition.opcode.value, [*map(Poly.of, atom.definition.args)]
        else:
            return None
        left, right = map(self._formula, operands)
        return None if left is None or right is None else (name, left, right)
