"""The built-in operators of reductions and scans, with their algebra."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache

from klc.lang.elements import Elem, Number, int_range
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Extremum, Opcode, Operator
from klc.lang.ir.values import Value, constant


def _identity(opcode: Opcode, elem: Elem) -> Number:
    if opcode in (Opcode.MIN, Opcode.MAX):
        least, greatest = (-math.inf, math.inf) if elem.is_float else int_range(elem)
        return greatest if opcode is Opcode.MIN else least
    return {Opcode.ADD: 0, Opcode.MUL: 1, Opcode.AND: -1, Opcode.OR: 0, Opcode.XOR: 0}[opcode]


@cache
def builtin(opcode: Opcode, elem: Elem) -> Operator:
    """The operator for `ADD`, `MUL`, `MIN`, `MAX`, `AND`, `OR` or `XOR`, on a wide type."""
    builder = Builder()
    left, right = Value(elem), Value(elem)
    result = builder.compute(opcode, left, right)
    identity = constant(elem, _identity(opcode, elem))
    return Operator(opcode, (left,), (right,), tuple(builder.ops), (result,), (identity,), True)


@cache
def extremum(kind: Extremum, elem: Elem, position: Elem = Elem.U64) -> Operator:
    """On pairs of a wide value and an unsigned position: the first NaN, or else the first best.

    The identity's position is the greatest, which loses every tie and casts to -1.
    """
    builder = Builder()
    compute = builder.compute
    a, i, b, j = Value(elem), Value(position), Value(elem), Value(position)
    a_is_nan, b_is_nan = compute(Opcode.NE, a, a), compute(Opcode.NE, b, b)
    is_better = compute(Opcode.LT, a, b) if kind is Extremum.ARGMAX else compute(Opcode.LT, b, a)
    is_first = compute(Opcode.LT, j, i)
    wins_among_numbers = compute(
        Opcode.OR, is_better, builder.all_of(compute(Opcode.EQ, a, b), is_first)
    )
    wins_as_nan = builder.all_of(
        b_is_nan, compute(Opcode.OR, compute(Opcode.NOT, a_is_nan), is_first)
    )
    wins = compute(Opcode.OR, wins_among_numbers, wins_as_nan)
    results = builder.select(wins, b, a), builder.select(wins, j, i)
    worst = _identity(Opcode.MAX if kind is Extremum.ARGMAX else Opcode.MIN, elem)
    identity = constant(elem, worst), constant(position, -1)
    return Operator(kind, (a, i), (b, j), tuple(builder.ops), results, identity, True)


@cache
def ascending_extremum(kind: Extremum, elem: Elem, position: Elem) -> Operator:
    """`extremum` for terms whose positions count up from 0, which stands if no term wins."""
    general, builder = extremum(kind, elem, position), Builder()
    compute, (a, i), (b, j) = builder.compute, general.left, general.right
    is_no_better = compute(Opcode.LE, b, a) if kind is Extremum.ARGMAX else compute(Opcode.LE, a, b)
    wins = builder.all_of(compute(Opcode.NOT, is_no_better), compute(Opcode.EQ, a, a))
    results = builder.select(wins, b, a), builder.select(wins, j, i)
    identity = general.identity[0], constant(position, 0)
    return replace(
        general, body=tuple(builder.ops), results=results, identity=identity, merge=general
    )
