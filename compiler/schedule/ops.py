"""The operations that scheduling adds to tensor IR.

Once a kernel is distributed, each `Forall` in it is a `Grid` or a `LaneLoop`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from klc.lang.ir.builder import EVERY_CELL, Builder
from klc.lang.ir.ops import Effect, Forall, Index, Op
from klc.lang.ir.values import Value
from klc.lang.source import Span

MERGEABLE = ("add", "and", "or", "xor", "min", "max")
"""The atomic updates that are an opcode's, and so can be regrouped or made plain."""


@dataclass(frozen=True, eq=False)
class Grid(Forall):
    """A launch, which gives each iteration to a group of threads.

    It stands in device scope, and mentions no cell from outside it.
    """

    looks_back: bool = False
    """An iteration may wait for an earlier one, so they must start in order."""


@dataclass(frozen=True, eq=False)
class LaneLoop(Forall):
    """Gives each iteration to a lane of the enclosing group. Its body holds no `Forall`.

    Neighbours on its last axis share a vector. If `simd` is set, so many go to one thread.
    """


@dataclass(frozen=True, eq=False)
class GroupBarrier(Op):
    """All that the group's threads did before is visible to all of them after."""

    effect = Effect(communicates=True)


@contextmanager
def new_lane_loop(
    builder: Builder, extents: Index, span: Span, simd: int | None = None
) -> Iterator[tuple[Value, ...]]:
    """A `LaneLoop`. Gives its indices. With no axes, the body is simply written in place."""
    if not extents:
        yield ()
        return
    with builder.block(EVERY_CELL) as body:
        indices = builder.indices(extents)
        yield indices
    builder.emit(LaneLoop(indices, extents, tuple(body), span, simd=simd))
