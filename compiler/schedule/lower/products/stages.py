"""The ring of stages in shared memory, in which operands wait to be multiplied."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from klc.compiler.schedule.lower.vectorise import GroupScope
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Value, constant


class RingPosition:
    """A stage, and the parity of the number of times that the ring has been gone round."""

    def __init__(self, builder: Builder, stages: int, first: int = 0) -> None:
        self._builder, self._stages = builder, stages
        self._stage = builder.declare(constant(Elem.U32, first), "stage")
        self._parity = builder.declare(constant(Elem.I32, 0), "parity")

    @property
    def parity(self) -> Value:
        return self._builder.get(self._parity)

    def advance(self) -> Poly:
        """Gives the stage, and moves on to the next."""
        builder, stage = self._builder, self._builder.get(self._stage)
        wraps = builder.compute(Opcode.EQ, stage, constant(Elem.U32, self._stages - 1))
        following = builder.compute(Opcode.ADD, stage, constant(Elem.U32, 1))
        builder.set(self._stage, builder.select(wraps, constant(Elem.U32, 0), following))
        builder.set(
            self._parity, builder.compute(Opcode.XOR, self.parity, builder.cast(wraps, Elem.I32))
        )
        return Poly.of(builder.cast(stage, Elem.I64))


def select_stage(scope: GroupScope, tiles: Iterable[Buffer], stage: Poly) -> None:
    """Points the storage of each of `tiles` at one of its copies."""
    for tile in tiles:
        origin = scope.tiles.stage_origin(tile, stage)
        scope.storage[tile] = replace(scope.storage[tile], origin=origin)
