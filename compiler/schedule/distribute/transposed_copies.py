"""Stores an operand transposed, where lanes would otherwise gather from it in an inner loop.

In all-pairs work such as `sum(abs(x[i] - y[j]))`, the copy costs next to nothing. Lanes can then
lie along `j`, with no gather and nothing to combine. A row that lies across its results, as in a
softmax of a transposed view, costs one more pass this way rather than a cache line an element.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.lane_tensors import lane_rows
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.distribute.trips import Trips
from klc.compiler.schedule.loops import accesses_in, is_ordered, is_pinned
from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import axes
from klc.lang.analysis.uniformity import varying
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Accessor, Allocate, Block, For, Forall, Index, Load, Op, Store
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, walk
from klc.lang.ir.values import Buffer, Value


class Transposition(NamedTuple):
    source: Buffer
    axis: int
    """The one that goes last."""

    def of(self, index: Index) -> Index:
        return *index[: self.axis], *index[self.axis + 1 :], index[self.axis]


def transpose_operands(loop: Forall, context: Scheduling) -> Block | None:
    """The loops that make the copies, and then `loop` reading them, if it has such operands."""
    is_fixed = is_pinned(loop) or is_ordered(loop) or contains(loop.body, Allocate)
    if is_fixed or not contains(loop.body, Forall, For):
        return None
    inner = _InnerAccesses(loop, context)
    wanted = inner.wanted() or inner.against_results()
    if not (wanted and context.choose("transpose", loop.span, SWITCH, inner.pays(wanted))):
        return None
    return read_transposed(loop, wanted, _pitch_between_sets, context)


def read_transposed(
    loop: Forall,
    wanted: dict[Accessor, Transposition],
    pitch: Callable[[Poly, int], Poly],
    context: Scheduling,
) -> Block:
    """The copies, and then `loop`. `pitch` takes a row's length, and the elements in a line."""
    redirector = _Redirector(wanted)
    for each in dict.fromkeys(wanted.values()):
        *rows, length = each.of(each.source.shape)
        shape = *rows, pitch(length, context.target.line_bytes // each.source.elem.size)
        redirector.copies[each] = _copy(redirector.builder, each, shape, loop)
        context.note(loop.span, f"reads a transposed copy of `{each.source.name}`")
    redirector.copy(loop)
    return tuple(redirector.builder.ops)


class _InnerAccesses:
    """What the inner loops of one loop walk, but for the small rows that a lane holds whole."""

    def __init__(self, loop: Forall, context: Scheduling) -> None:
        trips = Trips(loop)
        self._loop, self._context, self._around = loop, context, trips.around
        self._extents = {
            Poly.of(index): extent for op in walk((loop,)) for index, extent in axes(op).items()
        }
        held = lane_rows(loop, context)
        self._inner = [
            op for op in accesses_in(loop.body) if trips.moving(op, op.index) and op not in held
        ]

    def wanted(self) -> dict[Accessor, Transposition]:
        """For the best axis that lanes could lie along, which is one that the results do."""
        context, extents = self._context, axes(self._loop)
        results = [op for op in self._loop.body if isinstance(op, Store)]
        options = {i: found for i in reversed(extents) if (found := self._along(i)) is not None}

        def merit(index: Value) -> tuple[bool, bool]:
            is_long = not context.assumptions.at_most(extents[index], context.policy.short_loop)
            return is_long, any(context.geometry.is_adjacent(op, index) for op in results)

        return options[max(options, key=merit)] if any(options.values()) else {}

    def _along(self, index: Value) -> dict[Accessor, Transposition] | None:
        """The copies that leave no gather with lanes along `index`; None if no copies would."""
        differing, written = varying(self._loop.body, [index]), effects(self._loop.body).writes
        wanted = {}
        for op in self._inner:
            is_shared = all(differing.isdisjoint(at.values()) for at in op.index)
            if is_shared or self._needs_no_gather(op, index):
                continue
            if op.buffer in written or not (self._is_read_whole(op, index) and self._repeats(op)):
                return None
            wanted[op] = Transposition(op.buffer, op.index.index(Poly.of(index)))
        return wanted

    def against_results(self) -> dict[Accessor, Transposition]:
        """Where inner loops store along their rows, the copies that let them load that way too."""
        is_adjacent, written = self._context.geometry.is_adjacent, effects(self._loop.body).writes
        rows = {op: self._around[op][-1] for op in self._inner}
        if not any(isinstance(op, Store) and is_adjacent(op, row) for op, row in rows.items()):
            return {}
        return {
            op: Transposition(op.buffer, op.index.index(Poly.of(row)))
            for op, row in rows.items()
            if self._is_read_whole(op, row)
            and op.buffer not in written
            and not self._needs_no_gather(op, row)
            and any(is_adjacent(op, index) for index in self._loop.indices)
        }

    def _needs_no_gather(self, op: Accessor, index: Value) -> bool:
        geometry = self._context.geometry
        is_broadcast = Poly.of(index) in op.index and geometry.step(op, index) == 0
        return is_broadcast or geometry.is_adjacent(op, index)

    def _is_read_whole(self, op: Accessor, index: Value) -> bool:
        """By bare indices, of which `index` is just one."""
        is_whole = tuple(map(self._extents.get, op.index)) == op.buffer.shape
        return is_whole and op.index.count(Poly.of(index)) == 1

    def pays(self, wanted: dict[Accessor, Transposition]) -> bool:
        exceeds, policy = self._context.assumptions.exceeds, self._context.policy

        def is_worth_copying(op: Accessor) -> bool:
            source, axis = wanted[op]
            others = self._repeats(op) or self._loop.extents
            is_long = exceeds(source.shape[axis], policy.shortest_transposed_row)
            fits = not exceeds(product(source.shape) * source.elem.size, policy.transposed_bytes)
            return (
                fits
                and is_long
                and any(exceeds(extent, policy.transposed_reuse) for extent in others)
            )

        return all(map(is_worth_copying, wanted))

    def _repeats(self, op: Accessor) -> list[Poly]:
        """The extents of the loops around `op` that it ignores."""
        around = map(Poly.of, (*self._loop.indices, *self._around[op]))
        return [self._extents[index] for index in around if index not in op.index]


def _pitch_between_sets(length: Poly, line: int) -> Poly:
    """An odd number of lines puts the elements of a column in different cache sets."""
    return length.ceil_div(2 * line) * 2 * line + line


def _copy(builder: Builder, wanted: Transposition, shape: Index, loop: Forall) -> Buffer:
    source, access = wanted.source, Access(loop.span)
    copy = allocate(builder, source.name, source.elem, shape, loop.span)
    with builder.forall(source.shape, loop.span, label=loop.label) as indices:
        at = tuple(map(Poly.of, indices))
        builder.emit(Store(copy, wanted.of(at), builder.load(source, at, access), access))
    return copy


class _Redirector(Rewriter):
    def __init__(self, wanted: dict[Accessor, Transposition]) -> None:
        super().__init__()
        self._wanted = wanted
        self.copies: dict[Transposition, Buffer] = {}

    def visit(self, op: Op) -> None:
        if isinstance(op, Load) and (wanted := self._wanted.get(op)):
            op = replace(op, buffer=self.copies[wanted], index=wanted.of(op.index))
        self.copy(op)
