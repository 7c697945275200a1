"""What a GPU's units share, as they multiply a stage of operands into the totals in registers."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from klc.compiler.lane.matrices import UNIT_BYTES
from klc.compiler.lane.ops import Location, Memory, Read, Write
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.linear import COLUMN, ROW
from klc.compiler.schedule.lower.positions import thread_position, vector_position
from klc.compiler.schedule.lower.products.arithmetic import operand_index
from klc.compiler.schedule.lower.vectorise import GroupScope
from klc.compiler.schedule.lower.vectors import pack, take
from klc.compiler.schedule.ops import TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Cell, Value, constant

Place = tuple[TileProduct, int, int]
"""A vector of a thread's totals, by its product, turn and step."""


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

    def places(self) -> Iterator[Place]:
        return itertools.product(self.products, range(self.turns), range(self.steps))

    def read_totals(self, op: TileProduct, turn: int, step: int) -> Value:
        elem, width = op.totals.elem, self.layout.width
        return self.read(self._held(op, turn, step), elem, width) if op.adds else constant(elem, 0)

    def write_totals(self, op: TileProduct, turn: int, step: int, value: Value) -> None:
        self.builder.emit(Write(self._held(op, turn, step), value, self.layout.width))

    def totals_to_cells(self) -> dict[Place, list[Cell]]:
        """A cell for each total, since LLVM would pack a pair, and copy it for each product."""
        cells = {}
        for place in self.places():
            pair = self.read_totals(*place)
            cells[place] = [self.builder.declare(take(self.builder, pair, [k])) for k in (0, 1)]
        return cells

    def cells_to_totals(self, cells: Mapping[Place, list[Cell]]) -> None:
        for place, pair in cells.items():
            self.write_totals(*place, pack(self.builder, [*map(self.builder.get, pair)]))

    def holds_left(self, op: TileProduct) -> bool:
        return self.scope.storage[op.left].is_private

    def held_left(self, op: TileProduct, turn: int, depth: int) -> Value:
        """The four words that an instruction takes, for two turns' rows. Each is a step's pair."""
        memory, steps, first = self.scope.storage[op.left].memory, op.shape[2] // 8, depth // 8
        slots = [(turn + down) * steps + first + across for across in (0, 1) for down in (0, 1)]
        words = [self.read(self.at(memory, 4 * slot, Elem.U32, 4), Elem.U32) for slot in slots]
        return pack(self.builder, words)

    def read(self, place: Location, elem: Elem, lanes: int = 1) -> Value:
        result = Value(elem, lanes=lanes)
        self.builder.emit(Read(result, place))
        return result

    def in_operand(
        self, op: TileProduct, side: int, position: Poly, depth: Poly, align: int = UNIT_BYTES
    ) -> Location:
        """Where an element of the left operand, `side` 0, or the right one lies in this stage."""
        tile = op.sides[side]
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
