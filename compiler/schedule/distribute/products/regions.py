"""Which totals of a blocked product each group makes."""

from __future__ import annotations

from typing import NamedTuple

from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.blocks import Blocking
from klc.compiler.schedule.distribute.products.nests import ProductNest
from klc.compiler.schedule.extents import banded, clipped, count_of, greater, lesser
from klc.compiler.schedule.loops import combines
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Index
from klc.lang.ir.poly import ONE, ZERO, Poly, unflatten


class BlockRegion(NamedTuple):
    batch: Index
    piece: Poly
    """Of the depth."""
    corner: Index
    live: Index
    """Its rows and columns. Its tiles may have more."""


class WholeBlocks:
    """A group takes a block."""

    def __init__(
        self,
        builder: Builder,
        nest: ProductNest,
        blocking: Blocking,
        pieces: Poly,
        context: Scheduling,
    ) -> None:
        self._builder, self._band = builder, context.policy.block_band
        self._sizes = blocking.rows, blocking.columns
        self._sides = [count_of(builder, nest.extents(axes)) for axes in (nest.rows, nest.columns)]
        self._down, self._across = map(Poly.ceil_div, self._sides, self._sizes)
        self.extents: Index = (*nest.extents(nest.batch), pieces, self._down * self._across)
        self.names = [*["batch"] * len(nest.batch), "piece", "block"]

    def numbered(self, number: Poly) -> BlockRegion:
        return self.region(unflatten(number, self.extents))

    def region(self, index: Index) -> BlockRegion:
        *batch, piece, block = index
        place = banded(self._builder, block, self._down, self._across, self._band)
        axes = [*zip(self._sizes, place, self._sides, strict=True)]
        corner = tuple(at * size for size, at, _ in axes)
        live = tuple(clipped(self._builder, *axis) for axis in axes)
        return BlockRegion(tuple(batch), ZERO if self.extents[-2] == 1 else piece, corner, live)


class TaperedBlocks:
    """The last blocks are cut into parts, so that a CPU's threads finish together.

    Large blocks pack their operands less often, but a slow thread holds up the rest for as long as
    its last task takes. The cuts change no bit of any total.
    """

    def __init__(
        self, builder: Builder, blocks: WholeBlocks, blocking: Blocking, context: Scheduling
    ) -> None:
        self._builder, self._blocks, self._patch = builder, blocks, blocking.patch
        self._parts = _parts(blocking, context)
        count = count_of(builder, blocks.extents)
        cut = lesser(builder, count, Poly.of(context.workers) - 1)
        self._whole = count - cut
        self.extents: Index = (self._whole + cut * self._parts[0] * self._parts[1],)
        self.names = ["task"]

    def region(self, index: Index) -> BlockRegion:
        builder, [task], parts = self._builder, index, self._parts
        past = greater(builder, task - self._whole, 0)
        is_cut = lesser(builder, greater(builder, task + 1 - self._whole, 0), 1)
        number = lesser(builder, task, self._whole) + past // (parts[0] * parts[1])
        block = self._blocks.numbered(greater(builder, number, 0))
        corner, live = [*block.corner], [*block.live]
        for axis, part in enumerate((past % parts[0], past // parts[0] % parts[1])):
            granule, shares = self._patch[axis], is_cut * (parts[axis] - 1) + 1
            size = greater(builder, live[axis].ceil_div(shares * granule), 0) * granule
            corner[axis] += part * size
            live[axis] = lesser(builder, live[axis], clipped(builder, size, part, live[axis]))
        return block._replace(corner=tuple(corner), live=tuple(live))


def regions_of(
    builder: Builder, nest: ProductNest, blocking: Blocking, pieces: Poly, context: Scheduling
) -> WholeBlocks | TaperedBlocks:
    blocks = WholeBlocks(builder, nest, blocking, pieces, context)
    # Each group leaves a partial result of a reduction, so threads may not decide the groups.
    if context.target.is_gpu or combines(nest.loop) or _parts(blocking, context) == (1, 1):
        return blocks
    tapers = context.choose("taper", nest.loop.span, SWITCH, pieces == ONE, regroups=False)
    return TaperedBlocks(builder, blocks, blocking, context) if tapers else blocks


def _parts(blocking: Blocking, context: Scheduling) -> tuple[int, int]:
    rows, columns = context.policy.least_part
    return 1 + (blocking.rows >= 2 * rows), 1 + (blocking.columns >= 2 * columns)
