"""A CPU's micro-kernel: a patch of totals stays in vector registers along the whole depth.

Each trip also asks for a line or two of what will be packed next, so that packing need not wait.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from klc.compiler.lane.ops import Location, Read, Write
from klc.compiler.schedule.extents import lesser, round_up_to_power_of_two
from klc.compiler.schedule.layout.layouts import Lookahead
from klc.compiler.schedule.lower.products.arithmetic import multiply_add, operand_index
from klc.compiler.schedule.lower.storage import locate
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.lower.vectors import lane_numbers
from klc.compiler.schedule.ops import TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Value, constant

_UNROLL = 4
"""Steps along the depth in each trip, so that counting them takes few of the core's slots."""


def multiply_on_cpu(scope: GroupScope, op: TileProduct, lookahead: Lookahead | None) -> None:
    builder, (height, width) = scope.builder, op.patch
    rest = Vectoriser(scope).mapped(op.rest)
    rows, columns, depth = (lesser(builder, *pair) for pair in zip(op.shape, rest, strict=True))
    patches = rows.ceil_div(height)
    with (
        builder.loop(columns.ceil_div(width), "panel") as panel,
        builder.loop(patches, "patch") as patch,
    ):
        earlier = (Poly.of(panel) * patches + Poly.of(patch)) * (op.shape[2] // _UNROLL)
        each_trip = partial(_look_ahead, scope, op, lookahead, earlier) if lookahead else None
        _Patch(scope, op, Poly.of(patch) * height, Poly.of(panel) * width).multiply(
            depth, each_trip
        )


def _look_ahead(
    scope: GroupScope, op: TileProduct, box: Lookahead, earlier: Poly, trip: Poly
) -> None:
    """Asks for one trip's share of the box. Half the panels do it all, as a block may be cut."""
    rows, length = (extent.constant or 1 for extent in op.left.shape)
    strip = length if op.depth_axes[0] == 0 else rows
    panels = max(op.shape[1] // op.patch[1] // 2, 1)
    trips = strip // op.patch[0] * panels * op.shape[2] // _UNROLL
    line = scope.context.target.line_bytes // box.load.buffer.elem.size
    run = min(max(round_up_to_power_of_two(-(-rows * length // trips)), line), length)
    runs, scalar = -(-length // run), Vectoriser(scope)
    number = (earlier + trip) // max(trips // (rows * runs), 1)
    scalar.bind(box.indices, [lesser(scope.builder, number // runs, rows - 1), number % runs * run])
    scalar.prefetch(box.load, run)


class _Patch:
    def __init__(self, scope: GroupScope, op: TileProduct, row: Poly, column: Poly) -> None:
        self._scope, self._builder, self._op = scope, scope.builder, op
        self._top = Vectoriser(scope).mapped(op.top)
        elem, (height, width) = op.totals.elem, op.patch
        self._lanes = scope.context.target.vector_bytes // elem.size
        self._lane = lane_numbers(self._builder, Elem.I64, self._lanes)
        self._rows = [row + offset for offset in range(height)]
        first = column + Poly.of(self._lane)
        self._columns = [first + offset for offset in range(0, width, self._lanes)]
        # Starting from zero keeps a long sum more accurate, and lets the totals arrive late.
        self._sums = {
            (row, column): self._builder.declare(constant(elem, 0), "sum", self._lanes)
            for row in self._rows
            for column in self._columns
        }

    def multiply(self, depth: Poly, each_trip: Callable[[Poly], None] | None) -> None:
        builder, totals = self._builder, self._op.totals
        with builder.loop(depth // _UNROLL) as trip:
            if each_trip:
                each_trip(Poly.of(trip))
            for offset in range(_UNROLL):
                self._step(Poly.of(trip) * _UNROLL + offset)
        with builder.loop(depth % _UNROLL) as rest:
            self._step(depth // _UNROLL * _UNROLL + Poly.of(rest))
        for (row, column), cell in self._sums.items():
            index, total = (self._top + row, column), builder.get(cell)
            if self._op.adds:
                total = builder.compute(Opcode.ADD, self._read(totals, index), total)
            builder.emit(Write(self._locate(totals, index), total, self._lanes))

    def _step(self, depth: Poly) -> None:
        builder, op = self._builder, self._op
        rights = {at: self._read(op.right, operand_index(op, 1, at, depth)) for at in self._columns}
        for row in self._rows:
            left = self._read(op.left, operand_index(op, 0, row, depth))
            for column, right in rights.items():
                cell = self._sums[row, column]
                builder.set(cell, multiply_add(builder, left, right, builder.get(cell)))

    def _read(self, tile: Buffer, index: Index) -> Value:
        result = Value(tile.elem, lanes=max(each.lanes for each in index))
        self._builder.emit(Read(result, self._locate(tile, index)))
        return result

    def _locate(self, tile: Buffer, index: Index) -> Location:
        storage = self._scope.storage[tile]
        offset = storage.offset(self._builder, index)
        return locate(self._builder, storage.memory, offset, tile.elem.size, self._lane)
