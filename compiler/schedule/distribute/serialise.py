"""Turns a `Forall` into loops that one worker runs in order."""

from __future__ import annotations

from collections.abc import Callable

from klc.compiler.passes.cost import cost
from klc.compiler.passes.unroll import should_unroll
from klc.compiler.schedule.accumulator import RUN, Accumulator, bank_all, bank_now_and_then, drifts
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.extents import lesser
from klc.compiler.schedule.loops import ordered_step, reductions, replace_loops
from klc.lang.ir.ops import Accumulate, Block, For, Forall, Op, Prefix, While
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.rewriter import Rewriter, apply
from klc.lang.ir.traverse import contains
from klc.lang.ir.values import Cell

_UNROLL = 8
_CHEAP = 24
"""A cheap reduction is unrolled, so that the loads of several iterations are in flight at once."""


def in_order(loop: Forall, context: Context) -> Block:
    """`loop` as `For` loops. Any `Forall` inside it stays one."""
    serialiser = _Serialiser(loop, context)
    serialiser.run()
    return tuple(serialiser.builder.ops)


def serialise(block: Block, context: Context) -> Block:
    """`block` with no `Forall` left, for a single lane to run."""
    return replace_loops(block, lambda loop: serialise(in_order(loop, context), context))


class _Serialiser(Rewriter):
    def __init__(self, loop: Forall, context: Context) -> None:
        super().__init__()
        self._loop = loop
        self._bound = context.assumptions.bound
        self._accumulators: list[Accumulator] = []
        self._running: tuple[Cell, ...] = ()

    def run(self) -> None:
        builder, loop = self.builder, self._loop
        targets = reductions(loop)
        for cells, operator in targets.items():
            is_long = drifts(operator) and not self._bound(product(loop.extents), [2 * RUN])
            self._accumulators.append(Accumulator(builder, operator, 1, is_long))
            self.replacements.update(zip(cells, self._accumulators[-1].cells, strict=True))
        if isinstance(scan := ordered_step(loop), Prefix):
            self._running = tuple(map(builder.declare, scan.seed or scan.operator.identity))
        self._axis(0)
        for cells, accumulator in zip(targets, self._accumulators, strict=True):
            builder.emit(Accumulate(accumulator.operator, cells, accumulator.finish(), loop.span))

    def visit(self, op: Op) -> None:
        if not (isinstance(op, Prefix) and op is ordered_step(self._loop)):
            self.copy(op)
            return
        before = tuple(map(self.builder.get, self._running))
        after = apply(self.builder, op.operator, before, self.mapped(op.values))
        for cell, value in zip(self._running, after, strict=True):
            self.builder.set(cell, value)
        self.bind(op.results, before if op.exclusive else after)

    def _axis(self, axis: int) -> None:
        loop, builder = self._loop, self.builder
        if axis == len(loop.indices):
            self.inline(loop.body)
            return
        extent = loop.extents[axis]
        is_innermost = axis == len(loop.indices) - 1

        def iteration(position: Poly) -> None:
            self.bind([loop.indices[axis]], [position])
            self._axis(axis + 1)
            if not is_innermost:
                bank_all(self._accumulators)

        size = product(loop.extents[axis:]).constant
        if size is not None and should_unroll(size, loop.body):
            for position in range(extent.constant or 0):
                iteration(Poly.of(position))
        elif is_innermost and self._is_cheap_reduction():
            self._counted(extent // _UNROLL, _UNROLL, iteration)
            whole = extent // _UNROLL * _UNROLL
            # The minimum only matters for a negative extent, which has no iterations.
            with builder.loop(lesser(builder, extent - whole, extent)) as rest:
                iteration(whole + Poly.of(rest))
        else:
            self._counted(extent, 1, iteration)

    def _counted(self, rounds: Poly, unroll: int, iteration: Callable[[Poly], None]) -> None:
        builder = self.builder
        with builder.loop(rounds, span=self._loop.span) as index:
            for offset in range(unroll):
                iteration(Poly.of(index) * unroll + offset)
            bank_now_and_then(builder, self._accumulators, Poly.of(index), unroll)

    def _is_cheap_reduction(self) -> bool:
        body = self._loop.body
        combines = bool(self._accumulators or self._running)
        return combines and not contains(body, Forall, For, While) and cost(body) <= _CHEAP
