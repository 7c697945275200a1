"""A device-wide scan in one pass over memory, with the same bits on every run.

This is a look-back scan. Each group reduces its chunk and publishes the total. The last group of
each *band* of `radix` also publishes their joint total. A group's seed is then a fixed tree over
what earlier groups published, so no group waits on a chain, and timing cannot change the order in
which anything combines.

A total is cut into 32-bit pieces, each in a 64-bit word beside a flag, so it needs no fence.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.extents import clipped, greater, low_part, powers_of_two
from klc.compiler.schedule.loops import ordered_step
from klc.compiler.schedule.ops import Grid, LaneLoop, new_lane_loop
from klc.lang.elements import Elem
from klc.lang.ir.builder import EVERY_CELL, Builder
from klc.lang.ir.ops import (
    Access,
    Accumulate,
    Atomic,
    AtomicKind,
    Block,
    Check,
    Opcode,
    Operator,
    Prefix,
    Store,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter, apply
from klc.lang.ir.traverse import contains
from klc.lang.ir.values import TRUE, Value, constant
from klc.lang.source import Span

_FLAG = constant(Elem.U64, 1 << 32)
_HALF = constant(Elem.U64, 32)
_UNSIGNED = {1: Elem.U8, 2: Elem.U16, 4: Elem.U32, 8: Elem.U64}


def chained_scan(
    builder: Builder, loop: LaneLoop, size: int, context: Scheduling
) -> tuple[Block, Grid]:
    """A loop that clears the look-back state, and the grid that then does the work of `loop`."""
    scan = ordered_step(loop)
    assert isinstance(scan, Prefix)
    [length], operator = loop.extents, scan.operator
    chunks = greater(builder, length.ceil_div(size), 0)
    may_fail = contains(loop.body[: loop.body.index(scan)], Check)
    look_back = _LookBack(builder, operator, chunks, may_fail, loop.span, context)
    copier = Rewriter(builder)
    with builder.block() as clearing:
        look_back.clear(loop.label)
    with builder.block(EVERY_CELL) as body:
        own = builder.indices((chunks,), ["chunk"])
        chunk = Poly.of(own[0])
        extent = (clipped(builder, size, chunk, length),)
        cells = tuple(map(builder.declare, operator.identity))
        with copier.like(loop, extent) as (index,):
            copier.bind(loop.indices, [chunk * size + Poly.of(index)])
            terms = copier.evaluate(loop.body[: loop.body.index(scan)], scan.values)
            builder.emit(Accumulate(operator, cells, terms, scan.span))
        seeded = replace(scan, seed=look_back.share(chunk, tuple(map(builder.get, cells))))
        with copier.like(loop, extent) as (index,):
            copier.bind(loop.indices, [chunk * size + Poly.of(index)])
            copier.inline(seeded if op is scan else op for op in loop.body)
    grid = Grid(own, (chunks,), tuple(body), loop.span, label=loop.label, looks_back=True)
    return tuple(clearing), grid


class _LookBack:
    """The published total of each chunk, and after those that of each band."""

    def __init__(
        self,
        builder: Builder,
        operator: Operator,
        chunks: Poly,
        may_fail: bool,
        span: Span,
        context: Scheduling,
    ) -> None:
        self._tries = context.policy.tries_between_polls if may_fail else 1
        usual = context.policy.scan_radix
        self._radix = context.choose("radix", span, powers_of_two(2, 2 * usual), usual)
        self._chunks, self._lag = chunks, context.policy.scan_lag
        self._builder, self._operator, self._access = builder, operator, Access(span)
        shape = chunks + chunks // self._radix, Poly.of(sum(map(_pieces, operator.elems)))
        self._buffer = allocate(builder, "totals", Elem.U64, shape, span)

    def clear(self, label: str) -> None:
        with self._builder.forall(self._buffer.shape, self._access.span, label=label) as indices:
            index = tuple(map(Poly.of, indices))
            self._builder.emit(Store(self._buffer, index, constant(Elem.U64, 0), self._access))

    def share(self, chunk: Poly, total: tuple[Value, ...]) -> tuple[Value, ...]:
        """Publishes a chunk's total, and gives that of all the chunks before it."""
        builder, radix, band = self._builder, self._radix, chunk // self._radix
        place = low_part(builder, chunk, radix)

        def publish_band() -> None:
            others = self._gather(place, lambda k: chunk - place + k)
            self._publish(self._chunks + band, apply(builder, self._operator, others, total))

        self._publish(chunk, total)
        builder.branch(builder.relate(Opcode.EQ, place, radix - 1), publish_band)
        bands = greater(builder, band - self._lag, 0)

        def position(k: Poly) -> Poly:
            first = builder.index(self._chunks), builder.index(bands * (radix - 1))
            return k + Poly.of(builder.select(builder.relate(Opcode.LT, k, bands), *first))

        return self._gather(chunk - bands * (radix - 1), position)

    def _publish(self, position: Poly, values: Sequence[Value]) -> None:
        builder, words = self._builder, []
        for value in values:
            if value.elem is not Elem.BOOL:
                value = builder.compute(Opcode.BITCAST, value, elem=_UNSIGNED[value.elem.size])
            bits = builder.cast(value, Elem.U64)
            words += [bits, builder.compute(Opcode.SHR, bits, _HALF)][: _pieces(value.elem)]
        for word, bits in enumerate(words):
            self._atomic("store", position, word, builder.compute(Opcode.OR, bits, _FLAG))

    def _gather(self, count: Poly, position: Callable[[Poly], Poly]) -> tuple[Value, ...]:
        """Waits for `count` totals, and combines them."""
        builder, span = self._builder, self._access.span
        cells = tuple(map(builder.declare, self._operator.identity))
        with new_lane_loop(builder, (count,), span, simd=1) as (index,):
            words = iter(self._wait(position(Poly.of(index))))
            values = []
            for elem in self._operator.elems:
                bits = next(words)
                if _pieces(elem) == 2:
                    high = builder.compute(Opcode.SHL, next(words), _HALF)
                    bits = builder.compute(Opcode.OR, bits, high)
                narrow = builder.cast(bits, _UNSIGNED[elem.size])
                convert = Opcode.CAST if elem is Elem.BOOL else Opcode.BITCAST
                values.append(builder.compute(convert, narrow, elem=elem))
            builder.emit(Accumulate(self._operator, cells, tuple(values), span))
        return tuple(map(builder.get, cells))

    def _wait(self, position: Poly) -> list[Value]:
        """The 32 bits in each word of a total, once all are published."""
        builder = self._builder
        seen = [builder.declare(_FLAG) for _ in range(sum(map(_pieces, self._operator.elems)))]
        is_missing = builder.declare(TRUE)

        def look() -> None:
            words = [self._atomic("load", position, word) for word in range(len(seen))]
            for cell, word in zip(seen, words, strict=True):
                builder.set(cell, word)
            common = reduce(partial(builder.compute, Opcode.AND), words)
            builder.set(is_missing, builder.compute(Opcode.LT, common, _FLAG))

        def still_missing() -> Value:
            if self._tries == 1:
                look()
            else:
                with builder.loop(self._tries, running=is_missing):
                    look()
            return builder.get(is_missing)

        builder.repeat(still_missing)
        return [builder.cast(builder.cast(builder.get(cell), Elem.U32), Elem.U64) for cell in seen]

    def _atomic(self, kind: AtomicKind, position: Poly, word: int, *args: Value) -> Value:
        result, index = Value(Elem.U64), (position, Poly.of(word))
        self._builder.emit(Atomic(result, kind, self._buffer, index, args, self._access))
        return result


def _pieces(elem: Elem) -> int:
    return 2 if elem.size == 8 else 1
