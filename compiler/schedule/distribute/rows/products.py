"""Writes a pass's products as loops over tiles, with zeros for absent rows and keys."""

from __future__ import annotations

from collections.abc import Callable

from klc.compiler.schedule.distribute.products.nests import Factor
from klc.compiler.schedule.distribute.rows.blocks import RowBlock
from klc.compiler.schedule.distribute.rows.hulls import key_subscript
from klc.compiler.schedule.distribute.rows.scores import Score
from klc.compiler.schedule.distribute.rows.sinks import Sink
from klc.compiler.schedule.slices import inputs_of
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Accumulate, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.values import TRUE, Buffer, Value, constant


def contract(
    builder: Builder, update: Accumulate, depth: Poly, *sides: Callable[[Poly], Value]
) -> Value:
    """The sum over `depth` of the product of two `sides`."""
    [zero] = update.operator.identity
    total = builder.declare(zero)
    with builder.forall((depth,), update.span) as (index,):
        left, right = (side(Poly.of(index)) for side in sides)
        term = multiplied(builder, update, left, right)
        builder.emit(Accumulate(update.operator, (total,), (term,), update.span, (left, right)))
    return builder.get(total)


def multiplied(builder: Builder, update: Accumulate, *factors: Value) -> Value:
    [term] = update.values
    with builder.fast_math(bool(term.definition and term.definition.fast)):
        return builder.compute(Opcode.MUL, *(builder.cast(each, term.elem) for each in factors))


def element(copier: Rewriter, side: Factor, depth: Poly) -> Value:
    copier.bind([side.depth_index], [depth])
    return copier.evaluate(side.body, side.value)


class BlockProducts:
    """For the keys from `start`. None from `end` on belongs to any row."""

    def __init__(self, block: RowBlock, start: Poly, end: Poly, width: Poly) -> None:
        self._block, self._builder, self._program = block, block.builder, block.program
        self._start, self._end, self._width = start, end, width

    def score(self, score: Score, tile: Buffer) -> None:
        block, builder = self._block, self._builder
        with builder.forall((block.height, self._width), score.update.span) as indices:
            place, column = map(Poly.of, indices)

            def own(depth: Poly) -> Value:
                def read() -> Value:
                    needs = self._program.outer([*inputs_of(score.own.body), score.own.value])
                    return element(block.copier(place, block.top + place, needs), score.own, depth)

                exists = (
                    TRUE
                    if block.height == block.live
                    else builder.relate(Opcode.LT, block.top + place, block.rows)
                )
                return self._padded(exists, score.own.value.elem, read)

            def shared(depth: Poly) -> Value:
                return self._shared(Rewriter(builder), score.key, score.shared, column, depth)

            total = contract(builder, score.update, block.uniform.mapped(score.depth), own, shared)
            builder.emit(Store(tile, (place, column), total, Access(score.update.span)))

    def mix(self, sink: Sink, weights: Buffer, fades: Buffer | None) -> None:
        """Adds to the totals of a mixture, which are first multiplied by `fades`."""
        block, builder, mixture = self._block, self._builder, sink.mixture
        assert mixture is not None
        totals = block.kept.results.totals[sink, mixture.update.cells[0]]
        access = Access(sink.loop.span)
        with builder.forall((block.height, totals.shape[1]), mixture.update.span) as indices:
            place, column = index = tuple(map(Poly.of, indices))
            old = builder.load(totals, index, access)
            if fades:
                scale = builder.cast(builder.load(fades, (place,), access), old.elem)
                old = builder.compute(Opcode.MUL, old, scale, fast=True)

            def own(key: Poly) -> Value:
                return builder.cast(builder.load(weights, (place, key), access), mixture.elem)

            def shared(key: Poly) -> Value:
                copier = Rewriter(builder)
                copier.bind(mixture.columns.indices, [column])
                return self._shared(copier, sink.key, mixture.shared, key, self._start + key)

            total = contract(builder, mixture.update, self._width, own, shared)
            # The order of a product's own additions is always free.
            builder.emit(
                Store(totals, index, builder.compute(Opcode.ADD, old, total, fast=True), access)
            )

    def _shared(
        self, copier: Rewriter, key: Value, side: Factor, column: Poly, depth: Poly
    ) -> Value:
        """If rows need masks anyway, a plain tensor is read to its end, as the copy engine can."""
        program = self._program
        side = program.shifted(key, side, program.first)
        copier.replacements.update(self._block.uniform.replacements)
        copier.bind([key], [self._start + column])
        limit = key_subscript(key, side) if program.has_own_keys else None
        subscript, end = copier.mapped(limit) if limit else (self._start + column, self._end)
        exists = self._builder.relate(Opcode.LT, subscript, end)
        return self._padded(exists, side.value.elem, lambda: element(copier, side, depth))

    def _padded(self, exists: Value, elem: Elem, read: Callable[[], Value]) -> Value:
        builder = self._builder
        if exists is TRUE:
            return read()
        cell = builder.declare(constant(elem, 0))
        builder.branch(exists, lambda: builder.set(cell, read()))
        return builder.get(cell)
