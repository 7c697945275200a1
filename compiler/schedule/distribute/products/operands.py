"""Fills the tiles that a product multiplies, from any lazy tensor. A plain view is copied."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.distribute.products.blocks import Blocking
from klc.compiler.schedule.distribute.products.views import OperandView, oriented
from klc.compiler.schedule.distribute.serialise import serialise
from klc.compiler.schedule.extents import lesser
from klc.compiler.schedule.ops import LaneLoop, TileCopy, new_lane_loop
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Index, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Value, constant
from klc.lang.source import Span


class OperandTile:
    def __init__(
        self,
        builder: Builder,
        view: OperandView,
        blocking: Blocking,
        span: Span,
        context: Scheduling,
    ) -> None:
        self.view, self._builder, self._span, self._context = view, builder, span, context
        side = blocking.rows if view.is_left else blocking.columns
        self._shape = Poly.of(side), Poly.of(blocking.depth)
        self._granule = blocking.patch[not view.is_left]
        name, shape = (
            "left" if view.is_left else "right",
            oriented(*self._shape, view.is_depth_last),
        )
        self.tile = allocate(builder, name, view.elem, shape, span)

    def fill(self, batch: Index, corner: tuple[Poly, Poly]) -> None:
        """Writes the loop that fills it, from `corner`: a position on the side, and a depth."""
        context, view = self._context, self.view
        rest = view.shape[0] - corner[0], view.shape[1] - corner[1]
        may_copy = context.target.is_gpu and view.is_copyable()
        if may_copy and context.choose("copy", self._span, SWITCH, True, regroups=False):
            self._copy(batch, corner, rest)
        else:
            self._compute(batch, corner, rest)

    def _copy(self, batch: Index, corner: Index, rest: tuple[Poly, Poly]) -> None:
        builder, view = self._builder, self.view
        extents = oriented(*rest, view.is_depth_last)
        with new_lane_loop(builder, extents, self._span, kind=TileCopy) as (row, column):
            along, down = oriented(Poly.of(row), Poly.of(column), view.is_depth_last)
            self._store(
                along, down, view.element(builder, batch, corner[0] + along, corner[1] + down)
            )

    def _compute(self, batch: Index, corner: Index, rest: Index) -> None:
        """A GPU multiplies the whole tile, and a CPU whole patches of the live depth."""
        builder, view, extents = self._builder, self.view, self._shape
        live = [lesser(builder, *pair) for pair in zip(self._shape, rest, strict=True)]
        if not self._context.target.is_gpu:
            extents = live[0].ceil_div(self._granule) * self._granule, live[1]
        order = view.reads_along_depth
        with new_lane_loop(builder, oriented(*extents, order), self._span) as (outer, inner):
            at = along, down = oriented(Poly.of(outer), Poly.of(inner), order)
            tests = (builder.relate(Opcode.IN_RANGE, *pair) for pair in zip(at, live, strict=True))
            cell = builder.declare(constant(view.elem, 0))

            def read() -> None:
                builder.set(cell, view.element(builder, batch, corner[0] + along, corner[1] + down))

            builder.branch(builder.all_of(*tests), read)
            self._store(along, down, builder.get(cell))
        loop = builder.ops.pop()
        assert isinstance(loop, LaneLoop)
        builder.emit(replace(loop, body=remove_dead_code(serialise(loop.body, self._context))))

    def _store(self, along: Poly, down: Poly, value: Value) -> None:
        index = oriented(along, down, self.view.is_depth_last)
        self._builder.emit(Store(self.tile, index, value, Access(self._span)))
