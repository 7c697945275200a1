"""Sizes of scratch, computed on the host so that no overflow can make one too small."""

from __future__ import annotations

from klc.compiler.schedule.geometry import SCRATCH_ALIGNMENT
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.values import Value, constant

_TOO_MUCH = 1 << 62


def bytes_for(builder: Builder, shape: Index, element_size: int) -> Value:
    """A positive multiple of the alignment; more than any machine has, if it would overflow."""
    extents = [builder.relate(Opcode.MAX, extent, 0) for extent in shape]
    exact = product(map(Poly.of, extents)) * element_size
    padded = builder.relate(Opcode.AND, exact + SCRATCH_ALIGNMENT, -SCRATCH_ALIGNMENT)
    rough = constant(Elem.F64, element_size)
    for extent in extents:
        rough = builder.compute(Opcode.MUL, rough, builder.cast(extent, Elem.F64))
    fits = builder.compute(Opcode.LT, rough, constant(Elem.F64, _TOO_MUCH))
    return builder.select(fits, padded, builder.index(_TOO_MUCH))
