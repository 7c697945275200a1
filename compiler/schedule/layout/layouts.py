"""What the layout stage decides, as data. Lowering reads this, and makes no choice of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from klc.compiler.abi.targets import Target
from klc.compiler.lane.ops import Note
from klc.compiler.schedule.choices import Choice, Option
from klc.compiler.schedule.geometry import Geometry
from klc.compiler.schedule.guards import Guards
from klc.compiler.schedule.layout.linear import LinearLayout, count_along
from klc.compiler.schedule.ops import Grid, LaneLoop, RowLoop, TileMove, TileProduct
from klc.compiler.schedule.seams import Seams
from klc.compiler.schedule.sliding import Sliding
from klc.lang.elements import Elem
from klc.lang.ir.ops import Block, Check, Index, KernelIR, Load, Op
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import contains
from klc.lang.ir.values import Buffer, Value

FIRST_ROW = Value(Elem.I64, "row")
"""Stands for the first of the rows that the copy engine moves."""


@dataclass(frozen=True)
class Peel:
    """Vectors start early, with the lanes before the row masked off, so that they are aligned."""

    start: Poly
    """The address or offset, in bytes, that the first iteration accesses."""
    size: int
    """Of an element there."""


@dataclass(frozen=True)
class LoopLayout:
    """How the iterations of a lane loop fall on the threads of its group.

    Copies of `patch` cover the loop. A thread takes its share one row at a time, in *turns*, and
    each row one vector at a time, in *steps*.
    """

    patch: LinearLayout
    width: int
    """The first so many registers of the patch form a vector. They lie evenly along a row."""
    turns: int | None = None
    steps: int | None = None
    """Enough of each for any call, if they run in a straight line."""
    unroll: int = 1
    """Otherwise, how many steps each trip of the loop takes."""
    peel: Peel | None = None
    held: tuple[Buffer, ...] = ()
    """Tiles of the loop's shape, of which each thread holds just the elements that it visits."""
    is_compensated: bool = False
    """Its float sums are long enough to need it."""
    always_masks: bool = False
    """A step that may be ragged has no second version without masks."""
    always_masks_terms: bool = False
    """The same for the first half of a scan's step, which computes its terms."""
    expects_shared_tests: bool = False
    """Its interior version is for rows that pass the range tests which all lanes share."""
    seams: Seams | None = None
    """Its interior version is for vectors that straddle none of these."""
    sliding: Sliding | None = None
    """And for those whose windows lie in their rows."""
    edge_width: int | None = None
    """If set, the version with masks loops over narrower vectors. The loop then carries nothing."""
    overreads: bool = False
    """It only fills a held tile, and so may read past its row while it stays in the tensor."""
    windowed: tuple[Buffer, ...] = ()
    """Packed, read-only tensors whose taps are picked from the aligned vectors that hold them."""
    streamed: tuple[Buffer, ...] = ()
    """Buffers whose stores bypass the caches."""
    prefetched: tuple[Load, ...] = ()
    """Loads that a later group or row will make, subscripted by this loop's index."""
    outputs: tuple[tuple[Buffer, EngineView], ...] = ()
    """Tiles that it fills, and where the copy engine then takes each warp's rows of them."""

    @property
    def lane_stride(self) -> int:
        """How far apart along the row the lanes of a vector lie."""
        return self.patch.registers[0].stride if self.width > 1 else 1

    def vectors(self, axis: int) -> int:
        """How many turns or steps a thread takes over one patch."""
        return count_along(axis, self.patch.registers[self.width.bit_length() - 1 :])


@dataclass(frozen=True)
class Lookahead:
    """The box of a tensor that the next strip will pack. A CPU asks for it while it multiplies."""

    load: Load
    indices: tuple[Value, ...]
    """Of the box's rows and of their elements, in the load's subscripts."""


@dataclass(frozen=True)
class Panels:
    """A tile of two axes is stored as strips of `width` columns, one whole strip after another."""

    width: int
    is_swizzled: bool = False
    """Each row's 16-byte units are permuted, so that a column of them falls in different banks."""


