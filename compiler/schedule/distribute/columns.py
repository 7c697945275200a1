"""Splits the reduced axis when lanes lie along a kept one, as in a sum down columns."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.mapping import with_lane_axis_last
from klc.compiler.schedule.distribute.partials import Partials
from klc.compiler.schedule.distribute.tensor_reductions import privatise_tensors
from klc.compiler.schedule.extents import clipped, count_of, greater, lesser, powers_of_two
from klc.compiler.schedule.loops import accesses_in, is_ordered, is_pinned, reductions
from klc.lang.analysis.effects import acts_beyond_cells, effects
from klc.lang.ir.ops import (
    Access,
    AccumulateAt,
    Block,
    Compute,
    Declare,
    Forall,
    Index,
    Load,
    Prefix,
    Store,
)
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, defined_in, walk
from klc.lang.ir.values import Cell

_LONGEST_BANDED_ROW = 8192
"""Each row of a product adds its bands in order, which is accurate enough up to this length."""

_Split = Literal["none", "pieces", "bands", "bands_per_row"]


def split_columns(loop: Forall, context: Scheduling) -> Block | None:
    """Loops that do the work of `loop` with more lanes or better locality, if it needs that."""
    at = next((at for at, op in enumerate(loop.body) if isinstance(op, Forall)), None)
    if at is None or is_pinned(loop) or is_ordered(loop):
        return None
    if not _ReductionSplitter(loop, at, context).is_possible():
        return None
    loop = with_lane_axis_last(loop, context)
    splitter = _ReductionSplitter(loop, at, context)
    match splitter.choose():
        case "none":
            return None
        case "pieces":
            return privatise_tensors(splitter.in_pieces(), context)
        case "bands":
            return privatise_tensors(splitter.in_bands(), context)
        case "bands_per_row":
            row = replace(loop, indices=loop.indices[-1:], extents=loop.extents[-1:])
            body = _ReductionSplitter(row, at, context).in_bands()
            rows = replace(loop, indices=loop.indices[:-1], extents=loop.extents[:-1], body=body)
            return privatise_tensors((rows,), context, may_drift=True)


class _ReductionSplitter(Rewriter):
    """Takes apart `for each kept index { before; reduction; after }`."""

    def __init__(self, loop: Forall, at: int, context: Scheduling) -> None:
        super().__init__()
        reduction = loop.body[at]
        assert isinstance(reduction, Forall)
        self._loop, self._reduction, self._context = loop, reduction, context
        self._before, self._after = loop.body[:at], loop.body[at + 1 :]
        self._length, self._targets = reduction.extents[0], reductions(reduction)
        self._commutes = all(each.commutative for each in self._targets.values())

    def is_possible(self) -> bool:
        local = {*self._loop.indices, *defined_in(self._before)}
        declared = {op.cell for op in self._before if isinstance(op, Declare)}
        reread = effects(self._before).reads
        others = (op for op in walk(self._reduction.body) if not isinstance(op, Store))
        return (
            bool(self._targets)
            and all(map(declared.issuperset, self._targets))
            and local.isdisjoint(self._length.values())
            and all(isinstance(op, Compute | Declare | Load) for op in self._before)
            and not contains(self._reduction.body, Prefix)
            and not any(map(acts_beyond_cells, others))
            and reread.isdisjoint(effects(self._reduction.body).writes)
        )

    def choose(self) -> _Split:
        assumptions, policy = self._context.assumptions, self._context.policy
        legal: list[_Split] = ["none", "pieces"]
        if self._commutes and all(len(cells) == 1 for cells in self._targets):
            legal.append("bands")
        default: _Split = "none"
        # Bands would read all of the input before any later pass down a column could start.
        is_reread = contains(self._after, Forall)
        short = policy.cached_column if is_reread and self._is_busy() else policy.short_column
        if not assumptions.at_most(self._length, short):
            if "bands" in legal and not self._context.target.is_gpu and self._has_long_rows():
                if self._reads_once():
                    default = "bands"
                elif self._has_few_rows() and assumptions.bound(
                    self._length, [_LONGEST_BANDED_ROW]
                ):
                    legal.append(default := "bands_per_row")
            if default == "none" and not self._is_busy():
                default = "pieces"
        return self._context.choose("split", self._loop.span, legal, default)

    def _is_busy(self) -> bool:
        context = self._context
        return context.assumptions.exceeds(
            product(self._loop.extents), context.policy.busy_lanes // 2
        )

    def _has_long_rows(self) -> bool:
        """Whether each step of the reduction moves to another long row of some input."""
        context = self._context
        is_long = context.assumptions.exceeds(self._loop.extents[-1], context.policy.short_column)
        return is_long and any(
            context.geometry.walks_down(access, self._loop.indices[-1], self._reduction.indices[0])
            for access in accesses_in(self._reduction.body)
        )

    def _has_few_rows(self) -> bool:
        """More would rather run side by side, and share what they load."""
        rows, few = self._loop.extents[:-1], self._context.policy.jammed_axis - 1
        return bool(rows) and self._context.assumptions.at_most(product(rows), few)

    def _reads_once(self) -> bool:
        """Whether it streams through its input, rather than reuse it as a product does."""
        return any(
            self._context.geometry.is_streamed(access, self._loop.indices)
            for access in accesses_in(self._reduction.body)
        )

    def _most_pieces(self) -> int:
        context, busy = self._context, self._context.policy.busy_lanes
        lanes = context.assumptions.magnitude(product(self._loop.extents), powers_of_two(4, busy))
        default = busy // lanes if lanes else context.policy.short_column
        if context.target.is_gpu and not self._reads_once():
            default = min(default * context.policy.reused_pieces, busy)
        return context.choose("pieces", self._loop.span, powers_of_two(1, busy), default)

    def in_pieces(self) -> Block:
        """Each lane reduces one piece. Interleaved pieces let a GPU read whole rows."""
        builder, loop, context = self.builder, self._loop, self._context
        length = count_of(builder, (self._length,))
        wanted = greater(builder, length // context.policy.shortest_piece, 1)
        pieces = lesser(builder, wanted, self._most_pieces())
        interleaves = self._commutes and context.choose(
            "interleave_pieces", loop.span, SWITCH, context.target.is_gpu and self._reads_once()
        )
        partials = self._partials((pieces, *loop.extents))
        with self.like(loop, (pieces, *loop.extents)) as indices:
            piece = Poly.of(indices[0])
            self.bind(loop.indices, indices[1:])
            self.inline(self._before)
            for cells, held in partials.items():
                held.start(self, cells)
            if interleaves:
                self._reduce((length - piece).ceil_div(pieces), piece, pieces)
            else:
                each = length.ceil_div(pieces)
                self._reduce(clipped(builder, each, piece, length), piece * each)
            for cells, held in partials.items():
                held.store(tuple(map(Poly.of, indices)), map(builder.get, self.mapped(cells)))
        with self.like(loop, loop.extents) as indices:
            self.bind(loop.indices, indices)
            self.inline(self._before)
            with builder.forall((pieces,), self._reduction.span) as inner:
                for cells, held in partials.items():
                    held.fold_into(self.mapped(cells), tuple(map(Poly.of, inner + indices)))
            self.inline(self._after)
        return tuple(builder.ops)

    def in_bands(self) -> Block:
        """A few rows at a time are added into a whole tensor, which stays in cache."""
        builder, loop, access = self.builder, self._loop, Access(self._loop.span)
        totals = self._partials(loop.extents)
        with builder.forall(loop.extents, loop.span, label=loop.label) as indices:
            for cells, held in totals.items():
                held.store(tuple(map(Poly.of, indices)), self._targets[cells].identity)
        height = self._context.policy.band_rows
        bands = (self._length.ceil_div(height),)
        with builder.forall(bands, loop.span, construct="parallel", label=loop.label) as (band,):
            rows = clipped(builder, height, Poly.of(band), self._length)
            with builder.forall(loop.extents, loop.span) as indices:
                self.bind(loop.indices, indices)
                self.inline(self._before)
                for cells, held in totals.items():
                    held.start(self, cells)
                self._reduce(rows, Poly.of(band) * height)
                for cells, held in totals.items():
                    place = self._targets[cells], held.buffers[0], tuple(map(Poly.of, indices))
                    builder.emit(AccumulateAt(*place, builder.get(self.mapped(cells[0])), access))
        with self.like(loop, loop.extents) as indices:
            self.bind(loop.indices, indices)
            self.inline(self._before)
            for cells, held in totals.items():
                held.fold_into(self.mapped(cells), tuple(map(Poly.of, indices)))
            self.inline(self._after)
        return tuple(builder.ops)

    def _partials(self, shape: Index) -> dict[tuple[Cell, ...], Partials]:
        targets, span = self._targets.items(), self._loop.span
        return {cells: Partials(self.builder, operator, shape, span) for cells, operator in targets}

    def _reduce(self, count: Poly, first: Poly, step: Poly | int = 1) -> None:
        reduction = self._reduction
        with self.like(reduction, (count, *self.mapped(reduction.extents[1:]))) as indices:
            self.bind(reduction.indices, [first + Poly.of(indices[0]) * step, *indices[1:]])
            self.inline(reduction.body)
