"""Takes a CPU's lanes down their columns a band of rows at a time.

A vector that walks a whole column uses one cache line of each row, and no prefetcher follows it.
So the whole chunk takes a few trips, and then the next few. Between bands, tiles hold what each
lane carries. Its operations keep their order, so no bit changes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.chunks import chunk
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.distribute.row_walks import partly_unrolled
from klc.compiler.schedule.extents import powers_of_two
from klc.compiler.schedule.loops import accesses_in, combines, is_pinned, tiles_in
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.lang.analysis.effects import effects
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import PLANE, Access, Accessor, Block, Compute, Declare, For, Load, Op, Store
from klc.lang.ir.poly import Poly, flatten, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import defined_in, definitions, free_values, state, walk
from klc.lang.ir.values import Buffer, Cell, Value


def chunk_in_bands(builder: Builder, loop: LaneLoop, context: Scheduling) -> Grid | None:
    """As `chunk`, if lanes walk down columns and bands are chosen."""
    if context.target.is_gpu or is_pinned(loop) or combines(loop):
        return None
    walks = _column_walks(loop, context)
    if not walks or tiles_in(loop.body):
        return None
    policy, assumptions = context.policy, context.assumptions
    pays = assumptions.exceeds(loop.extents[-1], policy.short_band) and any(
        # What another row of lanes reads again is in cache by then.
        context.geometry.is_streamed(access, loop.indices)
        for accesses in walks.values()
        for access in accesses
    )
    if not context.choose("walk_in_bands", loop.span, SWITCH, pays, regroups=False):
        return None
    sizes, total = powers_of_two(PLANE, policy.longest_band), product(loop.extents)
    enough = (n for n in sizes[1:-1] if assumptions.at_most(total, n * policy.banded_groups))
    size = context.choose("chunk", loop.span, sizes, next(enough, sizes[-1]))
    heights = {each: _trips_in_band(each, accesses, context) for each, accesses in walks.items()}
    grid = chunk(builder, partly_unrolled(loop, heights), size, context)
    *before, lanes = grid.body
    assert isinstance(lanes, LaneLoop)
    return replace(grid, body=(*before, *_Bander(lanes, size, context).write()))


def _column_walks(loop: LaneLoop, context: Scheduling) -> dict[For, list[Accessor]]:
    """The long serial loops that all lanes make, with their accesses that go from row to row."""
    geometry, local = context.geometry, {*loop.indices, *defined_in(loop.body)}
    walks = {
        op: [
            access
            for access in accesses_in(op.body)
            if geometry.walks_down(access, loop.indices[-1], op.index)
        ]
        for op in loop.body
        if isinstance(op, For) and not op.running and local.isdisjoint(Poly.of(op.count).values())
    }
    return {
        op: accesses
        for op, accesses in walks.items()
        if accesses
        and context.assumptions.exceeds(
            Poly.of(op.count) * _rows_in_trip(accesses), context.policy.short_column
        )
    }


def _trips_in_band(serial: For, accesses: list[Accessor], context: Scheduling) -> int:
    policy = context.policy
    most = policy.band_rows // _rows_in_trip(accesses), policy.unrolled_walk // cost(serial.body)
    return max(min(most), 1)


def _rows_in_trip(accesses: list[Accessor]) -> int:
    return max(Counter((type(access), access.buffer) for access in accesses).values())


class _Bander:
    """Gives each walk, and each stretch of code between walks, a lane loop of its own."""

    def __init__(self, lanes: LaneLoop, size: int, context: Scheduling) -> None:
        self._lanes, self._size, self._builder = lanes, Poly.of(size), Builder()
        self._walks = _column_walks(lanes, context)
        self._access, self._written = Access(lanes.span), effects(lanes.body).writes
        self._kept: dict[Value | Cell, Buffer] = {}

    def write(self) -> Block:
        builder, body = self._builder, self._lanes.body
        phases = [
            tuple(ops) for _, ops in groupby(body, lambda op: op if op in self._walks else None)
        ]
        for phase in phases:
            for each in self._needs(phase)[1]:
                if each not in self._kept:
                    name, span = each.name or "carried", self._lanes.span
                    self._kept[each] = allocate(builder, name, each.elem, (self._size,), span)
        for phase in phases:
            if isinstance(serial := phase[0], For) and serial in self._walks:
                count = Poly.of(serial.count)
                with builder.loop(count, "band") as band, self._each_lane(phase) as lane:
                    lane.bind([serial.index], [band])
                    lane.inline(serial.body)
            else:
                with self._each_lane(phase) as lane:
                    lane.inline(phase)
        return tuple(builder.ops)

    def _needs(self, phase: Block) -> tuple[Block, list[Value | Cell]]:
        """Of the code before `phase`: what it does again, and what must be kept for it."""
        body, again, kept = self._lanes.body, list[Op](), list[Value | Cell]()
        wanted = {*free_values(phase), *(each for op in walk(phase) for each in state(op))}
        for op in reversed(body[: body.index(phase[0])]):
            made = [each for each in _made_by(op) if each in wanted]
            is_repeatable = isinstance(op, Compute) or (
                isinstance(op, Load) and op.buffer not in self._written
            )
            if made and is_repeatable:
                again.append(op)
                wanted.update(free_values((op,)))
            else:
                kept += made
        return tuple(reversed(again)), kept

    @contextmanager
    def _each_lane(self, phase: Block) -> Iterator[Rewriter]:
        builder, lanes, lane = self._builder, self._lanes, Rewriter(self._builder)
        again, kept = self._needs(phase)
        with lane.like(lanes, lanes.extents) as indices:
            lane.bind(lanes.indices, indices)
            at = (flatten(map(Poly.of, indices), lanes.extents),)
            for each in kept:
                value = builder.load(self._kept[each], at, self._access)
                lane.replacements[each] = (
                    builder.declare(value) if isinstance(each, Cell) else value
                )
            lane.inline(again)
            yield lane
            changed = {*effects(phase).writes, *(each for op in phase for each in _made_by(op))}
            for each, tile in self._kept.items():
                if each in changed:
                    copy = lane.mapped(each)
                    value = builder.get(copy) if isinstance(copy, Cell) else copy
                    builder.emit(Store(tile, at, value, self._access))


def _made_by(op: Op) -> tuple[Value | Cell, ...]:
    if isinstance(op, Declare):
        return (op.cell,)
    return () if op.nested else tuple(definitions(op))
