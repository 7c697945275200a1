"""Writes one pass of a block of rows over its keys, a block of them at a time.

Each step multiplies for its scores, takes each row's terms from those, and multiplies again for its
mixtures. Only a step with keys that some row lacks, or with an odd scale, has masks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.distribute.rows.blocks import RowBlock
from klc.compiler.schedule.distribute.rows.hulls import Hull, KeyRange
from klc.compiler.schedule.distribute.rows.peaks import (
    exponential,
    exponentials,
    is_ordinary,
    origin,
    scaling_of,
)
from klc.compiler.schedule.distribute.rows.products import (
    BlockProducts,
    contract,
    element,
    multiplied,
)
from klc.compiler.schedule.distribute.rows.results import RowCopier, fade
from klc.compiler.schedule.distribute.rows.sinks import Peak, Sink
from klc.compiler.schedule.distribute.rows.terms import KeyCopier
from klc.compiler.schedule.extents import greater, lesser
from klc.compiler.schedule.slices import slice_for
from klc.lang.elements import Elem
from klc.lang.ir import operators
from klc.lang.ir.ops import Accumulate, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.values import TRUE, Buffer, Cell, Value, constant


class KeyPass:
    def __init__(
        self, block: RowBlock, sinks: list[Sink], hull: Hull, size: int, is_padded: bool
    ) -> None:
        """A step has `size` keys. Unless `is_padded`, the last has only those that remain."""
        self._block, self._builder, self._program = block, block.builder, block.program
        self._hull, self._size, self._is_padded = hull, size, is_padded
        self._results, self._span = block.kept.results, block.program.loop.span
        self._needs = self._program.needs(sinks)
        self._scores = self._program.scores_of(tuple(op for sink in sinks for op in sink.body))
        self._sinks = [sink for sink in sinks if sink not in self._program.found_peaks]
        self._mixtures = [sink for sink in self._sinks if sink.mixture]
        self._peaks = [*dict.fromkeys(e.peak for s in sinks for e in s.rescalings.values())]

    def write(self, keys: KeyRange) -> None:
        """`keys` are all those of the hull, or some whole steps of them."""
        builder, (start, end) = self._builder, keys
        self._begin()
        self._scalings = self._find_scalings()
        with builder.loop((end - start).ceil_div(self._size), "step") as step:
            self._step(start + Poly.of(step) * self._size)
        if self._program.has_own_keys:
            for sink in self._mixtures:
                self._repair(sink, keys)

    def _begin(self) -> None:
        """Keeps what the pass needs of each row, and starts its totals."""
        block, program, kept = self._block, self._program, self._block.kept
        costly = [each for each in self._needs if not program.is_cheap([each])]
        with block.each_row() as row:
            row.inline(slice_for(program.body, costly))
            for value in (each for each in costly if isinstance(each, Value)):
                row.write(kept.values[value], row.mapped(value))
            for peak in self._peaks:
                row.write(self._results.peaks[peak], constant(peak.value.elem, -math.inf))
            for sink in self._sinks:
                self._clear(row, sink)

    def _clear(self, row: RowCopier, sink: Sink) -> None:
        for cells, operator in sink.reductions.items():
            for cell, identity in zip(cells, operator.identity, strict=True):
                totals = self._results.totals[sink, cell]
                with self._builder.forall(totals.shape[1:], self._span) as column:
                    row.write(totals, identity, *map(Poly.of, column))

    def _step(self, start: Poly) -> None:
        builder, size, (outer, inner) = self._builder, self._size, self._hull

        def tile(name: str, elem: Elem, *columns: int) -> Buffer:
            shape = self._block.tile_rows, *columns
            return allocate(builder, name, elem, tuple(map(Poly.of, shape)), self._span)

        self._start = start
        self._width = Poly.of(size) if self._is_padded else lesser(builder, size, outer.end - start)
        self._tiles = {each: tile("scores", each.elem, size) for each in self._scores}
        self._exponents = {each: tile("exponents", each.value.elem, size) for each in self._peaks}
        self._fades = {each: tile("fades", each.value.elem) for each in self._peaks}
        self._weights = {
            s: tile("weights", s.mixture.weight.elem, size) for s in self._sinks if s.mixture
        }
        products = BlockProducts(self._block, start, outer.end, self._width)
        for tensor, score in self._scores.items():
            products.score(score, self._tiles[tensor])
        is_inside = builder.all_of(
            builder.relate(Opcode.LE, inner.start, start),
            builder.relate(Opcode.LE, start + self._width, inner.end),
        )
        is_inside = is_inside if self._is_padded or self._program.has_own_keys else TRUE
        scales = (is_ordinary(builder, scale) for _, scale in self._scalings.values())
        is_inside = builder.all_of(is_inside, *scales)
        builder.branch(is_inside, partial(self._rows, False), partial(self._rows, True))
        for sink, weights in self._weights.items():
            fades = (self._fades[each.peak] for each in sink.rescalings.values())
            products.mix(sink, weights, next(fades, None))

    def _rows(self, is_masked: bool) -> None:
        builder = self._builder
        with self._block.each_row(self._needs) as row:
            powers = {peak: self._raise(row, peak, is_masked) for peak in self._peaks}
            running = {
                (sink, cell): builder.declare(self._faded(row, sink, cells, cell))
                for sink in self._sinks
                if not sink.mixture
                for cells in sink.reductions
                for cell in cells
            }
            with builder.forall((self._width,), self._span) as (column,):
                key = self._key(row, Poly.of(column), is_masked)
                key.exponentials = {
                    peak: power(row.read(self._exponents[peak], Poly.of(column)))
                    for peak, power in powers.items()
                }
                for sink in self._sinks:
                    if sink.mixture:
                        row.write(self._weights[sink], key.weight(sink), Poly.of(column))
                    else:
                        cells = {
                            cell: running[sink, cell] for each in sink.reductions for cell in each
                        }
                        key.run(
                            sink,
                            cells,
                            partial(builder.relate, Opcode.LT, row.place[0], self._block.live),
                        )
            for total, cell in running.items():
                row.write(self._results.totals[total], builder.get(cell))

    def _raise(self, row: RowCopier, peak: Peak, is_masked: bool) -> Callable[[Value], Value]:
        """Takes this step's keys into a row's peak. Gives the exponential of a kept value."""
        builder, tensor, elem = self._builder, self._results.peaks[peak], peak.value.elem
        unscaled = peak.value, constant(elem, 1)
        kept, scale = unscaled if is_masked else self._scalings.get(peak, unscaled)
        highest = builder.declare(constant(elem, -math.inf))
        with builder.forall((self._width,), self._span) as (column,):
            value = self._key(row, Poly.of(column), is_masked).exponent(peak, kept)
            row.write(self._exponents[peak], value, Poly.of(column))
            operator = operators.builtin(Opcode.MAX, elem)
            builder.emit(Accumulate(operator, (highest,), (value,), self._span))
        old, best = row.read(tensor), builder.get(highest)
        new = builder.compute(Opcode.MAX, old, builder.compute(Opcode.MUL, best, scale))
        row.write(tensor, new)
        row.write(self._fades[peak], fade(builder, peak, old, start := origin(builder, new)))
        return exponentials(builder, peak, best, scale, start)

    def _find_scalings(self) -> dict[Peak, tuple[Value, Value]]:
        """The score and the scale of each peak that has them. Writes the code for the scales."""
        block, found = self._block, {}
        for peak in self._peaks:
            if scaling := scaling_of(peak, self._program):
                copier = block.copier(ZERO, block.top)
                found[peak] = scaling.score, copier.evaluate(scaling.code, scaling.scale)
        return found

    def _faded(self, row: RowCopier, sink: Sink, cells: tuple[Cell, ...], cell: Cell) -> Value:
        total = row.read(self._results.totals[sink, cell])
        if cells not in sink.rescalings:
            return total
        scale = self._builder.cast(row.read(self._fades[sink.rescalings[cells].peak]), total.elem)
        return self._builder.compute(Opcode.MUL, total, scale, fast=True)

    def _key(self, row: RowCopier, column: Poly, is_masked: bool) -> KeyCopier:
        builder, (first, end) = self._builder, self._own_keys(row)

        def in_step(key: Poly) -> Value:
            place = lesser(builder, greater(builder, key - self._start, 0), self._size)
            return builder.cast(builder.index(place), Elem.U32)

        is_own = TRUE
        if is_masked:
            # One comparison: LLVM would make a choice of each of two, and keep both conditions.
            low = in_step(first) if self._program.first != 0 else constant(Elem.U32, 0)
            place = builder.cast(builder.index(column), Elem.U32)
            high = builder.compute(Opcode.MAX, in_step(end), low)
            offset, count = (builder.compute(Opcode.SUB, each, low) for each in (place, high))
            is_own = builder.compute(Opcode.LT, offset, count)
        scores = {tensor: row.read(tile, column) for tensor, tile in self._tiles.items()}
        return KeyCopier(row, self._start + column - first, scores, is_own)

    def _own_keys(self, row: RowCopier) -> KeyRange:
        program = self._program
        return KeyRange(*row.mapped((program.first, program.first + program.keys)))

    def _repair(self, sink: Sink, outer: KeyRange) -> None:
        """Zero times a NaN that a row does not have is still NaN. Such a row is done key by key."""
        builder, mixture = self._builder, sink.mixture
        assert mixture is not None
        totals = self._results.totals[sink, mixture.update.cells[0]]
        if not totals.elem.is_float:
            return

        def again(row: RowCopier) -> None:
            own = self._own_keys(row)
            start = greater(builder, own.start, outer.start)
            end = lesser(builder, own.end, outer.end)
            self._clear(row, sink)
            with builder.loop(end - start, "key") as index:
                key = start + Poly.of(index) - own.start
                weight = builder.cast(self._plain_weight(row, sink, key), mixture.elem)
                with builder.forall(totals.shape[1:], self._span) as column:
                    row.bind(mixture.columns.indices, column)
                    term = multiplied(
                        builder, mixture.update, weight, element(row, mixture.shared, key)
                    )
                    at = Poly.of(column[0])
                    row.write(totals, builder.compute(Opcode.ADD, row.read(totals, at), term), at)

        with self._block.each_row(self._needs) as row:
            total = builder.declare(constant(totals.elem, 0))
            with builder.forall(totals.shape[1:], self._span) as (column,):
                term = row.read(totals, Poly.of(column))
                builder.emit(Accumulate(mixture.update.operator, (total,), (term,), self._span))
            size = builder.compute(Opcode.ABS, builder.get(total))
            is_finite = builder.compute(Opcode.LT, size, constant(totals.elem, math.inf))
            builder.branch(is_finite, lambda: None, partial(again, row), expected=True)

    def _plain_weight(self, row: RowCopier, sink: Sink, key: Poly) -> Value:
        builder, scores = self._builder, {}
        for tensor, score in self._program.scores_of(sink.body).items():
            row.bind([score.key], [key])
            sides = (partial(element, row, side) for side in (score.own, score.shared))
            scores[tensor] = contract(builder, score.update, row.mapped(score.depth), *sides)
        copier = KeyCopier(row, key, scores, TRUE)
        for peak in (each.peak for each in sink.rescalings.values()):
            start = origin(builder, row.read(self._results.peaks[peak]))
            exponent = copier.exponent(peak, peak.value)
            copier.exponentials[peak] = exponential(builder, peak, exponent, start)
        return copier.weight(sink)
