"""Lowers a `TileCopy` to copies of single units, which each thread starts and later awaits."""

from __future__ import annotations

import itertools
from functools import partial

from klc.compiler.lane.matrices import UNIT_BYTES, CopyAsync
from klc.compiler.lane.ops import Location
from klc.compiler.schedule.extents import greater, lesser
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.linear import COLUMN, ROW
from klc.compiler.schedule.lower.positions import thread_position, vector_position
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.ops import TileCopy
from klc.lang.elements import Elem
from klc.lang.ir.ops import Load, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import find


def start_copy(scope: GroupScope, op: TileCopy, layout: LoopLayout, thread: Poly) -> None:
    builder, scalar = scope.builder, Vectoriser(scope)
    [load], [store] = find(op.body, Load), find(op.body, Store)
    (rows, columns), (height, width) = scalar.mapped(op.extents), store.buffer.shape
    own = [thread_position(builder, layout, axis, thread) for axis in (ROW, COLUMN)]

    def unit(access: Load | Store) -> Location:
        storage = scalar.storage_of(access.buffer)
        offset = storage.offset(builder, scalar.mapped(access.index))
        return Location(storage.memory, builder.index(offset), builder.index(0), UNIT_BYTES)

    def start(row: Poly, column: Poly, is_whole: bool) -> None:
        scalar.bind(op.indices, [row, column])
        size = builder.index(UNIT_BYTES)
        if not is_whole:
            left = lesser(builder, (columns - column) * load.buffer.elem.size, UNIT_BYTES)
            sizes = builder.index(greater(builder, left, 0)), builder.index(0)
            size = builder.select(builder.relate(Opcode.LT, row, rows), *sizes)
        builder.emit(CopyAsync(unit(store), unit(load), builder.cast(size, Elem.I32)))

    def start_all(is_whole: bool) -> None:
        for turn, step in itertools.product(range(layout.turns or 0), range(layout.steps or 0)):
            row = own[ROW] + vector_position(builder, layout, ROW, Poly.of(turn))
            column = own[COLUMN] + vector_position(builder, layout, COLUMN, Poly.of(step))
            in_tile = builder.relate(Opcode.LT, row, height)
            builder.branch(in_tile, partial(start, row, column, is_whole))

    fits = builder.relate(Opcode.LE, height, rows), builder.relate(Opcode.LE, width, columns)
    sides = partial(start_all, True), partial(start_all, False)
    builder.branch(builder.all_of(*fits), *sides, expected=True)
