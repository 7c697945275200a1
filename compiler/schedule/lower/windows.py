"""Reads the taps of a window from the aligned vectors that hold them, which taps then share."""

from __future__ import annotations

import math

from klc.compiler.abi.targets import Target
from klc.compiler.lane.ops import Global, Location, Read
from klc.compiler.schedule.extents import greater, lesser
from klc.compiler.schedule.lower.storage import ByteRange
from klc.compiler.schedule.lower.vectors import pack, permute
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import TRUE, Value, constant
from klc.lang.signature import EXTENT_LIMIT

_BIT_WIDTHS = (8, 16)
"""Fewer lanes are as quickly tested one by one, and more would not leave room in a word."""


def read_tap(
    builder: Builder, tap: Read, tensor: ByteRange, target: Target, is_safe: bool
) -> Value | None:
    """What `tap` reads from `tensor`. None if that is not aligned.

    Unless `is_safe` says that all its lanes are in the tensor, a vector outside it is skipped.
    """
    memory, first, stride = tap.place.memory, Poly.of(tap.place.offset), tap.place.stride.constant
    elem, lanes, widest = tap.result.elem, tap.result.lanes, target.vector_bytes
    if not (isinstance(memory, Global) and stride):
        return None
    origin, divisor = first - first.offset, builder.facts.divisor
    unit = math.gcd(
        widest, *map(divisor, (Poly.of(memory.address), origin, tensor.start, tensor.size))
    )
    if unit <= elem.size:
        return None

    def vector(number: int) -> Value:
        start = origin + number * unit
        is_inside = TRUE if is_safe else tensor.holds(builder, start)
        whole = Location(memory, builder.index(start), builder.index(elem.size), unit)

        def read() -> Value:
            result = Value(elem, memory.name, unit // elem.size)
            builder.emit(Read(result, whole, None if is_inside is TRUE else is_inside))
            return result

        return builder.remember((whole, is_inside), read)

    places = [divmod(first.offset + lane * int(stride), unit) for lane in range(lanes)]
    numbers = list(dict.fromkeys(number for number, _ in places))
    pattern = ((numbers.index(number) * unit + within) // elem.size for number, within in places)
    return permute(builder, [vector(number) for number in numbers], pattern)


def in_range_by_runs(builder: Builder, subscript: Poly, extent: Poly, lane: Value) -> Value | None:
    """`IN_RANGE` with one test for each aligned run of lanes, if the extent is whole runs."""
    slope, first = subscript.split(lane)
    origin = first - first.offset
    if slope.constant is None or max(first.lanes, extent.lanes) > 1:
        return None
    common = math.gcd(builder.facts.divisor(origin), builder.facts.divisor(extent))
    if (run := common & -common) <= 1:
        return None
    starts = ((first.offset + k * slope.constant) // run * run for k in range(lane.lanes))
    return pack(builder, [builder.relate(Opcode.IN_RANGE, origin + at, extent) for at in starts])


def in_range_by_bits(builder: Builder, subscript: Poly, extent: Poly, lane: Value) -> Value | None:
    """`IN_RANGE` of consecutive subscripts, from a word with a bit for each lane that passes."""
    (slope, first), count = subscript.split(lane), lane.lanes
    least, greatest = builder.facts.interval(extent)
    is_modest = least >= 0 and greatest <= EXTENT_LIMIT and count in _BIT_WIDTHS
    if slope != 1 or max(first.lanes, extent.lanes) > 1 or not is_modest:
        return None
    first = lesser(builder, greater(builder, first, -count), extent)
    low, high = (
        builder.compute(Opcode.SHL, constant(Elem.U32, 1), builder.cast(builder.index(n), Elem.U32))
        for n in (greater(builder, -first, 0), lesser(builder, extent - first, count))
    )
    own = pack(builder, [constant(Elem.U32, 1 << number) for number in range(count)])
    passing = builder.compute(Opcode.AND, builder.compute(Opcode.SUB, high, low), own)
    return builder.compute(Opcode.NE, passing, constant(Elem.U32, 0))
