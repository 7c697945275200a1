"""Lowers a row loop. In each turn, a thread and its neighbours run the body for one row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from klc.compiler.lane.matrices import ROW_THREADS
from klc.compiler.lane.ops import Opaque
from klc.compiler.schedule.extents import low_part
from klc.compiler.schedule.layout.layouts import GridLayout
from klc.compiler.schedule.layout.linear import ROW
from klc.compiler.schedule.lower.positions import thread_position, vector_position
from klc.compiler.schedule.lower.team import Team
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.ops import LaneLoop, RowLoop
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Op, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.values import TRUE, Value


def lower_rows(
    scope: GroupScope,
    team: Team,
    loop: RowLoop,
    grid: GridLayout,
    lower: Callable[[Team, Op], None],
) -> None:
    """`lower` lowers an operation as if some threads were the whole group."""
    builder, scalar, layout = scope.builder, Vectoriser(scope), grid.rows[loop]
    whole, turns = {tile: scope.storage[tile] for tile in layout.held}, layout.vectors(ROW)

    def take_row(rank: Poly, is_in_every_warp: bool) -> None:
        for op in loop.body:
            lower(team.part(ROW_THREADS, rank, is_in_every_warp and isinstance(op, LaneLoop)), op)

    rank = _afresh(builder, team)
    for turn in range(turns):
        for tile, storage in whole.items():
            origin = Poly.of(turn * (grid.tiles[tile].size or 0) // turns)
            scope.storage[tile] = replace(storage, strides=(ZERO,) * len(tile.shape), origin=origin)
        row = thread_position(builder, layout, ROW, rank)
        row += vector_position(builder, layout, ROW, Poly.of(turn))
        scalar.bind(loop.indices, [row])
        exists = builder.relate(Opcode.LT, row, scalar.mapped(loop.extents[0]))
        builder.branch(exists, partial(take_row, rank, exists is TRUE))
    scope.storage.update(whole)


def _afresh(builder: Builder, team: Team) -> Poly:
    """The thread's rank. LLVM would keep each of its elements' places through a loop around."""
    builder.emit(Opaque(rank := Value(Elem.I32), builder.cast(builder.index(team.rank), Elem.I32)))
    return low_part(builder, Poly.of(builder.cast(rank, Elem.I64)), team.size)
