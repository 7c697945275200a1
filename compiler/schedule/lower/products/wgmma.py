"""Products by the tensor cores of a warpgroup, which run while its threads go on."""

from __future__ import annotations

from klc.compiler.abi.targets import WARP, WARPGROUP
from klc.compiler.lane.matrices import (
    MATRIX_INSTRUCTIONS,
    AwaitProducts,
    PanelOperand,
    StartProduct,
)
from klc.compiler.lane.ops import Location, Private, Shuffle, Write
from klc.compiler.schedule.extents import high_part, low_part
from klc.compiler.schedule.layout.linear import COLUMN, ROW
from klc.compiler.schedule.lower.products.arithmetic import operand_index
from klc.compiler.schedule.lower.products.multiplier import Multiplier
from klc.compiler.schedule.lower.vectors import pack, take
from klc.compiler.schedule.ops import TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.values import Value, constant


class WarpgroupMultiplier(Multiplier):
    """Each warpgroup starts one product of 64 rows straight from shared memory, and goes on."""

    def start(self) -> None:
        self._allocate_sums()
        for op, turn, step in self.places():
            pair = self.read_totals(op, turn, step)
            for lane in (0, 1) if op.adds else ():
                self.builder.emit(
                    Write(self._register(op, turn, step, lane), take(self.builder, pair, [lane]), 1)
                )

    def multiply(self, overwrites: bool = False) -> None:
        first = warpgroup_of(self.builder, self.thread) * self.products[0].patch[0]
        for op, sums in self._sums.items():
            instruction = MATRIX_INSTRUCTIONS[op.left.elem]
            depths = range(0, op.shape[2], instruction.depth)
            left = (
                tuple(self.held_left(op, 0, depth) for depth in depths)
                if self.holds_left(op)
                else self._operand(op, ROW, first, depths)
            )
            right = self._operand(op, COLUMN, ZERO, depths)
            self.builder.emit(
                StartProduct(sums, instruction, left, right, op.adds and not overwrites)
            )

    def end_trip(self, lag: int) -> None:
        sums = tuple(self._sums.values())
        self.builder.emit(AwaitProducts(lag * len(sums), sums, self._elem))

    def finish(self, pending: int = 0) -> None:
        self.builder.emit(AwaitProducts(pending, tuple(self._sums.values()), self._elem))
        for op, turn, step in self.places():
            pair = [self.read(self._register(op, turn, step, lane), self._elem) for lane in (0, 1)]
            self.write_totals(op, turn, step, pack(self.builder, pair))

    def _allocate_sums(self) -> None:
        """Apart from the tiles, whose pairs LLVM would pack, and so copy, between two products."""
        self._elem = self.products[0].totals.elem
        self._sums = {op: Private("sums", 4 * self.steps * self._elem.size) for op in self.products}

    def _register(self, op: TileProduct, turn: int, step: int, lane: int) -> Location:
        size = self._elem.size
        return self.at(self._sums[op], (4 * step + 2 * turn + lane) * size, self._elem, size)

    def _operand(self, op: TileProduct, side: int, first: Poly, depths: range) -> PanelOperand:
        tile = op.sides[side]
        start, storage = self.in_operand(op, side, first, ZERO), self.scope.storage[tile]
        places = (operand_index(op, side, ZERO, Poly.of(depth)) for depth in depths)
        shares = ((storage.offset(self.builder, at) - storage.origin).offset for at in places)
        return PanelOperand(
            start, tuple(shares), None if op.depth_axes[side] else storage.strides[2].constant
        )


class PromotingMultiplier(WarpgroupMultiplier):
    """For operands whose totals drop low bits: each trip's are added to the real ones at once."""

    def start(self) -> None:
        self._allocate_sums()
        self._totals = self.totals_to_cells()

    def multiply(self, overwrites: bool = True) -> None:
        builder = self.builder
        super().multiply(overwrites)
        super().end_trip(lag=0)
        for place, cells in self._totals.items():
            for lane, cell in enumerate(cells):
                part = self.read(self._register(*place, lane), self._elem)
                builder.set(cell, builder.compute(Opcode.ADD, builder.get(cell), part))

    def end_trip(self, lag: int) -> None:
        pass

    def finish(self, pending: int = 0) -> None:
        self.cells_to_totals(self._totals)


def warpgroup_of(builder: Builder, thread: Poly) -> Poly:
    """By way of a shuffle, after which the assembler keeps what follows in uniform registers."""

    def shuffled() -> Value:
        own = builder.cast(builder.index(high_part(builder, thread, WARPGROUP)), Elem.I32)
        whole_warp, result = constant(Elem.U32, (1 << WARP) - 1), Value(Elem.I32)
        builder.emit(Shuffle(result, own, constant(Elem.I32, 0), whole_warp))
        return builder.cast(result, Elem.I64)

    return low_part(builder, Poly.of(builder.remember((warpgroup_of, thread), shuffled)), 4)
