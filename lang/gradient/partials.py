"""The rules for scalar operations: what each operand gets of the adjoint of the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from klc.lang.elements import Elem, wide
from klc.lang.gradient.writing import plus, zero
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import PLANE as LANES
from klc.lang.ir.ops import Compute, Derivative, Function, Opcode, Plane, PlaneKind, QualifiedName
from klc.lang.ir.values import Value, constant
from klc.lang.source import Span

SCALED = QualifiedName("gradient", "scaled")

Multiplier = Callable[[Value, Value], Value]
"""Of an adjoint and a partial derivative."""


def scaled(
    builder: Builder, adjoint: Value, partial: Value, span: Span, is_taken: bool = False
) -> Value:
    """`adjoint * partial`, except that an adjoint of 0 gives 0 whatever the partial is.

    That is how a NaN stays out of the gradient when it arises in an element that nothing takes.
    A value that surely `is_taken` needs no such care.
    """
    if partial.constant == 1:
        return adjoint
    if is_taken or (partial.constant is not None and math.isfinite(partial.constant)):
        return builder.compute(Opcode.MUL, adjoint, partial)
    return builder.call(_scaling(adjoint.elem, builder.fast), (adjoint, partial), span)


@cache
def _scaling(elem: Elem, fast: bool) -> Function:
    """A function, so that at 0 too its own derivative is that of the product, if finite."""
    builder = Builder(fast)
    parameters = adjoint, partial = Value(elem, "adjoint"), Value(elem, "partial")
    is_zero = builder.compute(Opcode.EQ, adjoint, zero(elem))
    result = builder.select(is_zero, zero(elem), builder.compute(Opcode.MUL, adjoint, partial))
    body, builder = tuple(builder.ops), Builder()
    size = builder.compute(Opcode.ABS, partial)
    is_finite = builder.compute(Opcode.LT, size, constant(elem, math.inf))
    counts = builder.compute(Opcode.OR, is_finite, builder.compute(Opcode.NE, adjoint, zero(elem)))
    slopes = builder.select(counts, partial, zero(elem)), adjoint
    rule = Derivative(parameters, tuple(builder.ops), slopes)
    return Function(SCALED, parameters, body, result, lambda: rule)


def through_compute(
    builder: Builder, op: Compute, position: int, adjoint: Value, multiply: Multiplier
) -> Value:
    """The share of the operand at `position`. `op` holds the values that the replay computed."""
    compute, own, elem = builder.compute, op.args[position], adjoint.elem
    other = op.args[1] if position == 0 and len(op.args) > 1 else op.args[0]
    nothing = zero(elem)
    match op.opcode, position:
        case (Opcode.ADD, _) | (Opcode.SUB, 0) | (Opcode.FMA, 2):
            return adjoint
        case (Opcode.NEG | Opcode.SUB, _):
            return compute(Opcode.NEG, adjoint)
        case Opcode.CAST, _:
            return builder.cast(adjoint, wide(own.elem))
        case Opcode.SELECT, _:
            sides = (adjoint, nothing) if position == 1 else (nothing, adjoint)
            return builder.select(op.args[0], *sides)
        case (Opcode.MIN | Opcode.MAX, _):
            loses = compute(Opcode.LT, *((own, other) if op.opcode is Opcode.MAX else (other, own)))
            half = compute(Opcode.MUL, adjoint, constant(elem, 0.5))
            share = builder.select(compute(Opcode.EQ, own, other), half, adjoint)
            return builder.select(loses, nothing, share)
        case (Opcode.ABS | Opcode.COPYSIGN, _):
            sign = compute(Opcode.COPYSIGN, constant(elem, 1), own)
            if op.opcode is Opcode.COPYSIGN:
                sign = compute(Opcode.MUL, sign, compute(Opcode.COPYSIGN, constant(elem, 1), other))
            is_kink = compute(Opcode.EQ, own, nothing)
            return builder.select(is_kink, nothing, compute(Opcode.MUL, adjoint, sign))
        case (Opcode.MUL | Opcode.FMA, _):
            partial = other
        case Opcode.DIV, 0:
            partial = compute(Opcode.DIV, constant(elem, 1), other)
        case Opcode.DIV, 1:
            inverse = compute(Opcode.DIV, constant(elem, 1), own)
            partial = compute(Opcode.NEG, compute(Opcode.MUL, op.result, inverse))
        case Opcode.SQRT, _:
            partial = compute(Opcode.DIV, constant(elem, 0.5), op.result)
        case _:
            raise NotImplementedError(f"the library uses {op.opcode.value} outside a rule")
    return multiply(adjoint, partial)


def across_lanes(builder: Builder, kind: PlaneKind, *args: Value, span: Span) -> Value:
    """The result of a plane operation."""
    result = Value(args[0].elem if args else Elem.I64)
    builder.emit(Plane(result, kind, args, span))
    return result


def through_plane(builder: Builder, op: Plane, adjoint: Value) -> Value:
    """The share of this lane's value, in a sum or in any kind of shuffle."""
    span, nothing = op.span, zero(adjoint.elem)
    if op.kind == "sum":
        return across_lanes(builder, "sum", adjoint, span=span)
    lane = across_lanes(builder, "lane", span=span)
    source = across_lanes(builder, op.kind, lane, *op.args[1:], span=span)
    share = builder.declare(nothing)
    # Any number of lanes may have taken one lane's value.
    with builder.loop(LANES, span=span) as giver:
        taken = builder.select(builder.compute(Opcode.EQ, source, giver), adjoint, nothing)
        total = across_lanes(builder, "sum", taken, span=span)
        own = builder.select(builder.compute(Opcode.EQ, lane, giver), total, nothing)
        builder.set(share, plus(builder, builder.get(share), own))
    return builder.get(share)
