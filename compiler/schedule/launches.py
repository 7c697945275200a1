"""Lowers a grid to a launch, and writes the host code that runs it."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from klc.compiler.lane import Fail, Global, Launch, Poll, Release, Reserve, Run
from klc.compiler.passes.cost import cost
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.chunks import TASK_COST, clipped, count_of
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.cpu_layout import cpu_layout
from klc.compiler.schedule.division import Reciprocal, multiply_by_reciprocals
from klc.compiler.schedule.gpu_layout import gpu_layout
from klc.compiler.schedule.groups import GroupLowering
from klc.compiler.schedule.loops import outermost_loops, touches
from klc.compiler.schedule.meetings import insert_meetings
from klc.compiler.schedule.scratch import bytes_for
from klc.compiler.schedule.storage import Storage
from klc.compiler.schedule.team import Team
from klc.compiler.schedule.tiles import Tiles
from klc.compiler.schedule.vectorise import Workplace
from klc.lang.elements import Elem
from klc.lang.ir.ops import Atomic, Check, Forall, Load, Opcode, While
from klc.lang.ir.poly import ONE, ZERO, Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, defined_in, find, free_values
from klc.lang.ir.values import TRUE, Buffer, Value

_SCRATCH_BUDGET = 1 << 28
"""A GPU runs fewer groups at once rather than take more than this for their tiles."""
_TASKS_PER_THREAD = 4
"""Prefetching wants long tasks, but sharing out the work wants several for each thread."""


@dataclass(frozen=True)
class Host:
    """The place in the entry where a launch is run."""

    rewriter: Rewriter
    context: Context
    storage: Mapping[Buffer, Storage]
    workers: Value
    failure: Value


def run_launch(host: Host, grid: Forall, kernel: str, position: int) -> Launch:
    lowering = _GpuLaunch(host, grid) if host.context.target.is_gpu else _CpuLaunch(host, grid)
    name = f"{kernel}_{grid.label}" if grid.label else kernel
    symbol = f"kl_{re.sub('[^0-9A-Za-z]+', '_', name)[:200]}_{position}"
    launch = lowering.run(symbol, grid.label or kernel)
    host.context.note(grid.span, f"launch {position + 1}{lowering.summary()}")
    return launch


class _Launch:
    def __init__(self, host: Host, grid: Forall) -> None:
        context = self.context = host.context
        self.host, self.builder = host, host.rewriter.builder
        self.grid, self.layout = (gpu_layout if context.target.is_gpu else cpu_layout)(
            grid, context
        )
        self.extents = host.rewriter.mapped(grid.extents)
        self.total = count_of(self.builder, self.extents)
        self.tiles = Tiles(self.grid, self.layout, context)
        self.is_ordered = any(contains(op.head, Atomic) for op in find(grid.body, While))
        self.late: dict[Value, Value] = {}
        """Captures that the host can work out only once the body is written."""

    def summary(self) -> str:
        return ""

    def prepare(self) -> None:
        """Writes host values that the body needs."""

    def write_body(self, number: Poly, worker: Poly) -> None:
        raise NotImplementedError

    def finish(self, pitches: list[Value]) -> tuple[Poly, Poly]:
        """How many tasks or blocks to run, and how many groups can run at once."""
        raise NotImplementedError

    def run(self, symbol: str, label: str) -> Launch:
        builder, layout, on_gpu = self.builder, self.layout, self.context.target.is_gpu
        self.prepare()
        self.context.assumptions.teach(builder.facts)
        number, worker = Value(Elem.I64, "number"), Value(Elem.I64, "worker")
        with builder.block() as ops:
            builder.facts.assume_index(Poly.of(number), Poly.of(1 << (31 if on_gpu else 48)))
            self.write_body(Poly.of(number), Poly.of(worker))
        body = remove_dead_code(tuple(ops))
        pitches = [bytes_for(builder, tile.shape, tile.elem.size) for tile in self.tiles.scratch]
        count, slots = self.finish(pitches)
        for tile, pitch in zip(self.tiles.scratch, pitches, strict=True):
            self.late[tile.pitch], self.late[tile.address] = pitch, Value(Elem.I64)
            size = bytes_for(builder, (slots, Poly.of(pitch)), 1)
            builder.emit(Reserve(self.late[tile.address], size))
        if on_gpu:
            hosts = set(free_values(body)) - {number, worker, *self.late}
            body = multiply_by_reciprocals(body, hosts, builder)
        captures = [value for value in free_values(body) if value not in (number, worker)]
        if on_gpu and contains(body, Fail, Poll):
            captures.insert(0, self.host.failure)
        threads = layout.block_threads
        launch = Launch(
            symbol, label, tuple(captures), number, worker, body,
            threads, layout.cluster, layout.resident, self.is_ordered,
        )  # fmt: skip
        args = tuple(self.late.get(value, value) for value in captures)
        builder.emit(Run(launch, builder.index(count), args))
        builder.ops.extend(Release() for _ in pitches)
        return launch

    def write_group(self, group: Poly, team: Team, numbers: tuple[Poly, Poly], polls: bool) -> None:
        builder, body = self.builder, self.grid.body
        written = {access.buffer for access in touches(body) if not isinstance(access, Load)}
        storage = {
            buffer: _as_seen(storage, read_only=buffer not in written)
            for buffer, storage in self.host.storage.items()
        }
        replacements: Any = ChainMap({}, self.host.rewriter.replacements)
        place = Workplace(builder, self.context, storage, polls, replacements)
        lowering = GroupLowering(place, team, self.layout, self.tiles, numbers)
        lowering.bind(self.grid.indices, self._coordinates(group))
        if team.size > 1:
            private = {*self.layout.registers, *self.tiles.in_lanes}
            body = insert_meetings(body, private, repeats=self.tiles.needs_scratch)
        lowering.lower(body)

    def _coordinates(self, group: Poly) -> list[Poly]:
        builder, coordinates = self.builder, []
        for axis in reversed(range(len(self.extents))):
            extent = self.extents[axis]
            if extent == 1:
                coordinate = ZERO
            elif product(self.extents[:axis]) == 1:
                coordinate = group
            else:
                group, coordinate = map(Poly.of, self.divide(builder.index(group), extent))
            builder.facts.assume_index(coordinate, extent)
            coordinates.append(coordinate)
        return coordinates[::-1]

    def divide(self, group: Value, extent: Poly) -> tuple[Value, Value]:
        compute, divisor = self.builder.compute, self.builder.index(extent)
        return compute(Opcode.FLOORDIV, group, divisor), compute(Opcode.MOD, group, divisor)

    def extreme(self, opcode: Opcode, left: Poly | int, right: Poly | int) -> Poly:
        return Poly.of(self.builder.relate(opcode, left, right))


class _CpuLaunch(_Launch):
    """A task runs enough consecutive groups to be worth handing to a thread."""

    def prepare(self) -> None:
        self._each = ONE
        if self.total != 1 and not self.is_ordered:
            work = self.extreme(Opcode.MAX, self._work(), 1)
            self._each = self.extreme(Opcode.MAX, Poly.of(TASK_COST) // work, 1)
        if self.layout.ahead is not None:
            shares = self.total // (Poly.of(self.host.workers) * _TASKS_PER_THREAD)
            self._each = self.extreme(Opcode.MAX, self._each, self.extreme(Opcode.MIN, shares, 16))

    def write_body(self, number: Poly, worker: Poly) -> None:
        builder = self.builder
        team = Team(builder, 1, 1, ZERO, ZERO)
        if self._each == 1 and self.layout.ahead is None:
            self.write_group(number, team, (ZERO, worker), polls=True)
            return
        count = clipped(builder, self._each, number, self.total)
        with builder.loop(count, "group") as index:
            if self.layout.ahead is not None:
                ahead = builder.relate(Opcode.MIN, count - Poly.of(index) - 1, 1)
                self.host.rewriter.replacements[self.layout.ahead] = ahead
            self.write_group(number * self._each + Poly.of(index), team, (ZERO, worker), polls=True)

    def finish(self, pitches: list[Value]) -> tuple[Poly, Poly]:
        return self.total.ceil_div(self._each), Poly.of(self.host.workers)

    def _work(self) -> Poly:
        """The cost of one group, with the real length of each loop that the host knows."""
        body, interval = self.grid.body, self.context.assumptions.facts.interval
        local, work = {*self.grid.indices, *defined_in(body)}, Poly.of(cost(body))
        for loop in outermost_loops(body):
            iterations = ONE
            for extent in loop.extents:
                if local.isdisjoint(extent.values()):
                    iterations *= self.host.rewriter.mapped(extent)
                elif (most := interval(extent)[1]) < 1 << 30:
                    iterations *= most
            work += iterations * cost(loop.body)
        return work


class _GpuLaunch(_Launch):
    """A block for each group or few, unless their tiles are in scratch: then blocks take turns."""

    def prepare(self) -> None:
        """Where a group is a block, its number is small, and so is each extent of the grid."""
        is_block = self.layout.groups == 1 and not self.tiles.needs_scratch
        self._reciprocals = {
            extent: Reciprocal(self.builder, self.builder.index(extent))
            for extent in self.extents[1:]
            if is_block and extent.constant is None
        }

    def divide(self, group: Value, extent: Poly) -> tuple[Value, Value]:
        if extent in self._reciprocals:
            return self._reciprocals[extent].divide(self.builder, group)
        return super().divide(group, extent)

    def summary(self) -> str:
        layout = self.layout
        clusters = f", in clusters of {layout.cluster}" if layout.cluster > 1 else ""
        sharing = f", {layout.groups} groups in each" if layout.groups > 1 else ""
        return f": blocks of {layout.block_threads} threads{clusters}{sharing}"

    def write_body(self, number: Poly, worker: Poly) -> None:
        builder, layout = self.builder, self.layout
        builder.facts.assume_index(worker, Poly.of(layout.block_threads))

        def split(poly: Poly, size: int) -> tuple[Poly, Poly]:
            if size == 1:
                return poly, ZERO
            high = self.extreme(Opcode.SHR, poly, size.bit_length() - 1)
            return high, self.extreme(Opcode.AND, poly, size - 1)

        in_block, rank = split(worker, layout.threads) if layout.groups > 1 else (ZERO, worker)
        cluster, in_cluster = split(number, layout.cluster)
        team = Team(
            builder,
            layout.threads,
            layout.cluster,
            in_cluster * layout.block_threads + rank,
            worker,
        )
        slot = cluster * layout.groups + in_block
        polls = self.is_ordered and contains(self.grid.body, Check)
        if self.tiles.needs_scratch:
            self._slots = Value(Elem.I64, "slots")
            turns = (self.total - slot).ceil_div(Poly.of(self._slots))
            with builder.loop(turns, "turn") as turn, team.repeating():
                group = slot + Poly.of(turn) * Poly.of(self._slots)
                self.write_group(group, team, (in_block, slot), polls)
        else:
            exists = builder.relate(Opcode.LT, slot, self.total) if layout.groups > 1 else TRUE
            builder.branch(exists, lambda: self.write_group(slot, team, (in_block, slot), polls))

    def finish(self, pitches: list[Value]) -> tuple[Poly, Poly]:
        layout = self.layout
        clusters = self.total.ceil_div(layout.groups)
        if self.tiles.needs_scratch:
            each = sum(map(Poly.of, pitches), ONE) * layout.groups
            affordable = self.extreme(Opcode.MAX, Poly.of(_SCRATCH_BUDGET) // each, 1)
            useful = Poly.of(self.host.workers) * (2048 // layout.block_threads)
            clusters = self.extreme(
                Opcode.MIN, clusters, self.extreme(Opcode.MIN, affordable, useful)
            )
            self.late[self._slots] = self.builder.index(clusters * layout.groups)
        return clusters * layout.cluster, clusters * layout.groups


def _as_seen(storage: Storage, read_only: bool) -> Storage:
    assert isinstance(storage.memory, Global)
    return replace(storage, memory=replace(storage.memory, read_only=read_only))
