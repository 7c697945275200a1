"""Lowers a `TileTranspose`: a square of vectors at a time, which shuffles then turn."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.lane.ops import Private, Read, Write
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.lower.steps import Steps
from klc.compiler.schedule.lower.storage import Storage, locate
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.lower.vectors import lane_numbers, permute
from klc.compiler.schedule.ops import TileTranspose
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Store
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Value


def fill_by_squares(scope: GroupScope, op: TileTranspose, layout: LoopLayout) -> None:
    builder, scalar, side = scope.builder, Vectoriser(scope), layout.width
    tile = find(op.body, Store)[-1].buffer
    size, panels = tile.elem.size, scope.storage[tile]
    square, lane = Private("square", side * side * size), lane_numbers(builder, Elem.I64, side)
    rows, length = scalar.mapped(op.extents)
    with (
        builder.loop(rows.ceil_div(side), "strip") as strip,
        builder.loop(length.ceil_div(side), "step") as step,
    ):
        top, left = Poly.of(strip) * side, Poly.of(step) * side
        # To a step, the square is registers that hold the tile, from where that step starts.
        scope.storage[tile] = Storage(square, (), -left * size)
        with builder.loop(side, "row") as row:
            scalar.bind(op.indices[:1], [top + Poly.of(row)])
            steps = Steps(scope, op, replace(layout, held=(tile,)), ZERO, Poly.of(row), [])
            steps.take(op.body, Poly.of(step), layout.always_masks)
        scope.storage[tile] = panels

        places = ((number * side + Poly.of(lane)) * size for number in range(side))
        reads = [
            Read(Value(tile.elem, lanes=side), locate(builder, square, each, size, lane))
            for each in places
        ]
        builder.ops.extend(reads)
        for number, column in enumerate(_transposed(builder, [each.result for each in reads])):
            offset = panels.offset(builder, (left + number, top + Poly.of(lane)))
            builder.emit(Write(locate(builder, panels.memory, offset, size, lane), column, side))


def _transposed(builder: Builder, rows: list[Value]) -> list[Value]:
    """Each round swaps one bit of a row's number with the same bit of a lane's."""
    side = len(rows)
    for bit in (1 << power for power in range(side.bit_length() - 1)):
        low = [side + lane - bit if lane & bit else lane for lane in range(side)]
        high = [each + bit for each in low]
        rows = [
            permute(builder, (rows[at & ~bit], rows[at | bit]), high if at & bit else low)
            for at in range(side)
        ]
    return rows
