"""What an operation comes to without being run. Every rule gives the bits that the run would."""

from __future__ import annotations

from klc.lang.elements import Elem, int_range
from klc.lang.ir.arithmetic import fold_constants
from klc.lang.ir.facts import Facts, conjuncts
from klc.lang.ir.ops import COMPARISONS, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import FALSE, TRUE, Dimension, Value, constant

_MAX_TERMS = 16
_MAX_DEGREE = 6
_MAX_SIZE = 48
"""Past these a value is an atom of its own, so that hashes and the like do not blow up."""


def fold(opcode: Opcode, args: tuple[Value, ...], elem: Elem, facts: Facts) -> Value | None:
    """An existing value or a constant that the operation equals, if there is one."""
    first = args[0]
    if opcode is Opcode.SELECT:
        if first.constant is not None:
            return args[1] if first.constant else args[2]
        if args[1] is args[2]:
            return args[1]
        return first if args[1:] == (TRUE, FALSE) else None
    if opcode in (Opcode.CAST, Opcode.BITCAST) and first.elem is elem:
        return first
    numbers = [arg.constant for arg in args if arg.constant is not None]
    if len(numbers) == len(args):
        number = fold_constants(opcode, numbers, first.elem, elem)
        # A constant cannot keep a NaN's payload, which a program may use to carry bits.
        if number == number or opcode is not Opcode.BITCAST:
            return constant(elem, number)
    if first.elem.is_complex:
        if first.definition is None:
            return None
        re, im = first.definition.args
        return re if opcode is Opcode.REAL else im
    if opcode in (Opcode.CAST, Opcode.BITCAST, Opcode.NOT):
        return _undone(opcode, first, elem)
    if first.elem.is_float or len(args) != 2:
        return None
    if first.elem is Elem.I64 and (opcode in COMPARISONS or opcode in (Opcode.MIN, Opcode.MAX)):
        return _ordered(opcode, first, args[1], facts)
    return _neutral(opcode, first, args[1])


def holds(condition: Value, facts: Facts) -> bool:
    """Whether `facts` prove a condition that was computed where less was known."""
    return all(
        (op := part.definition)
        and fold(op.opcode, op.args, Elem.BOOL, facts) is constant(Elem.BOOL, truth)
        for part, truth in conjuncts(condition, True)
    )


def as_logic(condition: Value, then: Value, otherwise: Value) -> tuple[Opcode, Value, Value] | None:
    """A choice between truths as `AND` or `OR`, which the prover can read."""
    if otherwise in (FALSE, condition):
        return Opcode.AND, condition, then
    return (Opcode.OR, condition, otherwise) if then in (TRUE, condition) else None


def _undone(opcode: Opcode, operand: Value, elem: Elem) -> Value | None:
    """The original, where `opcode` reverses the operation that made `operand`."""
    inner = operand.definition
    if inner is None or inner.opcode is not opcode or inner.args[0].elem is not elem:
        return None
    widened = operand.elem.size > elem.size and operand.elem.kind == elem.kind
    # The cast back to an 8-bit float would turn its infinity into a finite number.
    lossless = opcode is not Opcode.CAST or (widened and elem is not Elem.F8E5M2)
    return inner.args[0] if lossless else None


def _neutral(opcode: Opcode, left: Value, right: Value) -> Value | None:
    """Identities of integers and `bool`."""
    for kept, other in (left, right), (right, left):
        match opcode, other.constant:
            case Opcode.ADD | Opcode.OR | Opcode.XOR, 0:
                return kept
            case Opcode.MUL, 1:
                return kept
            case Opcode.MUL | Opcode.AND, 0:
                return other
            case Opcode.AND | Opcode.OR, True:
                return kept if opcode is Opcode.AND else other
    if opcode in (Opcode.SUB, Opcode.SHL, Opcode.SHR) and right.constant == 0:
        return left
    return left if left is right and opcode in (Opcode.AND, Opcode.OR) else None


def _ordered(opcode: Opcode, left: Value, right: Value, facts: Facts) -> Value | None:
    """Comparisons and choices that the known ranges decide."""
    a, b = Poly.of(left), Poly.of(right)
    if opcode is Opcode.IN_RANGE and facts.in_range(a, b) and is_exact(b, facts):
        return TRUE
    if not (is_exact(a, facts) and is_exact(b, facts)):
        return None
    match opcode:
        case Opcode.MIN | Opcode.MAX:
            for low, high in (left, right), (right, left):
                if facts.at_most(Poly.of(low), Poly.of(high)):
                    return low if opcode is Opcode.MIN else high
        case Opcode.LT | Opcode.LE:
            slack = b - a - int(opcode is Opcode.LT)
            if facts.nonnegative(slack):
                return TRUE
            return FALSE if facts.at_most(slack, -1) else None
        case Opcode.EQ | Opcode.NE:
            if a == b or facts.at_most(a + 1, b) or facts.at_most(b + 1, a):
                return constant(Elem.BOOL, (a == b) == (opcode is Opcode.EQ))
        case Opcode.IN_RANGE if facts.at_most(a, -1) or facts.at_most(b, a):
            return FALSE
    return None


def is_exact(poly: Poly, facts: Facts) -> bool:
    """Whether the run computes `poly` without wrapping.

    A product of different dimensions is taken to count elements, and so to fit.
    """
    counts_elements = all(
        abs(factor) < 1 << 15
        and len(set(monomial)) == len(monomial)
        and all(isinstance(atom, Dimension) for atom in monomial)
        for monomial, factor in poly.terms.items()
    )
    return counts_elements or facts.cannot_wrap(poly)


def polynomial(opcode: Opcode, args: tuple[Value, ...], facts: Facts) -> Poly | None:
    """The polynomial that an `i64` operation equals, modulo 2^64."""
    if args[0].elem is not Elem.I64:
        return None
    match opcode, [Poly.of(arg) for arg in args]:
        case Opcode.ADD, [a, b]:
            poly = a + b
        case Opcode.SUB, [a, b]:
            poly = a - b
        case Opcode.MUL, [a, b]:
            poly = a * b
        case Opcode.SHL, [a, b] if b.constant is not None and 0 <= b.constant < 63:
            poly = a * (1 << b.constant)
        case Opcode.NEG, [a]:
            poly = -a
        case Opcode.FLOORDIV, [a, b] if b.constant is None or (
            b.constant > 0 and (is_exact(a, facts) or not a.divide(b)[0].terms)
        ):
            poly = a // b
        case Opcode.MOD, [a, b] if (
            facts.at_most(1, b) and is_exact(a, facts) and is_exact(b, facts)
        ):
            poly = a % b
        case _:
            return None
    greatest = int_range(Elem.I64)[1]
    is_small = len(poly.terms) <= _MAX_TERMS and all(
        len(monomial) <= _MAX_DEGREE and abs(factor) <= greatest
        for monomial, factor in poly.terms.items()
    )
    return poly if is_small and poly.size <= _MAX_SIZE else None
