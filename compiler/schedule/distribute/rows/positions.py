"""Makes a position that a row turns into a float, such as its distance to a key, 32 bits first.

A GPU converts 64 bits at the speed of an `exp`, and a CPU without AVX-512 one lane at a time.
"""

from __future__ import annotations

from klc.compiler.schedule.assumptions import Assumptions
from klc.lang.analysis.places import axes
from klc.lang.elements import Elem, int_range
from klc.lang.ir.ops import Compute, Forall, Op, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import find

_MODEST_LENGTH = 1 << 28


def short_positions(loop: Forall, assumptions: Assumptions) -> set[Op]:
    """The conversions in `loop` whose operands fit an `i32`."""
    loops = find((loop,), Forall)
    extents = {index: extent for each in loops for index, extent in axes(each).items()}
    casts = [
        op
        for op in find(loop.body, Compute)
        if op.opcode is Opcode.CAST and op.args[0].elem is Elem.I64 and op.result.elem.is_float
        if any(value in extents for value in Poly.of(op.args[0]).values())
    ]
    for extent in extents.values() if casts else ():
        if assumptions.is_known(extent):
            assumptions.bound(extent, [_MODEST_LENGTH])
    least, greatest = int_range(Elem.I32)
    with assumptions.facts.scope():
        for index, extent in extents.items():
            assumptions.facts.assume_index(Poly.of(index), extent)
        ranges = {op: assumptions.facts.interval(Poly.of(op.args[0])) for op in casts}
    return {op for op, (low, high) in ranges.items() if least <= low and high <= greatest}
