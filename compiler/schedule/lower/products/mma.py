"""Products by the tensor cores of one warp."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from klc.compiler.abi.targets import WARP
from klc.compiler.lane.matrices import (
    MATRIX_INSTRUCTIONS,
    ROW_THREADS,
    UNIT_BYTES,
    MatrixInstruction,
    ReadMatrices,
    WarpProduct,
)
from klc.compiler.schedule.extents import high_part, low_part
from klc.compiler.schedule.layout.linear import COLUMN, ROW
from klc.compiler.schedule.lower.products.multiplier import Multiplier
from klc.compiler.schedule.lower.vectors import pack, permute, take
from klc.compiler.schedule.ops import TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Cell, Value, constant

_Fragment = tuple[TileProduct, int, int]
"""An operand of one instruction, by its product, its side, and its turn or step."""


class WarpMultiplier(Multiplier):
    """Each warp reads fragments of both operands, and multiplies them 16 rows by 8 columns."""

    def start(self) -> None:
        self._sums = self.totals_to_cells()
        self._waiting: dict[_Fragment, Cell] = {}

    def stagger(self) -> None:
        """Each trip leaves the fragments of its last instructions to the next. Those then hide the
        wait for its first, which cannot be read until its barrier is passed."""
        if self.products[0].left.elem.size < 8:
            zero = constant(Elem.U32, 0)
            self._waiting = {
                place: self.builder.declare(zero, lanes=4 if place[1] == ROW else 2)
                for place in self._fragment_places()
            }

    def multiply(self) -> None:
        depths = range(0, self.products[0].shape[2], self._instruction.depth)
        earlier = self._left_over()
        for depth in depths:
            fragments = {
                (op, side, number): (self._left, self._right)[side](op, number, depth)
                for op, side, number in self._fragment_places()
            }
            self._add_products(earlier)
            earlier = fragments
        for place, cell in self._waiting.items():
            self.builder.set(cell, earlier.pop(place))
        self._add_products(earlier)

    @property
    def _instruction(self) -> MatrixInstruction:
        return MATRIX_INSTRUCTIONS[self.products[0].left.elem]

    def _fragment_places(self) -> list[_Fragment]:
        numbers = {COLUMN: range(self.steps), ROW: range(0, self.turns, 2)}
        return [(op, side, n) for op in self.products for side in numbers for n in numbers[side]]

    def _left_over(self) -> dict[_Fragment, Value]:
        return {place: self.builder.get(cell) for place, cell in self._waiting.items()}

    def _add_products(self, fragments: Mapping[_Fragment, Value]) -> None:
        builder = self.builder
        for op, turn, step in self.places():
            if (op, ROW, turn) in fragments:
                cells = self._sums[op, turn, step] + self._sums[op, turn + 1, step]
                totals = pack(builder, [*map(builder.get, cells)])
                result = Value(totals.elem, lanes=totals.lanes)
                sides = fragments[op, ROW, turn], fragments[op, COLUMN, step]
                builder.emit(WarpProduct(result, self._instruction, *sides, totals))
                for lane, cell in enumerate(cells):
                    builder.set(cell, take(builder, result, [lane]))

    def finish(self, pending: int = 0) -> None:
        self._add_products(self._left_over())
        self.cells_to_totals(self._sums)

    def _left(self, op: TileProduct, turn: int, depth: int) -> Value:
        if self.scope.storage[op.right].is_private:
            upper, lower = (self._words_in_run(op, turn + each, depth) for each in (0, 1))
            return permute(self.builder, (upper, lower), (0, 2, 1, 3))
        if op.left.elem is Elem.F64:
            return pack(
                self.builder, [self._double(op, ROW, turn + each, depth) for each in (0, 1)]
            )
        if self.holds_left(op):
            return self.held_left(op, turn, depth)
        return self._matrices(op, ROW, turn, depth)

    def _right(self, op: TileProduct, step: int, depth: int) -> Value:
        if (storage := self.scope.storage[op.right]).is_private:
            offset = (step * op.shape[2] + depth) * op.right.elem.size // ROW_THREADS
            return self.read(self.at(storage.memory, offset, Elem.U32, 8), Elem.U32, 2)
        if op.right.elem is Elem.F64:
            return self._double(op, COLUMN, step, depth)
        pair, half = self._matrices(op, COLUMN, step & -2, depth), 2 * (step & 1)
        return take(self.builder, pair, (half, half + 1))

    def _words_in_run(self, op: TileProduct, turn: int, depth: int) -> Value:
        """Of the left operand, the two that match those of a right one in registers.

        There a thread has one run of the depth, and each instruction takes the next part of it.
        """
        builder, size, run = self.builder, op.left.elem.size, op.shape[2] // ROW_THREADS
        unit, byte = divmod(depth * size // ROW_THREADS, UNIT_BYTES)
        first = low_part(builder, self.thread, ROW_THREADS) * run + unit * UNIT_BYTES // size
        place = self.in_operand(op, ROW, self.position(ROW, turn, self.thread), first)
        place = replace(place, stride=builder.index(Elem.U32.size))
        words = builder.remember((self, place), lambda: self.read(place, Elem.U32, 4))
        return take(builder, words, (byte // 4, byte // 4 + 1))

    def _double(self, op: TileProduct, side: int, number: int, depth: int) -> Value:
        builder, lane = self.builder, low_part(self.builder, self.thread, WARP)
        first = Poly.of(builder.relate(Opcode.AND, self.thread, -WARP))
        position = self.position(side, number, first) + high_part(builder, lane, ROW_THREADS)
        place = self.in_operand(op, side, position, depth + low_part(builder, lane, ROW_THREADS), 8)
        return builder.remember((self, place), lambda: self.read(place, Elem.F64))

    def _matrices(self, op: TileProduct, side: int, number: int, depth: int) -> Value:
        """Sixteen rows or columns, from those of turn or step `number`, by an instruction's depth.

        The four matrices are the halves of the side at the halves of the depth, in the order that
        an instruction takes them. In any other, each would be moved to another register.
        """
        builder, half = self.builder, UNIT_BYTES // op.left.elem.size
        lane = low_part(builder, self.thread, WARP)
        row, matrix = low_part(builder, lane, 8), high_part(builder, lane, 8)
        bits = low_part(builder, matrix, 2), high_part(builder, matrix, 2)
        along, down = bits if side == ROW else reversed(bits)
        first = Poly.of(builder.relate(Opcode.AND, self.thread, -WARP))
        position, deep = self.position(side, number, first) + 8 * along, depth + half * down
        by_columns = not op.depth_axes[side]
        index = (position, deep + row) if by_columns else (position + row, deep)
        place = self.in_operand(op, side, *index)

        def read() -> Value:
            result = Value(Elem.U32, lanes=4)
            builder.emit(ReadMatrices(result, place, by_columns))
            return result

        return builder.remember((self, place, by_columns), read)
