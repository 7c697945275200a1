"""Lowers a GPU's loop with products, with the operands of later trips on their way meanwhile.

Each operand has several stages in shared memory. A trip waits for its own, and one barrier then
both publishes that stage and frees the oldest, which the trip fills again.
"""

from __future__ import annotations

from collections.abc import Callable

from klc.compiler.lane.matrices import AwaitCopies, FenceShared
from klc.compiler.schedule.layout.layouts import GridLayout
from klc.compiler.schedule.lower.products.copies import divide_early, start_copy
from klc.compiler.schedule.lower.products.multiplier import Multiplier
from klc.compiler.schedule.lower.products.stages import RingPosition, select_stage
from klc.compiler.schedule.lower.products.units import multiplier_for
from klc.compiler.schedule.lower.team import Team
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.ops import TileGather, TileMove, TileProduct
from klc.lang.ir.ops import Compute, For, Op, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import find


class PipelineLowering:
    def __init__(
        self,
        scope: GroupScope,
        team: Team,
        loop: For,
        layout: GridLayout,
        lower: Callable[[Op], None],
    ) -> None:
        """`lower` lowers any other operation of group scope."""
        self._scope, self._builder, self._team, self._lower = scope, scope.builder, team, lower
        self._loop, self._pipeline, self._layout = loop, layout.pipelines[loop.index], layout
        self._scalar = Vectoriser(scope)
        self._count = Poly.of(self._scalar.mapped(loop.count))
        self._products = find(loop.body, TileProduct)

    def lower(self) -> None:
        builder, tiles, first = self._builder, self._pipeline.tiles, self._products[0]
        multiplier = None
        if self._pipeline.only_multiplies:
            totals, rank = self._layout.products[first], self._team.rank
            multiplier = multiplier_for(self._scope, self._products, totals, rank)
            multiplier.stagger()
        stages, lag = self._layout.tiles[tiles[0]].stages, self._pipeline.lag
        ahead = stages - 1 - lag
        self._divide_early()
        with builder.loop(ahead) as trip:
            builder.emit(AwaitCopies(ahead))
            self._fill(Poly.of(trip), stage=Poly.of(trip))
        used, filled = (RingPosition(builder, stages, start) for start in (0, ahead))
        with builder.loop(self._count, "step") as trip, self._team.repeating():
            builder.emit(AwaitCopies(ahead - 1))
            if first.unit == "wgmma":
                builder.emit(FenceShared())
            self._team.barrier()
            # Products start first. Other work may wait for loads, and so follows the copies.
            if multiplier:
                self._multiply(multiplier, used.advance())
                self._fill(Poly.of(trip) + ahead, filled.advance())
                multiplier.end_trip(lag)
            else:
                self._fill(Poly.of(trip) + ahead, filled.advance())
                self._work(Poly.of(trip), used.advance())
        if multiplier:
            multiplier.finish()
        select_stage(self._scope, tiles, ZERO)

    def _divide_early(self) -> None:
        self._scalar.bind([self._loop.index], [ZERO])
        self._scalar.inline(op for op in self._pipeline.ahead if isinstance(op, Compute))
        for op in find(self._pipeline.ahead, TileGather):
            divide_early(self._scope, op, self._layout.loops[op], self._team.rank)

    def _multiply(self, multiplier: Multiplier, stage: Poly) -> None:
        select_stage(self._scope, self._pipeline.tiles, stage)
        if self._layout.loses_threads:
            self._team.leave_together()
        multiplier.multiply()

    def _work(self, trip: Poly, stage: Poly) -> None:
        select_stage(self._scope, self._pipeline.tiles, stage)
        self._scalar.bind([self._loop.index], [trip])
        for op in self._loop.body:
            if isinstance(op, Compute) or op not in self._pipeline.ahead:
                self._lower(op)

    def _fill(self, trip: Poly, stage: Poly) -> None:
        def fill() -> None:
            select_stage(self._scope, self._pipeline.tiles, stage)
            self._scalar.bind([self._loop.index], [trip])
            for op in self._pipeline.ahead:
                if isinstance(op, TileMove):
                    start_copy(self._scope, op, self._layout.loops[op], self._team.rank)
                else:
                    self._lower(op)

        self._builder.branch(self._builder.relate(Opcode.LT, trip, self._count), fill)
