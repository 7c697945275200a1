"""Keeps a lane's small tensors in its registers: its tiles, and its own rows of larger tensors.

A row is read whole before the body and written whole after it, so that its elements move as vectors
however the body walks them. Loops over such tensors unroll, and each element becomes a cell.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.passes.parts import narrowed
from klc.compiler.passes.unroll import unroll
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.distribute.trips import Trips
from klc.compiler.schedule.loops import accesses_in, axis_facts, tiles_in
from klc.lang.analysis.coverage import is_overwritten
from klc.lang.analysis.places import axes, is_plain_access
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import (
    Access,
    Accessor,
    Allocate,
    Block,
    For,
    Forall,
    Index,
    Load,
    Op,
    Opcode,
    Store,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import defined_in, find
from klc.lang.ir.values import FALSE, Buffer, Cell, Value, constant


@dataclass(frozen=True)
class LaneRow:
    """The part of `buffer` that follows the subscripts `prefix`, which pick it for an iteration."""

    buffer: Buffer
    prefix: Index

    @property
    def shape(self) -> Index:
        return self.buffer.shape[len(self.prefix) :]

    @property
    def size(self) -> int:
        return _size(self.shape)


def lane_rows(loop: Forall, context: Scheduling) -> dict[Accessor, LaneRow]:
    """The accesses to small rows that each iteration of `loop` takes the whole of."""
    local, own, facts = defined_in(loop.body), tiles_in(loop.body), axis_facts(loop)
    accesses = [op for op in accesses_in(loop.body) if op.buffer not in own]
    by_row: dict[LaneRow, list[Accessor]] = defaultdict(list)
    for op in accesses:
        picking = [n for n, at in enumerate(op.index) if any(map(at.mentions, loop.indices))]
        row = LaneRow(op.buffer, op.index[: max(picking, default=-1) + 1])
        if (
            picking
            and 1 < row.size <= context.policy.small_tensor
            and is_plain_access(op)
            and all(local.isdisjoint(at.values()) for at in row.prefix)
            and all(map(facts.in_range, row.prefix, op.buffer.shape))
        ):
            by_row[row].append(op)
    if not by_row:
        return {}
    trips, written = Trips(loop), {op.buffer for op in accesses if op.effect.writes}

    def is_taken_whole(row: LaneRow, ops: list[Accessor]) -> bool:
        if row.buffer in written:
            # Only what an iteration surely writes is known to be its own.
            stores: list[Accessor] = [op for op in ops if isinstance(op, Store)]
            is_alone = len(ops) == sum(op.buffer is row.buffer for op in accesses)
            return is_alone and _is_overwritten(row, stores, loop.body)
        counts = {op.index: trips.over(trips.moving(op, op.index)) for op in ops}
        return sum(counts.values()) >= row.size

    return {op: row for row, ops in by_row.items() if is_taken_whole(row, ops) for op in ops}


def keep_in_registers(loop: Forall, context: Scheduling) -> Forall:
    """For a loop whose last axis goes to lanes, and whose body has no parallel loop left."""
    rows = {
        op: row
        for op, row in lane_rows(loop, context).items()
        if context.geometry.step(op, loop.indices[-1]) != 0
        and not context.geometry.is_adjacent(op, loop.indices[-1])
    }
    if rows and context.choose("hold_rows", loop.span, SWITCH, True):
        loop = replace(loop, body=_with_rows_in_tiles(loop.body, rows))
    small = _small_tiles(loop, context)
    if not (small and context.choose("lane_registers", loop.span, SWITCH, True)):
        return loop
    with suppress(_TooLongError):
        loop = _rewritten(loop, _TileUnroller(small, context.policy.straight_operations))
    return _rewritten(loop, _Scalariser(_tiles_for_cells(loop, context)))


def _small_tiles(loop: Forall, context: Scheduling) -> set[Buffer]:
    most = context.policy.small_tensor
    return {tile for tile in tiles_in(loop.body) if 0 < _size(tile.shape) <= most}


def _size(shape: Index) -> int:
    """0 unless it is a constant."""
    return math.prod(max(extent.constant or 0, 0) for extent in shape)


def _elements(shape: Index) -> Iterator[Index]:
    return itertools.product(*(map(Poly.of, range(extent.constant or 0)) for extent in shape))


def _rewritten(loop: Forall, rewriter: Rewriter) -> Forall:
    for index, extent in axes(loop).items():
        rewriter.builder.facts.assume_index(Poly.of(index), extent)
    rewriter.inline(loop.body)
    return replace(loop, body=remove_dead_code(tuple(rewriter.builder.ops)))


def _is_overwritten(row: LaneRow, accesses: list[Accessor], body: Block) -> bool:
    """Whether `accesses` write all of `row` before they read any."""
    tile = replace(row.buffer, shape=row.shape)
    return is_overwritten(tile, narrowed(body, dict.fromkeys(accesses, tile)), Facts())


def _with_rows_in_tiles(body: Block, rows: Mapping[Accessor, LaneRow]) -> Block:
    tiles: dict[LaneRow, Buffer] = {}
    before, after = Builder(), Builder()
    for row in dict.fromkeys(rows.values()):
        buffer, accesses = row.buffer, [op for op in rows if rows[op] == row]
        access = Access(accesses[0].access.span)
        tile = tiles[row] = allocate(before, buffer.name, buffer.elem, row.shape, access.span)
        if not _is_overwritten(row, accesses, body):
            for at in _elements(row.shape):
                before.emit(Store(tile, at, before.load(buffer, row.prefix + at, access), access))
        if any(op.effect.writes for op in accesses):
            for at in _elements(row.shape):
                after.emit(Store(buffer, row.prefix + at, after.load(tile, at, access), access))
    return *before.ops, *narrowed(body, {op: tiles[row] for op, row in rows.items()}), *after.ops


class _TooLongError(Exception):
    pass


class _TileUnroller(Rewriter):
    """Unrolls each loop of constant length whose index goes into a subscript of one of `tiles`."""

    def __init__(self, tiles: set[Buffer], most_operations: int) -> None:
        super().__init__()
        self._tiles, self._budget = tiles, most_operations

    def visit(self, op: Op) -> None:
        self._budget -= 1
        if self._budget < 0:
            raise _TooLongError
        count = self.mapped(op.count).constant if isinstance(op, For) else None
        if isinstance(op, For) and count is not None and self._walks_a_tile(op):
            unroll(self, op, int(count))
        else:
            self.copy(op)

    def _walks_a_tile(self, loop: For) -> bool:
        subscripts = (
            at for op in accesses_in(loop.body) if op.buffer in self._tiles for at in op.index
        )
        return any(at.mentions(loop.index) for at in subscripts)


def _tiles_for_cells(loop: Forall, context: Scheduling) -> set[Buffer]:
    """The small tiles whose every subscript is a constant, or else picks among a few by data."""
    policy, counters = context.policy, {op.index for op in find(loop.body, For)}

    def is_simple(op: Accessor) -> bool:
        open_axes = [
            (at, n) for at, n in zip(op.index, op.buffer.shape, strict=True) if at.constant is None
        ]
        return (
            isinstance(op, Load | Store)
            and all(counters.isdisjoint(at.values()) for at, _ in open_axes)
            and _size(tuple(extent for _, extent in open_axes)) <= policy.selected_elements
        )

    in_memory = {op.buffer for op in accesses_in(loop.body) if not is_simple(op)}
    return _small_tiles(loop, context) - in_memory


class _Scalariser(Rewriter):
    """Gives each element of `tiles` a cell."""

    def __init__(self, tiles: set[Buffer]) -> None:
        super().__init__()
        self._cells: dict[Buffer, dict[Index, Cell]] = {tile: {} for tile in tiles}

    def clobbers(self, body: Block) -> set[Cell]:
        stored = {op.buffer for op in find(body, Store)}
        cells = (cell for tile in stored for cell in self._cells.get(tile, {}).values())
        return super().clobbers(body).union(cells)

    def visit(self, op: Op) -> None:
        builder = self.builder
        match op:
            case Allocate(buffer=tile) if tile in self._cells:
                zero = constant(tile.elem, 0)
                self._cells[tile] = {
                    at: builder.declare(zero, tile.name) for at in _elements(tile.shape)
                }
            case Load() if op.buffer in self._cells:
                value = None
                for is_meant, cell in self._candidates(op):
                    held = builder.get(cell)
                    value = held if value is None else builder.select(is_meant, held, value)
                self.replacements[op.result] = value or constant(op.buffer.elem, 0)
            case Store() if op.buffer in self._cells:
                for is_meant, cell in self._candidates(op):
                    builder.set(
                        cell, builder.select(is_meant, self.mapped(op.value), builder.get(cell))
                    )
            case _:
                self.copy(op)

    def _candidates(self, op: Load | Store) -> Iterator[tuple[Value, Cell]]:
        """The cells that `op` may mean, each with the condition that it does."""
        builder, index = self.builder, self.mapped(op.index)
        for element, cell in self._cells[op.buffer].items():
            pairs = list(zip(index, element, strict=True))
            if all(at.constant is None or at == position for at, position in pairs):
                is_meant = builder.all_of(*(builder.relate(Opcode.EQ, *pair) for pair in pairs))
                if is_meant is not FALSE:
                    yield is_meant, cell
