"""A CPU's reads on the edge of a row, where a mask or a gather would slow the whole vector."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.abi.targets import Target
from klc.compiler.lane.ops import Read
from klc.compiler.schedule.lower.storage import ByteRange, locate
from klc.compiler.schedule.lower.vectors import any_lane
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import TRUE, Value, constant


def read_mostly_adjacent(builder: Builder, gather: Read, lane: Value) -> Value | None:
    """Gathers only the lanes that `clamped` or `wrapped` redirects. None for any other gather."""
    offset, size = Poly.of(gather.place.offset), gather.result.elem.size
    vectors = [value for value in dict.fromkeys(offset.values()) if value.lanes > 1]
    choice = vectors[0].definition if len(vectors) == 1 else None
    if choice is None or choice.opcode is not Opcode.SELECT:
        return None
    is_inside, plain, _ = choice.args
    plain_offset = offset.at({choice.result: Poly.of(plain)})
    near = locate(builder, gather.place.memory, plain_offset, size, lane)
    if near.stride.constant != size:
        return None

    mask, is_outside = gather.mask or TRUE, builder.compute(Opcode.NOT, is_inside)
    inner = _emitted(builder, replace(gather, place=near, mask=builder.all_of(mask, is_inside)))
    cell = builder.declare(inner)

    def mend() -> None:
        outer = _emitted(builder, replace(gather, mask=builder.all_of(mask, is_outside)))
        builder.set(cell, builder.select(is_inside, inner, outer))

    builder.branch(any_lane(builder, is_outside), mend)
    return builder.get(cell)


def read_past_mask(builder: Builder, read: Read, tensor: ByteRange, target: Target) -> Value | None:
    """Drops a costly mask wherever all lanes lie in `tensor`, which is read-only."""
    elem, lanes, stride = read.result.elem, read.result.lanes, read.place.stride.constant or 0
    has_masks = target.has_mask_registers or (target.family == "x86_64" and elem.size >= 4)
    is_near = stride in range(elem.size, 4 * elem.size + 1, elem.size)
    if read.mask is None or not is_near or (has_masks and stride == elem.size):
        return None
    first, cell = Poly.of(read.place.offset), builder.declare(constant(elem, 0), lanes=lanes)
    ends = (tensor.holds(builder, first + int(stride) * lane) for lane in (0, lanes - 1))
    builder.branch(
        builder.all_of(*ends),
        lambda: builder.set(cell, _emitted(builder, replace(read, mask=None))),
        lambda: builder.set(cell, _emitted(builder, read)),
        expected=True,
    )
    return builder.get(cell)


def _emitted(builder: Builder, read: Read) -> Value:
    result = Value(read.result.elem, read.result.name, read.result.lanes)
    builder.emit(replace(read, result=result))
    return result
