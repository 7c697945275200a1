"""A change of layout through a tile, when a load runs along another axis than the lanes do.

Each group reads a square along the load's own axis into a tile, and then runs the body with the
tile in the load's place. Both sides of a transposition then move whole cache lines.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.extents import clipped
from klc.compiler.schedule.loops import is_pinned
from klc.compiler.schedule.ops import Grid, LaneLoop, new_lane_loop
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Check, Forall, Index, Load, Op, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, defined_in

_SIDES = (16, 32, 64)


def stage_crosswise_loads(loop: LaneLoop, context: Scheduling) -> Grid | None:
    """A grid that does the work of a lane loop, if it has loads that gain from a tile."""
    if is_pinned(loop) or contains(loop.body, Check):
        return None
    geometry, local = context.geometry, defined_in(loop.body)
    policy, at_most = context.policy, context.assumptions.at_most
    scattered = [
        op
        for op in loop.body
        if isinstance(op, Load)
        and op.buffer.is_read_only
        and local.isdisjoint(geometry.offset(op).values())
        and geometry.step(op, loop.indices[-1]) != 0
        and not geometry.is_adjacent(op, loop.indices[-1])
    ]
    for axis, index in enumerate(loop.indices[:-1]):
        loads = [op for op in scattered if geometry.is_adjacent(op, index)][: policy.staged_loads]
        sides = loop.extents[axis], loop.extents[-1]
        pays = bool(loads) and not any(at_most(side, policy.short_loop) for side in sides)
        if loads and context.choose("stage", loop.span, SWITCH, pays):
            for load in loads:
                context.note(load.access.span, "read through a tile, to change its layout")
            widest = max(load.buffer.elem.size for load in loads)
            largest = max(side for side in _SIDES if side * side * widest <= policy.staged_bytes)
            side = context.choose("stage_side", loop.span, _SIDES, largest)
            return _Stager(loop, axis, loads, side).grid()
    return None


class _Stager:
    def __init__(self, loop: Forall, axis: int, loads: list[Load], side: int) -> None:
        self._loop, self._loads, self._side = loop, loads, side
        self._axes = axis, len(loop.indices) - 1
        self._builder = Builder()

    def grid(self) -> Grid:
        builder, loop, side = self._builder, self._loop, self._side
        grid = tuple(
            extent.ceil_div(side) if axis in self._axes else extent
            for axis, extent in enumerate(loop.extents)
        )
        indices = builder.indices(grid)
        corner = tuple(map(Poly.of, indices))
        # The odd pitch puts the elements of a column in different banks and cache sets.
        shape = Poly.of(side), Poly.of(side + 1)
        tiles = {
            load: allocate(builder, load.buffer.name, load.buffer.elem, shape, load.access.span)
            for load in self._loads
        }
        sides = tuple(clipped(builder, side, corner[a], loop.extents[a]) for a in self._axes)

        def square(extents: Index) -> None:
            with new_lane_loop(builder, extents[::-1], loop.span) as (j, i):
                copier = self._copier(corner, Poly.of(i), Poly.of(j))
                for load, tile in tiles.items():
                    value = copier.evaluate((load,), load.result)
                    builder.emit(Store(tile, (Poly.of(j), Poly.of(i)), value, load.access))
            with new_lane_loop(builder, extents, loop.span) as (i, j):

                def staged(op: Op) -> Op:
                    if isinstance(op, Load) and op in tiles:
                        return replace(op, buffer=tiles[op], index=(Poly.of(j), Poly.of(i)))
                    return op

                self._copier(corner, Poly.of(i), Poly.of(j)).inline(map(staged, loop.body))

        is_whole = builder.all_of(*(builder.relate(Opcode.EQ, each, side) for each in sides))
        builder.branch(is_whole, lambda: square((Poly.of(side),) * 2), lambda: square(sides))
        return Grid(indices, grid, tuple(builder.ops), loop.span, label=loop.label)

    def _copier(self, corner: Index, *inside: Poly) -> Rewriter:
        position = list(corner)
        for axis, offset in zip(self._axes, inside, strict=True):
            position[axis] = corner[axis] * self._side + offset
        copier = Rewriter(self._builder)
        copier.bind(self._loop.indices, position)
        return copier
