"""How a GPU's threads multiply one stage of operands into the totals in their registers."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from klc.compiler.abi.targets import WARP, WARPGROUP
from klc.compiler.lane.matrices import (
    MATRIX_INSTRUCTIONS,
    ROW_THREADS,
    UNIT_BYTES,
    AwaitProducts,
    MatrixInstruction,
    PanelOperand,
    ReadMatrices,
    StartProduct,
    WarpProduct,
)
from klc.compiler.lane.ops import Location, Memory, Private, Read, Shuffle, Write
from klc.compiler.schedule.extents import high_part, low_part
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.linear import COLUMN, ROW
from klc.compiler.schedule.lower.positions import thread_position, vector_position
from klc.compiler.schedule.lower.products.arithmetic import multiply_add, operand_index
from klc.compiler.schedule.lower.vectorise import GroupScope
from klc.compiler.schedule.lower.vectors import pack, permute, take
from klc.compiler.schedule.ops import ProductUnit, TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.values import Cell, Value, constant

_STRAIGHT_BYTES = 64
"""Multiply-adds go through this much of the depth without a loop."""


class Multiplier(ABC):
    """It takes the totals from their tiles when it is made, and `finish` puts them back."""

    def __init__(
        self, scope: GroupScope, products: Sequence[TileProduct], layout: LoopLayout, thread: Poly
    ) -> None:
        self.scope, self.builder = scope, scope.builder
        self.products, self.layout, self.thread = products, layout, thread
        self.turns, self.steps = layout.vectors(ROW), layout.vectors(COLUMN)
        self.start()

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def multiply(self) -> None: ...

    def stagger(self) -> None:  # noqa: B027
        """Lets a trip's work run on into the next. It is called before the loop."""

    def end_trip(self, lag: int) -> None:  # noqa: B027
        """Leaves no more than so many trips' products running."""

    @abstractmethod
    def finish(self, pending: int = 0) -> None:
        """`pending` products that started later may run on."""

    def places(self) -> Iterator[tuple[TileProduct, int, int]]:
        """Each vector of totals, by its product, turn and step."""
        return itertools.product(self.products, range(self.turns), range(self.steps))

    def read_totals(self, op: TileProduct, turn: int, step: int) -> Value:
        elem, width = op.totals.elem, self.layout.width
        return self.read(self._held(op, turn, step), elem, width) if op.adds else constant(elem, 0)

    def holds_left(self, op: TileProduct) -> bool:
        return self.scope.storage[op.left].is_private

    def held_left(self, op: TileProduct, turn: int, depth: int) -> Value:
        """The four words that an instruction takes, for two turns' rows. Each is a step's pair."""
        memory, steps, first = self.scope.storage[op.left].memory, op.shape[2] // 8, depth // 8
        slots = [(turn + down) * steps + first + across for across in (0, 1) for down in (0, 1)]
        words = [self.read(self.at(memory, 4 * slot, Elem.U32, 4), Elem.U32) for slot in slots]
        return pack(self.builder, words)

    def write_totals(self, op: TileProduct, turn: int, step: int, value: Value) -> None:
        self.builder.emit(Write(self._held(op, turn, step), value, self.layout.width))

    def read(self, place: Location, elem: Elem, lanes: int = 1) -> Value:
        result = Value(elem, lanes=lanes)
        self.builder.emit(Read(result, place))
        return result

    def in_operand(
        self, op: TileProduct, side: int, position: Poly, depth: Poly, align: int = UNIT_BYTES
    ) -> Location:
        """Where an element of the left operand, `side` 0, or the right one lies in this stage."""
        tile = (op.left, op.right)[side]
        storage = self.scope.storage[tile]
        offset = storage.offset(self.builder, operand_index(op, side, position, depth))
        return self.at(storage.memory, offset, tile.elem, align)

    def at(self, memory: Memory, offset: Poly | int, elem: Elem, align: int) -> Location:
        return Location(memory, self.builder.index(offset), self.builder.index(elem.size), align)

    def position(self, axis: int, number: int, thread: Poly) -> Poly:
        """The row of a thread's turn, or the first column of its step."""
        own = thread_position(self.builder, self.layout, axis, thread)
        return own + vector_position(self.builder, self.layout, axis, Poly.of(number))

    def _held(self, op: TileProduct, turn: int, step: int) -> Location:
        size, memory = self.layout.width * op.totals.elem.size, self.scope.storage[op.totals].memory
        return self.at(
            memory, (turn * self.steps + step) * size, op.totals.elem, min(size, UNIT_BYTES)
        )


