"""Where a block keeps what its rows know, and the copier that writes one row's code from that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.distribute.rows.programs import RowProgram
from klc.compiler.schedule.distribute.rows.sinks import Peak, Rescaling, Sink
from klc.compiler.schedule.slices import Needs, slice_for
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import (
    Access,
    Accumulate,
    Allocate,
    Check,
    Compute,
    Index,
    Load,
    Op,
    Opcode,
    Store,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer, Cell, Value, constant


class Results:
    """A tensor for each running value of a program's sinks. A mixture's has one more axis."""

    def __init__(
        self, program: RowProgram, builder: Builder, shape: Index, width: Callable[[Poly], Poly]
    ) -> None:
        """`width` gives the room for a mixture's columns."""

        def tensor(name: str, elem: Elem, *columns: Poly) -> Buffer:
            return allocate(builder, name, elem, (*shape, *columns), program.loop.span)

        self.peaks = {peak: tensor("peak", peak.value.elem) for peak in program.peaks}
        self.totals: dict[tuple[Sink, Cell], Buffer] = {}
        for sink in program.sinks:
            columns = [*map(width, sink.mixture.columns.extents)] if sink.mixture else []
            for cell in (cell for cells in sink.reductions for cell in cells):
                found = program.found_peaks.get(sink)
                own = self.peaks[found] if found else tensor(cell.name, cell.elem, *columns)
                self.totals[sink, cell] = own

    @property
    def tensors(self) -> list[Buffer]:
        return list(dict.fromkeys((*self.peaks.values(), *self.totals.values())))


@dataclass
class Kept:
    """What the passes have left for the rest of a row's body."""

    results: Results
    values: dict[Value, Buffer] = field(default_factory=dict)
    """Values of the body that are too costly to work out for each block of keys."""
    tiles: dict[Buffer, Buffer] = field(default_factory=dict)
    """The row's own, with a first axis for the rows."""
    pieces: Poly | None = None
    """If the keys were split, the results have this first axis, which must be folded."""


class RowCopier(Rewriter):
    """Copies parts of the body for one row, which lies at `place` in what is kept."""

    def __init__(self, program: RowProgram, outer: Rewriter, kept: Kept, place: Index) -> None:
        super().__init__(outer.builder)
        self.replacements.update(outer.replacements)
        self._program, self._kept, self.place = program, kept, place
        self._sinks: dict[Op, Sink] = {sink.loop: sink for sink in program.sinks}
        # Pieces are folded by another launch, which a GPU makes even after a failure.
        self._settled = set(find(tuple(program.checks), Check) if kept.pieces is None else ())
        self._given = set(outer.replacements)
        self.access = Access(program.loop.span)

    def provide(self, needs: Needs) -> None:
        """Gives a meaning to these values of the body."""
        values = [each for each in needs if isinstance(each, Value)]
        self.inline(
            slice_for(self._program.body, (v for v in values if v not in self._kept.values))
        )
        for value in (v for v in values if v in self._kept.values):
            self.replacements[value] = self.read(self._kept.values[value])

    def read(self, tensor: Buffer, *index: Poly) -> Value:
        return self.builder.load(tensor, (*self.place, *index), self.access)

    def write(self, tensor: Buffer, value: Value, *index: Poly) -> None:
        self.builder.emit(Store(tensor, (*self.place, *index), value, self.access))

    def visit(self, op: Op) -> None:
        tiles = self._kept.tiles
        match op:
            case _ if op in self._settled or getattr(op, "result", None) in self._given:
                pass
            case _ if op in self._sinks:
                self._take_results(self._sinks[op])
            case Compute() if op in self._program.short_positions:
                short = self.builder.cast(self.mapped(op.args[0]), Elem.I32)
                self.replacements[op.result] = self.builder.cast(short, op.result.elem)
            case Allocate() if op.buffer in tiles:
                pass
            case Load() if op.buffer in tiles:
                self.replacements[op.result] = self.read(tiles[op.buffer], *self.mapped(op.index))
            case Store() if op.buffer in tiles:
                self.write(tiles[op.buffer], self.mapped(op.value), *self.mapped(op.index))
            case _:
                self.copy(op)

    def _take_results(self, sink: Sink) -> None:
        builder, kept = self.builder, self._kept
        column = (
            self.mapped(tuple(map(Poly.of, sink.mixture.columns.indices))) if sink.mixture else ()
        )
        for cells, operator in sink.reductions.items():
            rescaling = sink.rescalings.get(cells)
            pieces = () if kept.pieces is None else (kept.pieces,)
            with builder.forall(pieces, sink.loop.span) as piece:
                at = *map(Poly.of, piece), *self.place
                tensors = (kept.results.totals[sink, cell] for cell in cells)
                values = tuple(builder.load(each, at + column, self.access) for each in tensors)
                if rescaling:
                    peak = builder.load(kept.results.peaks[rescaling.peak], at, self.access)
                    values = (self._rescaled(values[0], peak, sink, rescaling),)
                if not pieces and all(
                    builder.get(c) is n
                    for c, n in zip(self.mapped(cells), operator.identity, strict=True)
                ):
                    for cell, value in zip(self.mapped(cells), values, strict=True):
                        builder.set(cell, value)
                else:
                    builder.emit(Accumulate(operator, self.mapped(cells), values, sink.loop.span))

    def _rescaled(self, total: Value, peak: Value, sink: Sink, rescaling: Rescaling) -> Value:
        """`total` as the source's terms would have made it. With no terms, it is zero."""
        builder = self.builder

        def late(value: Value) -> Value:
            return self.evaluate(slice_for(sink.body, [value]), value)

        scale = fade(builder, rescaling.peak, peak, late(rescaling.subtrahend))
        for op, inner in rescaling.factors.items():
            args = (builder.cast(scale, op.result.elem) if e is inner else late(e) for e in op.args)
            scale = builder.compute(op.opcode, *args, fast=True)
        has_keys = builder.relate(Opcode.LT, 0, self.mapped(self._program.keys))
        scale = builder.select(has_keys, builder.cast(scale, total.elem), constant(total.elem, 0))
        return builder.compute(Opcode.MUL, total, scale, fast=True)


def fade(builder: Builder, peak: Peak, old: Value, new: Value) -> Value:
    """`exp(old - new)`: what a sum about `old` must be multiplied by, to be one about `new`."""
    difference = builder.compute(Opcode.SUB, old, new, fast=True)
    return builder.call(peak.exponential.function, (difference,), peak.exponential.span)
