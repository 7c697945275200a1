"""Lowers a `TileCopy` or a `TileGather` to copies of single units, which each thread starts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from klc.compiler.lane.matrices import UNIT_BYTES, CopyAsync
from klc.compiler.lane.ops import Location
from klc.compiler.schedule.extents import greater, lesser
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.linear import COLUMN, ROW
from klc.compiler.schedule.lower.positions import thread_position, vector_position
from klc.compiler.schedule.lower.storage import Storage
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.ops import LaneLoop, TileGather
from klc.lang.elements import Elem
from klc.lang.ir.ops import Check, Compute, If, Load, Op, Opcode, Store
from klc.lang.ir.poly import Poly, Quotient
from klc.lang.ir.traverse import contains, defined_in, find
from klc.lang.ir.values import TRUE, Value, constant


def start_copy(scope: GroupScope, op: LaneLoop, layout: LoopLayout, thread: Poly) -> None:
    builder, scalar = scope.builder, Vectoriser(scope)
    load, [store] = find(op.body, Load)[-1], find(op.body, Store)
    (rows, columns), (height, width) = scalar.mapped(op.extents), store.buffer.shape

    def unit(storage: Storage, offset: Poly) -> Location:
        return Location(storage.memory, builder.index(offset), builder.index(0), UNIT_BYTES)

    def start(offset: Poly, size: Value) -> None:
        storage = scalar.storage_of(store.buffer)
        in_tile = unit(storage, storage.offset(builder, scalar.mapped(store.index)))
        builder.emit(CopyAsync(in_tile, unit(source, offset), builder.cast(size, Elem.I32)))

    def whole(row: Poly, column: Poly) -> None:
        start(source.offset(builder, scalar.mapped(load.index)), builder.index(UNIT_BYTES))

    def on_edge(row: Poly, column: Poly) -> None:
        left = lesser(builder, (columns - column) * load.buffer.elem.size, UNIT_BYTES)
        sizes = builder.index(greater(builder, left, 0)), builder.index(0)
        size = builder.select(builder.relate(Opcode.LT, row, rows), *sizes)
        start(source.offset(builder, scalar.mapped(load.index)), size)

    def gathered(row: Poly, column: Poly) -> None:
        finder = _UnitFinder(scope, load)
        finder.inline(each for each in op.body if each is not store)
        start(Poly.of(builder.get(finder.offset)), builder.get(finder.size))

    def each_unit(write: Callable[[Poly, Poly], None]) -> None:
        for row, column in _units(scalar, op, layout, thread):
            builder.branch(builder.relate(Opcode.LT, row, height), partial(write, row, column))

    source = scalar.storage_of(load.buffer)
    if isinstance(op, TileGather):
        divide_early(scope, op, layout, thread)
        each_unit(gathered)
        return
    fits = builder.relate(Opcode.LE, height, rows), builder.relate(Opcode.LE, width, columns)
    sides = partial(each_unit, whole), partial(each_unit, on_edge)
    builder.branch(builder.all_of(*fits), *sides, expected=True)


def divide_early(scope: GroupScope, op: LaneLoop, layout: LoopLayout, thread: Poly) -> None:
    """Works out a gather's quotients here, so that later code finds those that have not changed.

    Each becomes a branch, which LLVM would neither merge with an equal one nor move out of a loop.
    """
    scalar, local = Vectoriser(scope), defined_in(op.body)
    polys = [each for load in find(op.body, Load) for each in load.index]
    polys += filter(None, (each.result.poly for each in find(op.body, Compute)))
    atoms = (Poly.of(atom) for poly in polys for atom in poly.atoms() if isinstance(atom, Quotient))
    quotients = [each for each in dict.fromkeys(atoms) if local.isdisjoint(each.values())]
    for _ in _units(scalar, op, layout, thread):
        for each in quotients:
            scope.builder.index(scalar.mapped(each))


def _units(
    scalar: Vectoriser, op: LaneLoop, layout: LoopLayout, thread: Poly
) -> Iterator[tuple[Poly, Poly]]:
    """Where each of a thread's units starts. The loop's indices stand for that meanwhile."""
    builder = scalar.builder
    own = [thread_position(builder, layout, axis, thread) for axis in (ROW, COLUMN)]
    for turn, step in itertools.product(range(layout.turns or 0), range(layout.steps or 0)):
        row = own[ROW] + vector_position(builder, layout, ROW, Poly.of(turn))
        column = own[COLUMN] + vector_position(builder, layout, COLUMN, Poly.of(step))
        scalar.bind(op.indices, [row, column])
        yield row, column


class _UnitFinder(Vectoriser):
    """Runs a gather's body for a unit's first element, and notes where that would be loaded."""

    def __init__(self, scope: GroupScope, load: Load) -> None:
        super().__init__(scope)
        self._load_of_unit, self._is_loaded = load, TRUE
        self.offset, self.size = (self.builder.declare(self.builder.index(0)) for _ in range(2))

    def visit(self, op: Op) -> None:
        builder, load = self.builder, self._load_of_unit
        if op is load:
            offset = self.storage_of(load.buffer).offset(builder, self.mapped(load.index))
            builder.set(self.offset, builder.index(offset))
            sizes = builder.index(UNIT_BYTES), builder.index(0)
            builder.set(self.size, builder.select(self._is_loaded, *sizes))
            self.replacements[load.result] = constant(load.result.elem, 0)
        elif isinstance(op, If) and _only_guards(op, load):
            # With no branch between them, a thread's units share what their places have in common.
            self._is_loaded = builder.all_of(self._is_loaded, self.mapped(op.condition))
            self.inline(op.then)
        elif isinstance(op, If):
            self.copy(op)
        else:
            super().visit(op)


def _only_guards(op: If, load: Load) -> bool:
    """Whether all else that it does is harmless when its condition fails."""
    return not (op.otherwise or contains(op.then, Check)) and find(op.then, Load) == [load]
