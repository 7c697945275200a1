"""Lowers group scope. Every thread of a group computes its scalars; only the first has effects."""

from __future__ import annotations

from klc.compiler.schedule.layout.barriers import Meet
from klc.compiler.schedule.layout.layouts import Layout, Spread
from klc.compiler.schedule.lower.lane_loops import LaneLoop
from klc.compiler.schedule.lower.team import Team
from klc.compiler.schedule.lower.tiles import Tiles
from klc.compiler.schedule.lower.vectorise import Vectoriser, Workplace
from klc.lang.ir.ops import Allocate, Atomic, Block, For, Forall, Load, Op, Print, Store, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import operands, walk
from klc.lang.ir.values import constant


class GroupLowering(Vectoriser):
    def __init__(
        self,
        place: Workplace,
        team: Team,
        layout: Layout,
        tiles: Tiles,
        numbers: tuple[Poly, Poly],
    ) -> None:
        """`numbers` tell this group from the others in its block, and from all that run with it."""
        super().__init__(place)
        self._place, self._team, self._layout, self._tiles = place, team, layout, tiles
        self._numbers = numbers

    def lower(self, body: Block) -> None:
        self._used = {value for op in walk(body) for value in operands(op)}
        self.inline(body)

    def visit(self, op: Op) -> None:
        match op:
            case Forall():
                spread = self._layout.spreads[op]
                self.context.note(op.span, _describe(spread, self._team.size))
                tiles = [t for t, held in self._layout.registers.items() if held is spread]
                tiles = [tile for tile in tiles if tile in self._place.storage]
                LaneLoop(self._place, self._team, op, spread, tiles).lower()
            case Allocate():
                shape = self.mapped(op.buffer.shape)
                storage, checks = self._tiles.place(self.builder, op.buffer, shape, *self._numbers)
                self._place.storage[op.buffer] = storage
                self.inline(checks)
            case Meet():
                self._team.meet()
            case Store() | Print():
                self._team.once(lambda: Vectoriser.visit(self, op))
            case Atomic():
                self._read_once(op)
            case Load() if op.access.unordered:
                self._read_once(op)
            case _:
                super().visit(op)

    def loop(self, op: For | While) -> None:
        with self._team.repeating():
            super().loop(op)

    def _read_once(self, op: Atomic | Load) -> None:
        """Threads that each read for themselves could see different values."""
        builder = self.builder
        seen = builder.declare(constant(op.result.elem, 0))

        def read() -> None:
            Vectoriser.visit(self, op)
            builder.set(seen, self.mapped(op.result))

        self._team.once(read)
        if op.result in self._used:
            self.replacements[op.result] = self._team.broadcast(builder.get(seen))


def _describe(spread: Spread, threads: int) -> str:
    parts = [f"width {spread.width}"]
    if threads > 1:
        parts.append(f"{threads} threads")
    if threads > spread.columns:
        parts.append(f"{threads // spread.columns} rows at once")
    if spread.steps is not None and spread.steps > 1:
        parts.append(f"{spread.steps} steps, unrolled")
    flags = {"interleaved": spread.interleaved, "peeled to alignment": spread.peel}
    flags["streaming stores"] = bool(spread.streamed)
    return ", ".join(parts + [name for name, is_on in flags.items() if is_on])
