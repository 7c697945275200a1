"""Estimates the instructions that a block runs. The estimate guides choices, never meaning."""

from __future__ import annotations

import math

from klc.lang.analysis.places import Loop, axes
from klc.lang.ir.ops import (
    Accumulate,
    AccumulateAt,
    Assume,
    Block,
    Call,
    Compute,
    Declare,
    Get,
    Op,
    Opcode,
    Prefix,
    Set,
    While,
)
from klc.lang.ir.traverse import blocks

UNKNOWN_TRIPS = 64
"""Assumed for a loop of unknown length: enough to outweigh the straight code around it."""
_WEIGHTS = {Opcode.DIV: 8, Opcode.SQRT: 8, Opcode.FLOORDIV: 12, Opcode.MOD: 12, Opcode.BITCAST: 0}
"""Rough reciprocal throughputs, where an addition or an access to memory is 1."""


def cost(block: Block) -> int:
    """The estimate for one run, in which both sides of a branch count, as in vector code."""
    return sum(map(_cost, block))


def trips(loop: Loop) -> int | None:
    """How often the body runs, if that is a constant."""
    extents = [extent.constant for extent in axes(loop).values()]
    if isinstance(loop, While) or None in extents:
        return None
    return math.prod(max(extent or 0, 0) for extent in extents)


def _cost(op: Op) -> int:
    if isinstance(op, Compute):
        return _WEIGHTS.get(op.opcode, 1)
    if isinstance(op, Call):
        return cost(op.function.body)
    if isinstance(op, Accumulate | AccumulateAt | Prefix):
        return max(cost(op.operator.body), 1)
    if isinstance(op, Declare | Get | Set | Assume):
        return 0
    inside = sum(map(cost, blocks(op)))
    if not isinstance(op, Loop):
        return inside + 1
    count = trips(op)
    return (inside + 1) * (UNKNOWN_TRIPS if count is None else count)
