"""Lowers a GPU's loop of products, with the operands of later trips on their way meanwhile.

Each operand has several stages in shared memory. A trip waits for its own, and one barrier then
both publishes that stage and frees the oldest, which the trip fills again.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

from klc.compiler.lane.matrices import UNIT_BYTES, AwaitCopies, CopyAsync, FenceShared
from klc.compiler.lane.ops import Location
from klc.compiler.schedule.extents import greater, lesser
from klc.compiler.schedule.layout.layouts import GridLayout, Pipeline
from klc.compiler.schedule.layout.linear import COLUMN, ROW
from klc.compiler.schedule.lower.positions import thread_position, vector_position
from klc.compiler.schedule.lower.products.stages import RingPosition, Stages
from klc.compiler.schedule.lower.products.units import MULTIPLIERS
from klc.compiler.schedule.lower.team import Team
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.ops import TileCopy, TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.ops import For, Load, Op, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import find


class PipelineLowering:
    def __init__(
        self,
        scope: GroupScope,
        team: Team,
        loop: For,
        pipeline: Pipeline,
        layout: GridLayout,
        lower: Callable[[Op], None],
    ) -> None:
        """`lower` lowers any other operation of group scope."""
        self._scope, self._builder, self._team, self._lower = scope, scope.builder, team, lower
        self._loop, self._pipeline, self._layout = loop, pipeline, layout
        self._scalar = Vectoriser(scope)
        self._products = find(loop.body, TileProduct)
        self._stages = Stages(scope, self._products)

    def lower(self) -> None:
        builder, stages, rank = self._builder, self._pipeline.stages, self._team.rank
        count = Poly.of(self._scalar.mapped(self._loop.count))
        multiplier = MULTIPLIERS[self._products[0].unit](
            self._scope, self._products, self._pipeline.totals, rank
        )
        ahead = stages - 1 - multiplier.lag
        with builder.loop(ahead) as trip:
            builder.emit(AwaitCopies(ahead))
            self._fill(Poly.of(trip), count, stage=Poly.of(trip))
        used, filled = (RingPosition(builder, stages, first) for first in (0, ahead))
        with builder.loop(count, "step") as trip:
            builder.emit(AwaitCopies(ahead - 1))
            if multiplier.lag:
                builder.emit(FenceShared())
            self._team.barrier()
            # A product that runs by itself is started first, and any other as late as it can be.
            if multiplier.lag:
                self._stages.select(used.advance())
                multiplier.multiply()
            self._fill(Poly.of(trip) + ahead, count, filled.advance())
            if not multiplier.lag:
                self._stages.select(used.advance())
                multiplier.multiply()
            multiplier.end_trip()
        multiplier.finish()

    def _fill(self, trip: Poly, count: Poly, stage: Poly) -> None:
        def fill() -> None:
            self._stages.select(stage)
            self._scalar.bind([self._loop.index], [trip])
            for op in self._loop.body:
                if isinstance(op, TileCopy):
                    self._copy(op)
                elif not isinstance(op, TileProduct):
                    self._lower(op)

        self._builder.branch(self._builder.relate(Opcode.LT, trip, count), fill)

    def _copy(self, op: TileCopy) -> None:
        builder, layout, scalar = self._builder, self._layout.loops[op], self._scalar
        [load], [store] = find(op.body, Load), find(op.body, Store)
        (rows, columns), (height, width) = scalar.mapped(op.extents), store.buffer.shape
        own = [thread_position(builder, layout, axis, self._team.rank) for axis in (ROW, COLUMN)]

        def start(row: Poly, column: Poly, is_whole: bool) -> None:
            scalar.bind(op.indices, [row, column])
            size = builder.index(UNIT_BYTES)
            if not is_whole:
                left = lesser(builder, (columns - column) * load.buffer.elem.size, UNIT_BYTES)
                sizes = builder.index(greater(builder, left, 0)), builder.index(0)
                size = builder.select(builder.relate(Opcode.LT, row, rows), *sizes)
            builder.emit(
                CopyAsync(self._unit(store), self._unit(load), builder.cast(size, Elem.I32))
            )

        def start_all(is_whole: bool) -> None:
            for turn, step in itertools.product(range(layout.turns or 0), range(layout.steps or 0)):
                row = own[ROW] + vector_position(builder, layout, ROW, Poly.of(turn))
                column = own[COLUMN] + vector_position(builder, layout, COLUMN, Poly.of(step))
                in_tile = builder.relate(Opcode.LT, row, height)
                builder.branch(in_tile, partial(start, row, column, is_whole))

        fits = builder.relate(Opcode.LE, height, rows), builder.relate(Opcode.LE, width, columns)
        sides = partial(start_all, True), partial(start_all, False)
        builder.branch(builder.all_of(*fits), *sides, expected=True)

    def _unit(self, access: Load | Store) -> Location:
        builder, storage = self._builder, self._scalar.storage_of(access.buffer)
        offset = storage.offset(builder, self._scalar.mapped(access.index))
        return Location(storage.memory, builder.index(offset), builder.index(0), UNIT_BYTES)
