"""Finds what is the same in all the lanes of a vector, but for one that straddles a seam.

`j < P` in a `concat` is such a test, and `(j + s) // N` in a ring such a quotient. Away from the
seams they are scalars, so the loads that they steer need neither a mask nor a gather.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.loops import accesses_in, gentle_slope
from klc.compiler.schedule.runs import quotients_in
from klc.lang.elements import Elem
from klc.lang.ir.facts import conjuncts
from klc.lang.ir.ops import Compute, Forall, If, Load, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import contains, defined_in, find
from klc.lang.ir.values import Value

_DIVISIONS = Opcode.FLOORDIV, Opcode.MOD
_DEEPEST_CHOICE = 3


@dataclass(frozen=True)
class Seams:
    """All their operands are linear in a lane loop's last index, and known before its body."""

    tests: tuple[Value, ...]
    divisions: tuple[tuple[Poly, Poly], ...]
    """Dividends that go up by 1 from lane to lane, with their divisors."""


def seams_in(loop: Forall, width: int, context: Scheduling) -> Seams | None:
    index, local, assumptions = loop.indices[-1], defined_in(loop.body), context.assumptions

    def slopes(*polys: Poly) -> list[int | None]:
        is_known = local.isdisjoint(value for poly in polys for value in poly.values())
        return [gentle_slope(poly, index) if is_known else None for poly in polys]

    def is_seam(test: Value) -> bool:
        match test.definition:
            case Compute(opcode=Opcode.LT | Opcode.LE | Opcode.IN_RANGE, args=args):
                found = slopes(*map(Poly.of, args)) if args[0].elem is Elem.I64 else [None]
                return None not in found and found[0] != found[1]
        return False

    def has_long_runs(dividend: Poly, divisor: Poly) -> bool:
        """Which `runs.by_runs` cannot find without a test."""
        if divisor.constant is not None or slopes(dividend, divisor) != [1, 0]:
            return False
        start, multiple = dividend - Poly.of(index), assumptions.facts.divisor
        is_aligned = multiple(start) % width == multiple(divisor) % width == 0
        return not (is_aligned or assumptions.at_most(divisor, context.policy.seam_spacing * width))

    tests = _steering_tests(loop, context)
    divisions = [(each.numerator, each.denominator) for each in quotients_in(loop)]
    divisions += [
        (Poly.of(op.args[0]), Poly.of(op.args[1]))
        for op in find(loop.body, Compute)
        if op.opcode in _DIVISIONS and op.result.elem is Elem.I64
    ]
    seams = Seams(
        tuple(test for test in dict.fromkeys(tests) if test in local and is_seam(test)),
        tuple(each for each in dict.fromkeys(divisions) if has_long_runs(*each)),
    )
    return seams if seams.tests or seams.divisions else None


def _steering_tests(loop: Forall, context: Scheduling) -> Iterator[Value]:
    """Those that guard a load or choose a subscript, unless they fail only at a row's edges."""
    index, subscripts = loop.indices[-1], [at for op in accesses_in(loop.body) for at in op.index]
    stored = (at for op in find(loop.body, Store) for at in op.index)
    positions = {*loop.indices, *(value for at in stored for value in at.values())}

    def is_edge(test: Value, has_run_outside: bool) -> bool:
        if not (test.definition and test.definition.opcode is Opcode.IN_RANGE):
            return False
        at = Poly.of(test.definition.args[0])
        is_near = abs(at.offset) <= context.policy.widest_edge and positions.issuperset(at.values())
        return is_near or not has_run_outside

    def goes_on(value: Value, depth: int) -> bool:
        """As a wrapped subscript does, where a clamped one stands still."""
        match value.definition:
            case Compute(opcode=Opcode.SELECT, args=(_, *sides)) if depth:
                return all(goes_on(side, depth - 1) for side in sides)
            case Compute(opcode=Opcode.MOD):
                return True
        return Poly.of(value).slope(index) == 1

    def choices(value: Value, depth: int) -> Iterator[Value]:
        match value.definition:
            case Compute(opcode=Opcode.SELECT, args=(test, *sides)) if depth:
                if not is_edge(test, goes_on(sides[1], depth)):
                    yield from (part for part, _ in conjuncts(test, True))
                    yield from (each for side in sides for each in choices(side, depth - 1))

    for branch in (op for op in find(loop.body, If) if contains((op,), Load)):
        yield from (
            part for part, _ in conjuncts(branch.condition, True) if not is_edge(part, True)
        )
    for value in dict.fromkeys(value for at in subscripts for value in at.values()):
        yield from choices(value, _DEEPEST_CHOICE)
