"""Products by a GPU's multiply-adds."""

from __future__ import annotations

from contextlib import nullcontext

from klc.compiler.lane.matrices import UNIT_BYTES
from klc.compiler.schedule.layout.linear import COLUMN, ROW
from klc.compiler.schedule.lower.products.arithmetic import multiply_add
from klc.compiler.schedule.lower.products.multiplier import Multiplier
from klc.compiler.schedule.lower.vectors import pack, take
from klc.compiler.schedule.ops import TileProduct
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.values import Value

_STRAIGHT_BYTES = 64
"""Multiply-adds go through this much of the depth without a loop."""


class ThreadMultiplier(Multiplier):
    """Each thread multiplies for itself, reading its operands a unit at a time."""

    def start(self) -> None:
        self._sums = {
            place: self.builder.declare(self.read_totals(*place), lanes=self.layout.width)
            for place in self.places()
        }

    def multiply(self) -> None:
        for op in self.products:
            run = min(op.shape[2], _STRAIGHT_BYTES // op.left.elem.size)
            trips = op.shape[2] // run
            with self.builder.loop(trips) if trips > 1 else nullcontext(ZERO) as trip:
                for depth in range(run):
                    self._step(op, Poly.of(trip) * run, depth)

    def _step(self, op: TileProduct, start: Poly, depth: int) -> None:
        builder, lanes = self.builder, range(self.layout.width)
        rights = [
            pack(builder, [self._element(op, COLUMN, step, lane, start, depth) for lane in lanes])
            for step in range(self.steps)
        ]
        for turn in range(self.turns):
            left = self._element(op, ROW, turn, 0, start, depth)
            for step, right in enumerate(rights):
                cell = self._sums[op, turn, step]
                builder.set(cell, multiply_add(builder, left, right, builder.get(cell)))

    def finish(self, pending: int = 0) -> None:
        for place, cell in self._sums.items():
            self.write_totals(*place, self.builder.get(cell))

    def _element(
        self, op: TileProduct, side: int, number: int, lane: int, start: Poly, depth: int
    ) -> Value:
        """From the widest vector that holds it and only what this thread needs."""
        elem, position = op.left.elem, self.position(side, number, self.thread)
        lanes = UNIT_BYTES // elem.size
        if op.depth_axes[side]:
            position, lane = position + lane, depth % lanes
            depth -= lane
        else:
            lanes = min(lanes, self.layout.patch.run(side))
            lane = lane if side == COLUMN else number % lanes
            position -= lane if side == ROW else 0
        place = self.in_operand(op, side, position, start + depth, lanes * elem.size)
        vector = self.builder.remember((self, place, lanes), lambda: self.read(place, elem, lanes))
        return take(self.builder, vector, [lane])
