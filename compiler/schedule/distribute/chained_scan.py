"""A device-wide scan in one pass over memory, with the same bits on every run.

Each group reduces its chunk and posts the total on a board. The last of each `radix` groups also
posts their joint total. A group's seed is then a fixed tree over what earlier groups posted, so
no group waits on a chain, and timing cannot change the order in which anything combines.

A post is cut into 32-bit pieces, each in a 64-bit word beside a flag, so it needs no fence.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from klc.compiler.abi.targets import PerDevice
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.extents import clipped, greater, low_part
from klc.compiler.schedule.loops import ordered_step
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import (
    Access,
    Accumulate,
    Atomic,
    AtomicKind,
    Forall,
    Opcode,
    Operator,
    Prefix,
    Store,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter, apply
from klc.lang.ir.values import Value, constant
from klc.lang.source import Span

_RADIX = PerDevice(cpu=32, gpu=128)
_LAG = 3
"""The latest bands are read chunk by chunk, since their own posts come a round trip later."""
_FLAG = constant(Elem.U64, 1 << 32)
_HALF = constant(Elem.U64, 32)
_UNSIGNED = {1: Elem.U8, 2: Elem.U16, 4: Elem.U32, 8: Elem.U64}


def chained_scan(builder: Builder, loop: Forall, size: int, context: Context) -> list[Forall]:
    """A loop that clears the board, and then the grid that does the work of `loop`."""
    scan = ordered_step(loop)
    assert isinstance(scan, Prefix)
    [length], operator, radix = loop.extents, scan.operator, _RADIX.on(context.target)
    chunks = greater(builder, length.ceil_div(size), 0)
    board = _Board(builder, operator, chunks, radix, loop.span)
    copier = Rewriter(builder)
    with builder.block() as loops:
        board.clear(loop.label)
        with builder.forall((chunks,), loop.span, ["chunk"], "parallel", label=loop.label) as own:
            chunk = Poly.of(own[0])
            extent = (clipped(builder, size, chunk, length),)
            cells = tuple(map(builder.declare, operator.identity))
            with copier.like(loop, extent) as (index,):
                copier.bind(loop.indices, [chunk * size + Poly.of(index)])
                terms = copier.evaluate(loop.body[: loop.body.index(scan)], scan.values)
                builder.emit(Accumulate(operator, cells, terms, scan.span))
            seed = board.share(chunk, tuple(map(builder.get, cells)))
            seeded = Prefix(scan.results, operator, scan.values, scan.exclusive, scan.span, seed)
            with copier.like(loop, extent) as (index,):
                copier.bind(loop.indices, [chunk * size + Poly.of(index)])
                copier.inline(seeded if op is scan else op for op in loop.body)
    return [each for each in loops if isinstance(each, Forall)]


class _Board:
    """A post for each chunk, and after those one for each band of `radix` chunks."""

    def __init__(
        self, builder: Builder, operator: Operator, chunks: Poly, radix: int, span: Span
    ) -> None:
        self._chunks, self._radix, posts = chunks, radix, chunks + chunks // radix
        self._builder, self._operator, self._access = builder, operator, Access(span)
        words = sum(map(_pieces, operator.elems))
        self._buffer = allocate(builder, "board", Elem.U64, (posts, Poly.of(words)), span)

    def clear(self, label: str) -> None:
        with self._builder.forall(self._buffer.shape, self._access.span, label=label) as indices:
            index = tuple(map(Poly.of, indices))
            self._builder.emit(Store(self._buffer, index, constant(Elem.U64, 0), self._access))

    def share(self, chunk: Poly, total: tuple[Value, ...]) -> tuple[Value, ...]:
        """Posts a chunk's total, and gives that of all the chunks before it."""
        builder, radix, band = self._builder, self._radix, chunk // self._radix
        place = low_part(builder, chunk, radix)

        def post_band() -> None:
            others = self._gather(place, lambda k: chunk - place + k)
            self._post(self._chunks + band, apply(builder, self._operator, others, total))

        self._post(chunk, total)
        builder.branch(builder.relate(Opcode.EQ, place, radix - 1), post_band)
        bands = greater(builder, band - _LAG, 0)

        def position(k: Poly) -> Poly:
            first = builder.index(self._chunks), builder.index(bands * (radix - 1))
            return k + Poly.of(builder.select(builder.relate(Opcode.LT, k, bands), *first))

        return self._gather(chunk - bands * (radix - 1), position)

    def _post(self, position: Poly, values: Sequence[Value]) -> None:
        builder, words = self._builder, []
        for value in values:
            if value.elem is not Elem.BOOL:
                value = builder.compute(Opcode.BITCAST, value, elem=_UNSIGNED[value.elem.size])
            bits = builder.cast(value, Elem.U64)
            words += [bits, builder.compute(Opcode.SHR, bits, _HALF)][: _pieces(value.elem)]
        for word, bits in enumerate(words):
            self._atomic("store", position, word, builder.compute(Opcode.OR, bits, _FLAG))

    def _gather(self, count: Poly, position: Callable[[Poly], Poly]) -> tuple[Value, ...]:
        """Waits for `count` posts, and combines them."""
        builder, span = self._builder, self._access.span
        cells = tuple(map(builder.declare, self._operator.identity))
        with builder.forall((count,), span, construct="elementwise", simd=1) as (index,):
            words = (self._wait(position(Poly.of(index)), word) for word in itertools.count())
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

    def _wait(self, position: Poly, word: int) -> Value:
        """The 32 bits in a word, once it is posted."""
        builder = self._builder
        seen = builder.declare(_FLAG)

        def is_missing() -> Value:
            builder.set(seen, self._atomic("load", position, word))
            return builder.compute(Opcode.LT, builder.get(seen), _FLAG)

        builder.repeat(is_missing)
        return builder.cast(builder.cast(builder.get(seen), Elem.U32), Elem.U64)

    def _atomic(self, kind: AtomicKind, position: Poly, word: int, *args: Value) -> Value:
        result, index = Value(Elem.U64), (position, Poly.of(word))
        self._builder.emit(Atomic(result, kind, self._buffer, index, args, self._access))
        return result


def _pieces(elem: Elem) -> int:
    return 2 if elem.size == 8 else 1
