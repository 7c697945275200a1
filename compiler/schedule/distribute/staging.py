"""A change of layout through a tile, when a load runs along another axis than the lanes do.

Each group reads a square along the load's own axis into a tile, and then runs the body with the
tile in the load's place. Both sides of a transposition then move whole cache lines.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.extents import clipped
from klc.compiler.schedule.loops import is_pinned
from klc.compiler.schedule.ops import WIDEST_SQUARE, Grid, LaneLoop, TileTranspose, new_lane_loop
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Check, Forall, Index, Load, Op, Opcode, Store
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, defined_in
from klc.lang.ir.values import Buffer, Cell, Value, constant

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

    def runs_along(op: Load, index: Value) -> bool:
        """By elements, or by records such as pixels."""
        is_near = partial(geometry.is_near, op, elements=policy.shuffled_stride)
        return geometry.is_adjacent(op, index) or (is_near(index) and not is_near(loop.indices[-1]))

    for axis, index in enumerate(loop.indices[:-1]):
        loads = [op for op in scattered if runs_along(op, index)][: policy.staged_loads]
        sides = loop.extents[axis], loop.extents[-1]
        pays = bool(loads) and not (
            any(at_most(side, policy.short_loop) for side in sides)
            or at_most(product(sides), policy.small_transposition)
        )
        if loads and context.choose("stage", loop.span, SWITCH, pays):
            for load in loads:
                context.note(load.access.span, "read through a tile, to change its layout")
            size = max(sum(load.buffer.elem.size for load in loads), 2 * loads[0].buffer.elem.size)
            largest = max(side for side in _SIDES if side * side * size <= policy.staged_bytes)
            side = context.choose("stage_side", loop.span, _SIDES, largest)
            stager = _Stager(loop, axis, loads, side)
            if not context.target.is_gpu and context.choose("squares", loop.span, SWITCH, True):
                return stager.grid(stager.turn_in_registers)
            return stager.grid(stager.read_across)
    return None


class _Stager:
    def __init__(self, loop: Forall, axis: int, loads: list[Load], side: int) -> None:
        self._loop, self._loads, self._side = loop, loads, side
        self._axes = axis, len(loop.indices) - 1
        self._builder = builder = Builder()
        self._extents = tuple(
            extent.ceil_div(side) if axis in self._axes else extent
            for axis, extent in enumerate(loop.extents)
        )
        self._indices = builder.indices(self._extents)
        self._corner = tuple(map(Poly.of, self._indices))

    def grid(self, write_square: Callable[[Index], None]) -> Grid:
        builder, loop, corner = self._builder, self._loop, self._corner
        write_square(
            tuple(clipped(builder, self._side, corner[a], loop.extents[a]) for a in self._axes)
        )
        return Grid(self._indices, self._extents, tuple(builder.ops), loop.span, label=loop.label)

    def read_across(self, sides: Index) -> None:
        """The tiles lie as their sources do."""
        builder, side = self._builder, self._side
        # The odd pitch puts the elements of a column in different banks and cache sets.
        tiles = self._tiles(side + 1)

        def square(extents: Index) -> None:
            with new_lane_loop(builder, extents[::-1], self._loop.span) as (j, i):
                copier = self._copier(Poly.of(i), Poly.of(j))
                for load, tile in tiles.items():
                    value = copier.evaluate((load,), load.result)
                    builder.emit(Store(tile, (Poly.of(j), Poly.of(i)), value, load.access))
            self._run_body(tiles, extents, is_turned=False)

        is_whole = builder.all_of(*(builder.relate(Opcode.EQ, each, side) for each in sides))
        builder.branch(is_whole, lambda: square((Poly.of(side),) * 2), lambda: square(sides))

    def turn_in_registers(self, sides: Index) -> None:
        """The tiles lie as the body wants them."""
        builder, tiles, (rows, columns) = self._builder, self._tiles(self._side), sides
        extents = columns.ceil_div(WIDEST_SQUARE) * WIDEST_SQUARE, rows
        for load, tile in tiles.items():
            with new_lane_loop(builder, extents, self._loop.span, kind=TileTranspose) as (j, i):
                cell = builder.declare(constant(tile.elem, 0))
                is_inside = builder.relate(Opcode.LT, Poly.of(j), columns)
                builder.branch(is_inside, partial(self._read, cell, load, Poly.of(i), Poly.of(j)))
                builder.emit(Store(tile, (Poly.of(i), Poly.of(j)), builder.get(cell), load.access))
        self._run_body(tiles, sides, is_turned=True)

    def _read(self, cell: Cell, load: Load, *inside: Poly) -> None:
        self._builder.set(cell, self._copier(*inside).evaluate((load,), load.result))

    def _tiles(self, pitch: int) -> dict[Load, Buffer]:
        shape = Poly.of(self._side), Poly.of(pitch)
        return {
            op: allocate(self._builder, op.buffer.name, op.buffer.elem, shape, op.access.span)
            for op in self._loads
        }

    def _run_body(self, tiles: dict[Load, Buffer], extents: Index, is_turned: bool) -> None:
        with new_lane_loop(self._builder, extents, self._loop.span) as indices:
            inside = tuple(map(Poly.of, indices))

            def staged(op: Op) -> Op:
                if isinstance(op, Load) and op in tiles:
                    return replace(op, buffer=tiles[op], index=inside[:: 1 if is_turned else -1])
                return op

            self._copier(*inside).inline(map(staged, self._loop.body))

    def _copier(self, *inside: Poly) -> Rewriter:
        position = list(self._corner)
        for axis, offset in zip(self._axes, inside, strict=True):
            position[axis] = position[axis] * self._side + offset
        copier = Rewriter(self._builder)
        copier.bind(self._loop.indices, position)
        return copier
