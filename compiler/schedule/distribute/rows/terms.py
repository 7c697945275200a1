"""Writes what the sinks of a row do for one key, which the row may not have."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from klc.compiler.schedule.distribute.rows.results import RowCopier
from klc.compiler.schedule.distribute.rows.sinks import Peak, Sink
from klc.compiler.schedule.slices import checks_in, slice_for
from klc.lang.ir.ops import Accumulate, Block, Call, Check, Compute, For, Forall, Load, Op, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, contains, find
from klc.lang.ir.values import TRUE, Buffer, Cell, Value, constant


class KeyCopier(Rewriter):
    def __init__(
        self, row: RowCopier, key: Poly, scores: Mapping[Buffer, Value], is_own: Value
    ) -> None:
        """`key` counts from the row's first."""
        super().__init__(row.builder)
        self.replacements, self._row = row.replacements, row
        self._key, self._scores, self._is_own = key, scores, is_own
        self.exponentials: dict[Peak, Value] = {}
        """Each peak's `exp(x - m)`, about the `m` so far."""
        self._freed: dict[Op, Peak | Value] = {}

    def exponent(self, peak: Peak, part: Value) -> Value:
        """`part` is the exponent itself, or what it is a positive multiple of."""
        self.bind([peak.key], [self._key])
        [value] = self._masked(peak.body, [part], [constant(part.elem, -math.inf)])
        return value

    def weight(self, sink: Sink) -> Value:
        [(cells, (weight,))] = (sink.terms or {}).items()
        return self._terms(sink, cells, [weight], [constant(weight.elem, 0)])[0]

    def run(self, sink: Sink, running: Mapping[Cell, Cell], is_live: Callable[[], Value]) -> None:
        """`running` has the cells that take the place of those that `sink` reduces into."""
        builder = self.builder
        self.replacements.update(running)
        if not sink.terms:
            self.bind([sink.key], [self._key])
            builder.branch(builder.all_of(self._is_own, is_live()), lambda: self.inline(sink.body))
            return
        for cells, operator in sink.reductions.items():
            terms = self._terms(sink, cells, sink.terms[cells], operator.identity)
            builder.emit(Accumulate(operator, self.mapped(cells), terms, sink.loop.span))

    def visit(self, op: Op) -> None:
        match op, self._freed.get(op):
            case Call(), Peak() as peak:
                self.replacements[op.result] = self.exponentials[peak]
            case Compute(), Value() as inner:
                self.replacements[op.result] = self.mapped(inner)
            case Load(), _ if op.buffer in self._scores:
                self.replacements[op.result] = self._scores[op.buffer]
            case _ if blocks(op):
                self.copy(op)
            case _:
                self._row.visit(op)

    def _terms(
        self, sink: Sink, cells: tuple[Cell, ...], values: Sequence[Value], absent: Sequence[Value]
    ) -> tuple[Value, ...]:
        self.bind([sink.key], [self._key])
        rescaling, body = sink.rescalings.get(cells), sink.body
        if rescaling is None:
            return self._masked(slice_for(body, values, checks_in(body)), values, absent)
        self._freed = {rescaling.exponential: rescaling.peak}
        self._freed.update(rescaling.factors.items())
        code = rescaling.slice_for(body, values[0])
        terms = (
            self.evaluate(code, tuple(values))
            if rescaling.is_bare
            else self._masked(code, values, absent)
        )
        self._freed = {}
        return terms

    def _masked(
        self, code: Block, values: Sequence[Value], absent: Sequence[Value]
    ) -> tuple[Value, ...]:
        """`values` for a key that the row has, and otherwise `absent`."""
        builder, loads = self.builder, (op.buffer for op in find(code, Load))
        is_harmless = all(each in self._scores for each in loads) and not contains(
            code, Check, For, Forall, While
        )
        if is_harmless or self._is_own is TRUE:
            found = self.evaluate(code, tuple(values))
            return tuple(
                builder.select(self._is_own, *pair) for pair in zip(found, absent, strict=True)
            )
        cells = [*map(builder.declare, absent)]

        def compute() -> None:
            for cell, value in zip(cells, self.evaluate(code, tuple(values)), strict=True):
                builder.set(cell, value)

        builder.branch(self._is_own, compute)
        return tuple(map(builder.get, cells))
