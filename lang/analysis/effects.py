"""What a block does to the cells and buffers outside it."""

from __future__ import annotations

from dataclasses import dataclass

from klc.lang.ir.ops import (
    Accumulate,
    AccumulateAt,
    Allocate,
    Atomic,
    Block,
    Clear,
    Declare,
    For,
    Get,
    Load,
    Plane,
    Print,
    Set,
    Store,
)
from klc.lang.ir.traverse import walk
from klc.lang.ir.values import Buffer, Cell

State = Buffer | Cell


@dataclass(frozen=True)
class Effects:
    reads: frozenset[State]
    writes: frozenset[State]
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
    """Reads are those written in `block`, not those of the lazy tensors whose elements it takes."""
    reads: set[State] = set()
    writes: set[State] = set()
    own: set[State] = set()
    communicates = False
    for op in walk(block):
        match op:
            case Declare(cell=state) | Allocate(buffer=state):
                own.add(state)
            case Get(cell=state) | Load(buffer=state) | For(running=Cell() as state):
                reads.add(state)
            case Set(cell=state) | Store(buffer=state) | Clear(buffer=state):
                writes.add(state)
            case Atomic() | AccumulateAt():
                reads.add(op.buffer)
                writes.add(op.buffer)
            case Accumulate():
                reads.update(op.cells)
                writes.update(op.cells)
            case Plane() | Print():
                communicates = True
    return Effects(frozenset(reads - own), frozenset(writes - own), communicates)
