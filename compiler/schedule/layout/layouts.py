"""A layout: how the iterations of a grid and of its lane loops fall on threads and lanes.

The last axis of a lane loop is cut into steps. In each, `columns` threads take `width` iterations
apiece; a group's other threads take other rows. A CPU's group is a single thread.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from klc.lang.ir.ops import Forall, Load
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Value


@dataclass(frozen=True)
class Peel:
    """Vectors start early, with the lanes before the row masked off, so that they are aligned."""

    start: Poly
    """The address or offset, in bytes, that the first iteration touches."""
    size: int
    """Of an element there."""


@dataclass(frozen=True)
class Spread:
    width: int
    columns: int = 1
    steps: int | None = None
    """Enough steps for any row, if they are to be unrolled."""
    unroll: int = 1
    """Otherwise, how many steps each round of the loop takes."""
    interleaved: bool = False
    """A thread's iterations lie up to a warp apart, so that narrow accesses still coalesce."""
    peel: Peel | None = None
    streamed: frozenset[Buffer] = frozenset()
    """Buffers whose stores bypass the caches."""
    prefetched: tuple[Load, ...] = ()
    """Loads that the next group will make, subscripted by this loop's index."""


@dataclass(frozen=True)
class Layout:
    spreads: dict[Forall, Spread]
    threads: int = 1
    """In a group."""
    cluster: int = 1
    """Blocks in a group."""
    groups: int = 1
    """In a block."""
    registers: dict[Buffer, Spread] = field(default_factory=dict)
    """Tiles of which each thread holds just the elements that it visits."""
    resident: int = 1
    """How many blocks should fit on a multiprocessor, given the registers that tiles take."""
    ahead: Value | None = None
    """In prefetched subscripts: 1, or 0 if some other thread will run the next group."""

    @property
    def block_threads(self) -> int:
        return self.threads // self.cluster * self.groups