@dataclass(frozen=True)
class TileLayout:
    space: Literal["registers", "private", "shared", "staged", "scratch"]
    """Private memory is a CPU thread's stack, or a GPU thread's local memory. A staged tile is an
    operand of products, with `stages` copies in shared memory."""
    size: int | None = None
    """The bytes that a thread or a group needs. In scratch, only the call may tell."""
    lane_shape: tuple[int, ...] | None = None
    """For a tile that each lane has its own of, extents that hold it."""
    panels: Panels | None = None
    stages: int = 1


@dataclass(frozen=True)
class EngineView:
    """A tensor as the copy engine sees it, with its innermost axis first."""

    buffer: Buffer
    offset: Poly
    extents: Index
    strides: Index
    """In bytes, for all axes but the first. The host knows these, the extents and the offset."""
    corner: Index
    """Where a tile's row `FIRST_ROW` starts."""
    box: tuple[int, ...]
    """The rows that the engine moves at once, along the second axis and any that follow."""


@dataclass(frozen=True)
class Pipeline:
    """How a GPU runs a loop with products: it fills later trips' operands while it works."""

    tiles: tuple[Buffer, ...]
    ahead: Block
    """The part of the loop's body that fills them."""
    only_multiplies: bool
    """The rest is products, so their totals need not return to their tiles between trips."""
    lag: int = 0
    """How many trips' products may still be running when a trip ends."""


@dataclass(frozen=True)
class Tasks:
    """How a CPU runs a grid. A group is one thread, and a task runs consecutive groups."""

    groups: Poly
    """In a task."""
    ahead: Value | None = None
    """In prefetched subscripts: 1, or 0 if some other thread will run the next group."""
    ascending: bool = False
    """The tasks start in order. Otherwise each thread first takes a run of its own."""


@dataclass(frozen=True)
class Blocks:
    """How a GPU runs a grid."""

    threads: int
    """In a group."""
    cluster: int = 1
    """Blocks in a group."""
    groups: int = 1
    """In a block."""
    resident: int = 1
    """How many blocks should fit on a multiprocessor, given the registers that tiles take."""
    early_bytes: int = 0
    """How much each thread reads ahead of its arithmetic."""
    scratch_bytes: int | None = None
    """If set, groups take turns at their tiles in scratch, which fill no more than this."""
    producers: int = 0
    """Further threads, of which the first has the copy engine fetch operands. If they are a whole
    warpgroup, they hand most of their registers to the others."""
    turn: int = 0
    """If not 0, the blocks that are resident take all the groups, so many neighbours at a time."""
    alternates: bool = False
    """Its two warpgroups start their products in turn."""
    move_together: bool = False
    """The groups that share a warp all make the same exchanges, unless they have ended."""

    @property
    def block_threads(self) -> int:
        return self.threads // self.cluster * self.groups + self.producers

    @property
    def takes_turns(self) -> bool:
        return self.turn > 0 or self.scratch_bytes is not None


@dataclass(frozen=True)
class GridLayout:
    workers: Tasks | Blocks
    loops: Mapping[LaneLoop, LoopLayout]
    tiles: Mapping[Buffer, TileLayout]
    rows: Mapping[RowLoop, LoopLayout] = field(default_factory=dict)
    products: Mapping[TileProduct, LoopLayout] = field(default_factory=dict)
    """On a GPU, how each one's totals lie in registers."""
    pipelines: Mapping[Value, Pipeline] = field(default_factory=dict)
    """By the index of their loop."""
    views: Mapping[TileMove, EngineView] = field(default_factory=dict)
    """What each copy reads, if there are producers."""
    lookaheads: Mapping[TileProduct, Lookahead] = field(default_factory=dict)

    @cached_property
    def loses_threads(self) -> bool:
        """Whether some threads of a warp can fail, and the rest go on to its tensor cores."""
        uses_warps = any(op.unit == "mma" for op in self.products)
        return uses_warps and contains((*self.loops, *self.rows), Check)


@dataclass(frozen=True)
class Schedule:
    """A distributed kernel with its barriers, and all that was decided about it."""

    kernel: KernelIR
    target: Target
    geometry: Geometry
    guards: Guards
    workers: Value
    """How many threads the CPU has, or multiprocessors the GPU."""
    layouts: Mapping[Grid, GridLayout]
    polled: frozenset[Op]
    """The loops and grids that look at the failure record on each trip."""
    choices: Mapping[Choice, Option]
    notes: tuple[Note, ...]
