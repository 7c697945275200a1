"""The operations that scheduling adds to tensor IR.

Once a kernel is distributed, each `Forall` in it is a `Grid`, a `LaneLoop` or a `RowLoop`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from klc.compiler.lane.matrices import FRAGMENT_ROWS, MATRIX_INSTRUCTIONS, ROW_THREADS, UNIT_BYTES
from klc.compiler.schedule.assumptions import Assumptions
from klc.compiler.schedule.extents import powers_of_two, round_up_to_power_of_two
from klc.lang.elements import Elem
from klc.lang.ir.builder import EVERY_CELL, Builder
from klc.lang.ir.ops import Effect, Forall, Index, Op
from klc.lang.ir.poly import ZERO, Poly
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
class TileMove(LaneLoop):
    """Fills a tile with memory as it is, which need not pass through any thread."""


@dataclass(frozen=True, eq=False)
class TileCopy(TileMove):
    """Fills a tile of two axes with whole units of aligned memory, and with zeros past `extents`.

    Those reach to the end of the source, and iterations beyond the tile are left out. Its body
    only works out an address, loads, and stores at the loop's own indices.
    """


@dataclass(frozen=True, eq=False)
class TileGather(TileMove):
    """Fills a tile of two axes with whole units of aligned memory, each from a place of its own.

    Its body stores at the loop's own indices what its last load gave, or zero if it skipped that.
    Nothing but the load's last subscript tells the elements of one unit apart.
    """


@dataclass(frozen=True, eq=False)
class TileTranspose(LaneLoop):
    """On a CPU, fills a tile of two axes at the loop's own indices, but the other way round.

    Its rows and the tile's axes are whole vectors. Past its last extent the tile gets any values.
    """


WIDEST_SQUARE = 16
"""The most lanes in those vectors. A square of more would not fit the registers."""


@dataclass(frozen=True, eq=False)
class RowLoop(Forall):
    """Gives each row of a GPU's products to the few threads that hold that row's totals.

    It has one axis. They run its body as a group would, and the lane loops there have one axis.
    """


ProductUnit = Literal["fma", "mma", "wgmma"]
"""What multiplies: each thread or SIMD lane, a warp's tensor cores, or a warpgroup's."""
LEAST_STAGES: dict[ProductUnit, int] = {"fma": 2, "mma": 2, "wgmma": 3}
"""Copies of each operand on a GPU: one to fill, one to multiply, and one still being multiplied."""


LONGEST_SIDE = 256
"""Of a tile of totals."""


def tile_side(extent: int) -> int:
    """What a GPU pads a side of a product's tile to."""
    return max(round_up_to_power_of_two(extent), FRAGMENT_ROWS)


def padded_bound(extent: Poly, assumptions: Assumptions) -> int | None:
    """The side of a tile that is sure to hold `extent`. If it is exactly that, a guard says so."""
    sides = powers_of_two(FRAGMENT_ROWS, LONGEST_SIDE)
    bound = assumptions.bound(extent, [n for side in sides for n in (side - 1, side)])
    return None if bound is None else tile_side(bound)


def side_bound(extent: Poly, assumptions: Assumptions) -> int | None:
    """The same for rows or columns, whose loops are sized by `Facts.interval`.

    That does not follow a guard on a sum or a product, or on the count of a loop around `extent`.
    """
    side = padded_bound(extent, assumptions)
    return side if side and assumptions.facts.interval(extent)[1] <= side else None


def must_promote(unit: ProductUnit, operand: Elem, is_fast: bool) -> bool:
    """Whether the unit's own totals drop low bits, and so must be added into exact ones at once."""
    return unit != "fma" and MATRIX_INSTRUCTIONS[operand].drops_low_bits and not is_fast


@dataclass(frozen=True, eq=False)
class TileProduct(Op):
    """`totals += left @ right`, by the whole group, on tiles of constant shape.

    A loop of its own fills each operand, and only products read it. On a CPU any tile may be
    the left one.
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
    adds: bool = True
    """If false, it overwrites the totals."""
    runs_on: bool = False
    """If true, it only starts here, and ends at an `AwaitProduct`."""
    is_fast: bool = False
    """Whether its totals may drop low bits."""
    top: Poly = ZERO
    """On a CPU, the row of the totals that goes with the left operand's first."""

    effect = Effect(reads=True, writes=True)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Its tiles' rows, columns and depth."""
        extents = *self.totals.shape, self.left.shape[self.depth_axes[0]]
        rows, columns, depth = (extent.constant or 0 for extent in extents)
        return rows, columns, depth

    @property
    def sides(self) -> tuple[Buffer, Buffer]:
        return self.left, self.right

    @property
    def promotes(self) -> bool:
        return must_promote(self.unit, self.left.elem, self.is_fast)

    @property
    def takes_right_in_registers(self) -> bool:
        """Whether it could: no two warps need the same columns, and a thread can take its words of
        both operands in any order of the depth."""
        is_own = self.unit == "mma" and self.patch[0] == self.shape[0] and self.left.elem.size < 8
        has_units = self.shape[2] * self.left.elem.size >= ROW_THREADS * UNIT_BYTES
        return is_own and has_units and self.depth_axes == (1, 1)

    @property
    def takes_left_in_registers(self) -> bool:
        """Whether it could: tensor cores want 16-bit operands just as they leave their totals."""
        return self.unit != "fma" and self.left.elem.size == 2 and self.depth_axes[0] == 1


@dataclass(frozen=True, eq=False)
class AwaitProduct(Op):
    """Ends the oldest product that is running on, which has these tiles."""

    totals: Buffer
    left: Buffer
    right: Buffer

    effect = Effect(reads=True, writes=True)


@dataclass(frozen=True, eq=False)
class ReleaseTile(Op):
    """No later product needs what the copy engine last put in `tile`."""

    tile: Buffer

    effect = Effect(communicates=True)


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
