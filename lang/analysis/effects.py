"""What a block does to the cells and buffers outside it."""

from __future__ import annotations

from dataclasses import dataclass

from klc.lang.ir.ops import PURE, Block, Op
from klc.lang.ir.traverse import state, walk
from klc.lang.ir.values import Buffer, Cell, Lazy

State = Buffer | Cell


@dataclass(frozen=True)
class Effects:
    """What a block reads and writes of the cells and buffers that it does not declare."""

    reads: frozenset[State]
    writes: frozenset[State]
    """Or reads atomically, which must keep its place as a write does."""
    communicates: bool
    """It prints, or synchronises a plane."""

    @property
    def is_pure(self) -> bool:
        return not (self.writes or self.communicates)

    def commutes_with(self, other: Effects) -> bool:
        """Whether the two blocks may run in either order."""
        return not (
            (self.communicates and other.communicates)
            or self.writes & (other.reads | other.writes)
            or other.writes & self.reads
        )


def effects(block: Block) -> Effects:
    """The sum of its operations' effects. Taking an element of a lazy tensor has none."""
    reads: set[State] = set()
    writes: set[State] = set()
    own: set[State] = set()
    communicates = False
    for op in walk(block):
        effect = op.effect
        if effect is PURE:
            continue
        named = [each for each in state(op) if not isinstance(each, Lazy)]
        if effect.declares:
            own.update(named)
        if effect.reads:
            reads.update(named)
        if effect.writes or effect.is_atomic:
            writes.update(named)
        communicates |= effect.communicates
    return Effects(frozenset(reads - own), frozenset(writes - own), communicates)


def acts_beyond_cells(op: Op) -> bool:
    """Whether `op` itself changes memory or communicates."""
    effect = op.effect
    changes_memory = effect.writes and not any(isinstance(each, Cell) for each in state(op))
    return changes_memory or effect.is_atomic or effect.communicates
