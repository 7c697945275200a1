"""Splits the reduced axis when lanes lie along a kept one, as in a sum down columns."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.abi.targets import PerDevice
from klc.compiler.schedule.assumptions import powers_of_two
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.distribute.mapping import with_lane_axis_last
from klc.compiler.schedule.distribute.partials import Partials
from klc.compiler.schedule.extents import clipped, count_of, greater, lesser
from klc.compiler.schedule.loops import is_ordered, is_pinned, reductions, touches
from klc.lang.analysis.effects import acts_beyond_cells
from klc.lang.ir.ops import (
    Access,
    AccumulateAt,
    Block,
    Compute,
    Declare,
    Forall,
    Load,
    Prefix,
)
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, defined_in, walk

_SHORT = 64
"""A reduction this short is never split."""
_BUSY_LANES = PerDevice(cpu=1 << 12, gpu=1 << 19)
"""How many lanes keep a CPU or a GPU busy."""
_SHORTEST_PIECE = 16
_LONGEST_PRODUCT = 8192
"""A product adds its bands of rows in order, which is accurate enough up to this length."""
_CPU_ROWS = 8
"""How many rows a CPU reads side by side: few enough streams for its prefetcher."""


def split_columns(loop: Forall, context: Context) -> Block | None:
    """Loops that do the work of `loop` with more lanes or better locality, if it needs that."""
    at = next((at for at, op in enumerate(loop.body) if isinstance(op, Forall)), None)
    if at is None or is_pinned(loop) or is_ordered(loop):
        return None
    loop = with_lane_axis_last(loop, context)
    splitter = _Splitter(loop, at)
    assumptions = context.assumptions
    if not splitter.is_possible() or assumptions.at_most(splitter.length, _SHORT):
        return None
    if not context.target.is_gpu and splitter.has_long_rows(context):
        if splitter.reads_once(context):
            return splitter.by_rows()
        if len(loop.indices) > 1 and assumptions.bound(splitter.length, [_LONGEST_PRODUCT]):
            row = replace(loop, indices=loop.indices[-1:], extents=loop.extents[-1:])
            body = _Splitter(row, at).by_rows()
            return (replace(loop, indices=loop.indices[:-1], extents=loop.extents[:-1], body=body),)
    busy, lanes = _BUSY_LANES.on(context.target), product(loop.extents)
    if assumptions.exceeds(lanes, busy // 2):
        return None
    size = assumptions.magnitude(lanes, powers_of_two(4, busy))
    return splitter.in_pieces(busy // size if size else _SHORT, context.target.is_gpu)


class _Splitter(Rewriter):
    """Takes apart `for each kept index { before; reduction; after }`."""

    def __init__(self, loop: Forall, at: int) -> None:
        super().__init__()
        reduction = loop.body[at]
        assert isinstance(reduction, Forall)
        self._loop, self._reduction = loop, reduction
        self._before, self._after = loop.body[:at], loop.body[at + 1 :]
        self.length = reduction.extents[0]

    def is_possible(self) -> bool:
        local = {*self._loop.indices, *defined_in(self._before)}
        declared = {op.cell for op in self._before if isinstance(op, Declare)}
        targets = reductions(self._reduction)
        return (
            len(targets) == 1
            and declared.issuperset(*targets)
            and local.isdisjoint(self.length.values())
            and all(isinstance(op, Compute | Declare | Load) for op in self._before)
            and not contains(self._reduction.body, Prefix)
            and not any(map(acts_beyond_cells, walk(self._reduction.body)))
        )

    def has_long_rows(self, context: Context) -> bool:
        """Whether each step of the reduction moves to another long row of some input."""
        [operator] = reductions(self._reduction).values()
        return (
            len(operator.elems) == 1
            and operator.commutative
            and context.assumptions.exceeds(self._loop.extents[-1], _SHORT)
            and any(
                context.geometry.is_adjacent(access, self._loop.indices[-1])
                and context.geometry.step(access, self._reduction.indices[0]) != 0
                for access in touches(self._reduction.body)
            )
        )

    def reads_once(self, context: Context) -> bool:
        """Whether it streams through its input, rather than reuse it as a product does."""
        return any(
            all(context.geometry.step(access, index) != 0 for index in self._loop.indices)
            for access in touches(self._reduction.body)
        )

    def in_pieces(self, most: int, interleave: bool) -> Block:
        """Each lane reduces one piece. Interleaved pieces let a GPU read whole rows."""
        builder, loop = self.builder, self._loop
        [(cells, operator)] = reductions(self._reduction).items()
        length = count_of(builder, (self.length,))
        wanted = greater(builder, length // _SHORTEST_PIECE, 1)
        pieces = lesser(builder, wanted, most)
        partials = Partials(builder, operator, (pieces, *loop.extents), loop.span)
        with self.like(loop, (pieces, *loop.extents)) as indices:
            piece = Poly.of(indices[0])
            self.bind(loop.indices, indices[1:])
            self.inline(self._before)
            partials.start(self, cells)
            if interleave and operator.commutative:
                self._reduce((length - piece).ceil_div(pieces), piece, pieces)
            else:
                each = length.ceil_div(pieces)
                self._reduce(clipped(builder, each, piece, length), piece * each)
            partials.store(tuple(map(Poly.of, indices)), map(builder.get, self.mapped(cells)))
        with self.like(loop, loop.extents) as indices:
            self.bind(loop.indices, indices)
            self.inline(self._before)
            with builder.forall((pieces,), self._reduction.span) as inner:
                partials.fold_into(self.mapped(cells), tuple(map(Poly.of, inner + indices)))
            self.inline(self._after)
        return tuple(builder.ops)

    def by_rows(self) -> Block:
        """A few rows at a time are added into a whole tensor, which stays in cache."""
        builder, loop, access = self.builder, self._loop, Access(self._loop.span)
        [([cell], operator)] = reductions(self._reduction).items()
        totals = Partials(builder, operator, loop.extents, loop.span)
        with builder.forall(loop.extents, loop.span, label=loop.label) as indices:
            totals.store(tuple(map(Poly.of, indices)), operator.identity)
        bands = (self.length.ceil_div(_CPU_ROWS),)
        with builder.forall(bands, loop.span, construct="parallel", label=loop.label) as (band,):
            rows = clipped(builder, _CPU_ROWS, Poly.of(band), self.length)
            with builder.forall(loop.extents, loop.span) as indices:
                self.bind(loop.indices, indices)
                self.inline(self._before)
                totals.start(self, (cell,))
                self._reduce(rows, Poly.of(band) * _CPU_ROWS)
                index, value = tuple(map(Poly.of, indices)), builder.get(self.mapped(cell))
                builder.emit(AccumulateAt(operator, totals.buffers[0], index, value, access))
        with self.like(loop, loop.extents) as indices:
            self.bind(loop.indices, indices)
            self.inline(self._before)
            totals.fold_into(self.mapped((cell,)), tuple(map(Poly.of, indices)))
            self.inline(self._after)
        return tuple(builder.ops)

    def _reduce(self, count: Poly, first: Poly, step: Poly | int = 1) -> None:
        reduction = self._reduction
        with self.like(reduction, (count, *self.mapped(reduction.extents[1:]))) as indices:
            self.bind(reduction.indices, [first + Poly.of(indices[0]) * step, *indices[1:]])
            self.inline(reduction.body)