class _ThreadMultiplier(Multiplier):
    """Each thread multiplies for itself, reading its operands a unit at a time."""

    def start(self) -> None:
        self._sums = {
            place: self.builder.declare(self.read_totals(*place), lanes=self.layout.width)
            for place in self.places()
        }

    def multiply(self) -> None:
        for op in self.products:
            run = min(op.shape[2], _STRAIGHT_BYTES // op.left.elem.size)
            trips = op.shape[2] // run
            with self.builder.loop(trips) if trips > 1 else nullcontext(ZERO) as trip:
                for depth in range(run):
                    self._step(op, Poly.of(trip) * run, depth)

    def _step(self, op: TileProduct, start: Poly, depth: int) -> None:
        builder, lanes = self.builder, range(self.layout.width)
        rights = [
            pack(builder, [self._element(op, COLUMN, step, lane, start, depth) for lane in lanes])
            for step in range(self.steps)
        ]
        for turn in range(self.turns):
            left = self._element(op, ROW, turn, 0, start, depth)
            for step, right in enumerate(rights):
                cell = self._sums[op, turn, step]
                builder.set(cell, multiply_add(builder, left, right, builder.get(cell)))

    def finish(self, pending: int = 0) -> None:
        for place, cell in self._sums.items():
            self.write_totals(*place, self.builder.get(cell))

    def _element(
        self, op: TileProduct, side: int, number: int, lane: int, start: Poly, depth: int
    ) -> Value:
        """From the widest vector that holds it and only what this thread needs."""
        elem, position = op.left.elem, self.position(side, number, self.thread)
        lanes = UNIT_BYTES // elem.size
        if op.depth_axes[side]:
            position, lane = position + lane, depth % lanes
            depth -= lane
        else:
            lanes = min(lanes, self.layout.patch.run(side))
            lane = lane if side == COLUMN else number % lanes
            position -= lane if side == ROW else 0
        place = self.in_operand(op, side, position, start + depth, lanes * elem.size)
        vector = self.builder.remember((self, place, lanes), lambda: self.read(place, elem, lanes))
        return take(self.builder, vector, [lane])


class _WarpMultiplier(Multiplier):
    """Each warp reads fragments of both operands, and multiplies them 16 rows by 8 columns."""

    def start(self) -> None:
        # A cell for each total, since LLVM would pack a vector's, and copy them for each product.
        self._sums = {
            place: [self.builder.declare(take(self.builder, pair, [lane])) for lane in (0, 1)]
            for place in self.places()
            for pair in [self.read_totals(*place)]
        }
        self._waiting: dict[tuple[TileProduct, int, int], Cell] = {}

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

    def _fragment_places(self) -> list[tuple[TileProduct, int, int]]:
        """Each operand of an instruction, by its product, its side, and its turn or step."""
        numbers = {COLUMN: range(self.steps), ROW: range(0, self.turns, 2)}
        return [(op, side, n) for op in self.products for side in numbers for n in numbers[side]]

    def _left_over(self) -> dict[tuple[TileProduct, int, int], Value]:
        return {place: self.builder.get(cell) for place, cell in self._waiting.items()}

    def _add_products(self, fragments: Mapping[tuple[TileProduct, int, int], Value]) -> None:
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
        for place, cells in self._sums.items():
            self.write_totals(*place, pack(self.builder, [*map(self.builder.get, cells)]))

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
        place = self.in_operand(
            op, side, position + row * (not by_columns), deep + row * by_columns
        )

        def read() -> Value:
            result = Value(Elem.U32, lanes=4)
            builder.emit(ReadMatrices(result, place, by_columns))
            return result

        return builder.remember((self, place, by_columns), read)


class _WarpgroupMultiplier(Multiplier):
    """Each warpgroup starts one product of 64 rows straight from shared memory, and goes on."""

    def start(self) -> None:
        self._elem = self.products[0].totals.elem
        # Apart from the tiles, whose pairs LLVM would pack, and so copy, between two products.
        size = 4 * self.steps * self._elem.size
        self._sums = {op: Private("sums", size) for op in self.products}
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

    def _register(self, op: TileProduct, turn: int, step: int, lane: int) -> Location:
        size = self._elem.size
        return self.at(self._sums[op], (4 * step + 2 * turn + lane) * size, self._elem, size)

    def _operand(self, op: TileProduct, side: int, first: Poly, depths: range) -> PanelOperand:
        tile = (op.left, op.right)[side]
        start, storage = self.in_operand(op, side, first, ZERO), self.scope.storage[tile]
        places = (operand_index(op, side, ZERO, Poly.of(depth)) for depth in depths)
        shares = ((storage.offset(self.builder, at) - storage.origin).offset for at in places)
        return PanelOperand(
            start, tuple(shares), None if op.depth_axes[side] else storage.strides[2].constant
        )


class _PromotingMultiplier(_WarpgroupMultiplier):
    """For operands whose totals drop low bits: each trip's are added to the real ones at once."""

    def start(self) -> None:
        self._elem = self.products[0].totals.elem
        self._sums = {op: Private("sums", 4 * self.steps * self._elem.size) for op in self.products}
        self._totals = {
            place: [self.builder.declare(take(self.builder, pair, [lane])) for lane in (0, 1)]
            for place in self.places()
            for pair in [self.read_totals(*place)]
        }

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
        for place, cells in self._totals.items():
            self.write_totals(*place, pack(self.builder, [*map(self.builder.get, cells)]))


def warpgroup_of(builder: Builder, thread: Poly) -> Poly:
    """By way of a shuffle, after which the assembler keeps what follows in uniform registers."""

    def shuffled() -> Value:
        own = builder.cast(builder.index(high_part(builder, thread, WARPGROUP)), Elem.I32)
        whole_warp, result = constant(Elem.U32, (1 << WARP) - 1), Value(Elem.I32)
        builder.emit(Shuffle(result, own, constant(Elem.I32, 0), whole_warp))
        return builder.cast(result, Elem.I64)

    return low_part(builder, Poly.of(builder.remember((warpgroup_of, thread), shuffled)), 4)


def multiplier_for(
    scope: GroupScope, products: Sequence[TileProduct], layout: LoopLayout, thread: Poly
) -> Multiplier:
    kinds: dict[ProductUnit, type[Multiplier]] = {
        "fma": _ThreadMultiplier,
        "mma": _WarpMultiplier,
        "wgmma": _WarpgroupMultiplier,
    }
    kind = _PromotingMultiplier if products[0].promotes else kinds[products[0].unit]
    return kind(scope, products, layout, thread)
