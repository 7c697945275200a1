"""Fills the tiles that a product multiplies, from any lazy tensor. A plain view is copied."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.interior import with_interior
from klc.compiler.schedule.distribute.products.blocks import Blocking
from klc.compiler.schedule.distribute.products.views import OperandView, oriented
from klc.compiler.schedule.distribute.row_walks import reading_ahead
from klc.compiler.schedule.distribute.serialise import serialise
from klc.compiler.schedule.extents import lesser
from klc.compiler.schedule.loops import replace_loops
from klc.compiler.schedule.ops import LaneLoop, TileCopy, TileGather, TileTranspose, new_lane_loop
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Block, Forall, Index, Load, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer, Role, Value, constant
from klc.lang.source import Span


class OperandTile:
    def __init__(
        self, view: OperandView, blocking: Blocking, span: Span, context: Scheduling
    ) -> None:
        self.view, self._span, self._context = view, span, context
        side = (blocking.strip or blocking.rows) if view.is_left else blocking.columns
        self._shape = Poly.of(side), Poly.of(blocking.depth)
        self._granule = blocking.patch[not view.is_left]
        name = "left" if view.is_left else "right"
        shape = oriented(*self._shape, view.is_depth_last)
        self.tile = Buffer(name, view.elem, shape, Role.LOCAL, span)
        """Whoever multiplies it allocates it."""
        may_copy = context.target.is_gpu and view.is_copyable()
        may_gather = context.target.is_gpu and not may_copy and view.is_gatherable()
        may_move = may_copy or may_gather
        moves = may_move and context.choose("copy", span, SWITCH, True, regroups=False)
        self._is_copied, self._is_gathered = may_copy and moves, may_gather and moves
        lanes = context.target.vector_bytes // view.elem.size
        self._is_turned = (
            not context.target.is_gpu
            and view.reads_along_depth
            and not view.is_depth_last
            and self._granule % lanes == blocking.depth % lanes == 0
            and context.choose("squares", span, SWITCH, True, regroups=False)
        )

    def fill(self, builder: Builder, batch: Index, corner: Index, most: Poly | None = None) -> None:
        """Writes the loop that fills it, from `corner`: a position on the side, and a depth.

        No more than `most` of the side is needed.
        """
        if self._is_copied:
            self._copy(builder, batch, corner)
        else:
            versions: Block = (self.computation(builder, batch, corner, most),)
            if self._context.target.is_gpu and not self._is_gathered:
                # With no test between a thread's rows, their loads can overlap.
                versions = with_interior(versions)
                if self.view.reads_along_depth:
                    versions = reading_ahead(versions, find(versions, Load))
            builder.splice(replace_loops(versions, lambda loop: (self.by_lanes(loop),)))

    def by_lanes(self, computation: Forall) -> LaneLoop:
        body = remove_dead_code(serialise(computation.body, self._context))
        kind = LaneLoop
        if self._is_gathered:
            kind = TileGather
        elif self._is_turned:
            kind = TileTranspose
        return kind(computation.indices, computation.extents, body, computation.span)

    def _copy(self, builder: Builder, batch: Index, corner: Index) -> None:
        view = self.view
        side, depth = view.ends(builder, batch, self._shape)
        extents = oriented(side - corner[0], depth - corner[1], view.is_depth_last)
        with new_lane_loop(builder, extents, self._span, kind=TileCopy) as (row, column):
            along, down = oriented(Poly.of(row), Poly.of(column), view.is_depth_last)
            value = view.copy(builder, batch, corner[0] + along, corner[1] + down)
            self._store(builder, along, down, value)

    def computation(
        self, builder: Builder, batch: Index, corner: Index, most: Poly | None = None
    ) -> Forall:
        """A loop that computes the tile. `builder` gets only what its extents need.

        A GPU multiplies the whole tile, and a CPU whole patches of the live depth.
        """
        view, extents = self.view, self._shape
        sizes = zip(self._shape, view.shape, corner, strict=True)
        live = [lesser(builder, size, whole - at) for size, whole, at in sizes]
        if self._context.target.is_gpu and self._has_whole_steps():
            live[1] = self._shape[1]
        if not self._context.target.is_gpu:
            live[0] = live[0] if most is None else most
            extents = live[0].ceil_div(self._granule) * self._granule, live[1]
        order = view.is_depth_last if self._is_gathered else view.reads_along_depth
        with builder.forall(oriented(*extents, order), self._span) as (outer, inner):
            at = along, down = oriented(Poly.of(outer), Poly.of(inner), order)
            tests = (builder.relate(Opcode.IN_RANGE, *pair) for pair in zip(at, live, strict=True))
            cell = builder.declare(constant(view.elem, 0))

            def read() -> None:
                builder.set(cell, view.element(builder, batch, corner[0] + along, corner[1] + down))

            builder.branch(builder.all_of(*tests), read)
            self._store(builder, along, down, builder.get(cell))
        loop = builder.ops.pop()
        assert isinstance(loop, Forall)
        return replace(loop, body=remove_dead_code(loop.body))

    def _has_whole_steps(self) -> bool:
        """Then only rows need a test, and all the lanes of a vector agree on it."""
        return self._context.assumptions.is_multiple(
            self.view.shape[1], self._shape[1].constant or 1
        )

    def _store(self, builder: Builder, along: Poly, down: Poly, value: Value) -> None:
        index = oriented(along, down, self.view.is_depth_last)
        builder.emit(Store(self.tile, index, value, Access(self._span)))
