"""The operations that scheduling adds to tensor IR.

Once a kernel is distributed, each `Forall` in it is a `Grid` or a `LaneLoop`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from klc.lang.ir.builder import EVERY_CELL, Builder
from klc.lang.ir.ops import Effect, Forall, Index, Op
from klc.lang.ir.values import Buffer, Value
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
    longest: Value | None = None
    """If it was measured, the longest extent that data gives a tile of several axes."""


@dataclass(frozen=True, eq=False)
class LaneLoop(Forall):
    """Gives each iteration to a lane of the enclosing group. Its body holds no `Forall`.

    Neighbours on its last axis share a vector. If `simd` is set, so many go to one thread.
    """


@dataclass(frozen=True, eq=False)
class TileCopy(LaneLoop):
    """Fills a tile of two axes with whole units of aligned memory, and with zeros past `extents`.

    Those reach to the end of the source, and iterations beyond the tile are left out. Its body
    only works out an address, loads, and stores at the loop's own indices.
    """


ProductUnit = Literal["fma", "mma", "wgmma"]
"""What multiplies: each thread or SIMD lane, a warp's tensor cores, or a warpgroup's."""
LEAST_STAGES: dict[ProductUnit, int] = {"fma": 2, "mma": 2, "wgmma": 3}
"""Copies of each operand on a GPU: one to fill, one to multiply, and one still being multiplied."""


@dataclass(frozen=True, eq=False)
class TileProduct(Op):
    """`totals += left @ right`, by the whole group, on tiles of constant shape.

    It stands directly in a `For` that first fills its operands, which nothing else reads.
    """

    totals: Buffer
    left: Buffer
    right: Buffer
    depth_axes: tuple[int, int]
    """The axis of each operand that is summed over."""
    rest: Index
    """The rows, columns and depth from the tiles' corner to the whole product's end.

    Totals beyond those mean nothing. On a GPU the operands are zero past that depth.
    """
    unit: ProductUnit
    patch: tuple[int, int]
    """The rows and columns of totals that one `unit` holds in registers."""

    effect = Effect(reads=True, writes=True)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Its tiles' rows, columns and depth."""
        extents = *self.totals.shape, self.left.shape[self.depth_axes[0]]
        rows, columns, depth = (extent.constant or 0 for extent in extents)
        return rows, columns, depth


@dataclass(frozen=True, eq=False)
class GroupBarrier(Op):
    """All that the group's threads did before is visible to all of them after."""

    effect = Effect(communicates=True)


@contextmanager
def new_lane_loop(
    builder: Builder,
    extents: Index,
    span: Span,
    simd: int | None = None,
    kind: type[LaneLoop] = LaneLoop,
) -> Iterator[tuple[Value, ...]]:
    """A `LaneLoop`. Gives its indices. With no axes, the body is simply written in place."""
    if not extents:
        yield ()
        return
    with builder.block(EVERY_CELL) as body:
        indices = builder.indices(extents)
        yield indices
    builder.emit(kind(indices, extents, tuple(body), span, simd=simd))
