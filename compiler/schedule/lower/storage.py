"""Where each buffer lives while a launch runs, and the `Location` of one of its elements."""

from __future__ import annotations

import math
from dataclasses import dataclass

from klc.compiler.lane.matrices import UNIT_BYTES
from klc.compiler.lane.ops import Global, Location, Memory
from klc.compiler.schedule.geometry import dot
from klc.compiler.schedule.layout.layouts import Panels
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.values import Buffer, Value

_LOCAL_ALIGNMENT = 16
_GREATEST_ALIGNMENT = 64


@dataclass(frozen=True)
class Anchor:
    """An address, or an offset, that is a multiple of `alignment` by construction."""

    position: Poly
    alignment: int


@dataclass(frozen=True)
class ByteRange:
    """Where a packed tensor lies in its memory."""

    start: Poly
    size: Poly

    def holds(self, builder: Builder, offset: Poly) -> Value:
        return builder.relate(Opcode.IN_RANGE, offset - self.start, self.size)


@dataclass(frozen=True)
class Storage:
    memory: Memory
    strides: Index
    origin: Poly = ZERO
    """The bytes from the start of `memory` to the first element."""
    is_private: bool = False
    """No other thread can see it."""
    panels: Panels | None = None
    """With panels, `strides` lead to the next row of one, the next element, and the next panel."""

    def offset(self, builder: Builder, index: Index) -> Poly:
        if self.panels is None:
            return self.origin + dot(index, self.strides)
        simplify, (row, column), width = builder.facts.simplify, index, self.panels.width
        if not self.panels.is_swizzled:
            panel = simplify(column // width)
            return self.origin + dot((row, column - panel * width, panel), self.strides)
        # Going by way of the unit lets the prover see that a vector stays inside one.
        size = UNIT_BYTES // (self.strides[1].constant or 1)
        unit, units = simplify(column // size), width // size
        panel, turn = simplify(unit // units), simplify(row % 8 // (8 // units))
        swizzled = Poly.of(builder.relate(Opcode.XOR, unit - panel * units, turn))
        return self.origin + dot((row, column + (swizzled - unit) * size, panel), self.strides)


def panel_strides(tile: Buffer, panels: Panels) -> Index:
    row = Poly.of(panels.width * tile.elem.size)
    return row, Poly.of(tile.elem.size), row * tile.shape[0]


def locate(
    builder: Builder,
    memory: Memory,
    offset: Poly,
    size: int,
    lane: Value | None = None,
    anchor: Anchor | None = None,
) -> Location:
    """The place of elements of `size` bytes. `lane` is the vector 0, 1, ... if there is one."""
    stride, divisor = ZERO, builder.facts.divisor
    if lane is not None and lane.lanes > 1:
        slope, first = offset.split(lane)
        if slope.lanes == first.lanes == 1:
            offset, stride = first, slope
    lowest = offset + stride * (lane.lanes - 1) if lane and stride == -size else offset
    if isinstance(memory, Global):
        address = Poly.of(memory.address) + lowest
        align = math.gcd(divisor(address), _GREATEST_ALIGNMENT)
        if anchor is not None:
            align = max(align, math.gcd(divisor(address - anchor.position), anchor.alignment))
    else:
        align = math.gcd(divisor(lowest), _LOCAL_ALIGNMENT)
    if stride not in (Poly.of(size), Poly.of(-size)):
        align = math.gcd(align, divisor(stride))
    return Location(memory, builder.index(offset), builder.index(stride), align)
