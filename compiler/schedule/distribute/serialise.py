"""Turns a `Forall` into loops that one worker runs in order."""

from __future__ import annotations

from klc.compiler.passes.cost import cost
from klc.compiler.passes.unroll import should_unroll
from klc.compiler.schedule.accumulator import (
    RUN,
    Accumulator,
    drifts,
    flush_after_each_run,
    flush_all,
    terms_in,
)
from klc.compiler.schedule.choices import Option
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.extents import lesser, powers_of_two, round_up_to_power_of_two
from klc.compiler.schedule.loops import operation_count, ordered_step, reductions, replace_loops
from klc.compiler.schedule.own_totals import with_own_totals
from klc.lang.ir.ops import Accumulate, Block, For, Forall, Op, Prefix, While
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.rewriter import Rewriter, apply
from klc.lang.ir.traverse import contains
from klc.lang.ir.values import Cell


def in_order(loop: Forall, context: Scheduling) -> Block:
    """`loop` as `For` loops. Any `Forall` inside it stays one."""
    before, loop, after = with_own_totals(loop, context.assumptions.facts, context.assumptions)
    serialiser = _Serialiser(loop, context)
    serialiser.run()
    return (*before, *serialiser.builder.ops, *after)


def serialise(block: Block, context: Scheduling) -> Block:
    """`block` with no `Forall` left, for a single lane to run."""
    return replace_loops(block, lambda loop: serialise(in_order(loop, context), context))


class _Serialiser(Rewriter):
    def __init__(self, loop: Forall, context: Scheduling) -> None:
        super().__init__()
        self._loop = loop
        self._context = context
        self._unrolls: dict[int, Option] = {}
        self._accumulators: list[Accumulator] = []
        self._running: tuple[Cell, ...] = ()

    def run(self) -> None:
        builder, loop = self.builder, self._loop
        targets, bound = reductions(loop), self._context.assumptions.bound
        short = max(2 * RUN // terms_in(loop.body), 1)
        for cells, operator in targets.items():
            is_long = drifts(operator) and not bound(product(loop.extents), [short])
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
        terms = self._terms_within(axis + 1)

        def iteration(position: Poly) -> None:
            self.bind([loop.indices[axis]], [position])
            self._axis(axis + 1)
            if terms is None:
                flush_all(self._accumulators)

        unroll = self._choose_unroll(axis)
        if unroll == "whole":
            for position in range(extent.constant or 0):
                iteration(Poly.of(position))
                if terms is not None and (position + 1) * terms % RUN == 0:
                    flush_all(self._accumulators)
            return
        assert isinstance(unroll, int)
        with builder.loop(extent // unroll, span=loop.span) as index:
            for offset in range(unroll):
                iteration(Poly.of(index) * unroll + offset)
            if terms is not None and self._terms_within(axis) is None:
                flush_after_each_run(builder, self._accumulators, Poly.of(index), unroll * terms)
        if unroll > 1:
            whole = extent // unroll * unroll
            # The minimum only matters for a negative extent, which has no iterations.
            with builder.loop(lesser(builder, extent - whole, extent)) as rest:
                iteration(whole + Poly.of(rest))

    def _terms_within(self, axis: int) -> int | None:
        """A power of two that bounds the terms of the axes from `axis` on, if they fit one run."""
        inner = self._loop.extents[axis:]
        if (count := product(inner).constant) is None:
            return None
        terms = round_up_to_power_of_two(count) * terms_in(self._loop.body)
        return terms if terms <= RUN or not inner else None

    def _choose_unroll(self, axis: int) -> Option:
        """How many iterations along `axis` one trip takes, or `whole` if there is no loop."""
        if axis in self._unrolls:
            return self._unrolls[axis]
        loop, policy = self._loop, self._context.policy
        legal: list[Option] = [1]
        default: Option = 1
        combines = bool(self._accumulators or self._running)
        is_innermost = axis == len(loop.indices) - 1 and not contains(loop.body, Forall, For, While)
        if combines and is_innermost:
            legal += powers_of_two(2, policy.serial_unroll)
            default = policy.serial_unroll if cost(loop.body) <= policy.cheap_serial_body else 1
            # A GPU thread in a group has few neighbours to hide the wait for each of its loads.
            longer, count = policy.fixed_serial_unroll, loop.extents[axis].constant or 1
            if default != 1 and longer > policy.serial_unroll and count % longer == 0:
                legal.append(default := longer)
        size = product(loop.extents[axis:]).constant
        if size is not None and should_unroll(size, loop.body):
            legal.append("whole")
            # A bulky body would get narrow vectors.
            is_bulky = size * operation_count(loop) > policy.bulky_body // 2
            default = default if is_bulky and not is_innermost else "whole"
        self._unrolls[axis] = self._context.choose("serial_unroll", loop.span, legal, default)
        return self._unrolls[axis]
