"""Leaves out the border of a stored tensor, where its uses are windows that never reach it.

A stencil that is read only away from its edges then has no element that could fail, so the prover
drops its checks and it needs no record of faults. This saves work, and never changes an outcome.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from klc.compiler.passes.demand import Demand
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Generate, Get, If, Opcode, Set
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Value, constant

Margins = dict[Value, tuple[int, int]]
"""For indices of stored tensors, how many positions are left out at the start and at the end."""


def unread_margins(op: Generate, copies: Sequence[Demand], known: Margins) -> Margins:
    """The margins of `op` that none of `copies` reaches. `known` has those of its users."""
    margins = {}
    for axis, (index, extent) in enumerate(zip(op.indices, op.tensor.shape, strict=True)):
        gaps = [_gaps(copy.index[axis], extent, copy.axes, known) for copy in copies]
        start = max(min((before for before, _ in gaps), default=0), 0)
        end = max(min((after for _, after in gaps), default=0), 0)
        if start or end:
            margins[index] = start, end
    return margins


def _gaps(
    subscript: Poly, extent: Poly, loops: Mapping[Value, Poly], known: Margins
) -> tuple[int, int]:
    """How far `subscript` stays from each end of `extent`, if it is a loop's index, shifted."""
    shift = subscript.offset
    index = (subscript - shift).atom
    if not isinstance(index, Value) or index not in loops:
        return 0, 0
    start, end = known.get(index, (0, 0))
    spare = (extent - loops[index]).constant
    return start + shift, 0 if spare is None else spare + end - shift


def without_margins(op: Generate, margins: Margins) -> Generate:
    """`op`, with zeros in its margins."""
    builder, inside = Builder(), []
    for index, extent in zip(op.indices, op.tensor.shape, strict=True):
        if index in margins:
            start, end = margins[index]
            kept = extent - start - end
            inside.append(builder.relate(Opcode.IN_RANGE, Poly.of(index) - start, kept))
    if not inside:
        return op
    condition, value = builder.all_of(*inside), Value(op.value.elem)
    cell = builder.declare(constant(value.elem, 0))
    computed = If(condition, (*op.body, Set(cell, op.value)), expected=True)
    return replace(op, body=(*builder.ops, computed, Get(value, cell)), value=value)
