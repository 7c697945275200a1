"""Lowers a grid to a launch, and writes the host code that runs it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from klc.compiler.lane.ops import Global, Launch, Release, Reserve, Run, Shuffle
from klc.compiler.lane.passes import finish_body
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.extents import count_of
from klc.compiler.schedule.layout.barriers import insert_meetings
from klc.compiler.schedule.layout.layouts import Layout
from klc.compiler.schedule.loops import touches
from klc.compiler.schedule.lower.division import multiply_by_reciprocals
from klc.compiler.schedule.lower.groups import GroupLowering
from klc.compiler.schedule.lower.scratch import bytes_for
from klc.compiler.schedule.lower.storage import Storage
from klc.compiler.schedule.lower.team import Team
from klc.compiler.schedule.lower.tiles import Tiles
from klc.compiler.schedule.lower.vectorise import Workplace
from klc.lang.elements import Elem
from klc.lang.ir.ops import Atomic, Forall, Load, Opcode, While
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, find, free_values, walk
from klc.lang.ir.values import Buffer, Value


@dataclass(frozen=True)
class Host:
    """The place in the entry where a launch is run."""

    rewriter: Rewriter
    context: Context
    storage: Mapping[Buffer, Storage]
    workers: Value
    failure: Value


class GridLowering(ABC):
    """What the two kinds of device share. Each says how groups fall on its tasks or blocks."""

    def __init__(self, host: Host, grid: Forall, layout: Layout) -> None:
        context = self.context = host.context
        self.host, self.builder = host, host.rewriter.builder
        self.grid, self.layout = grid, layout
        self.extents = host.rewriter.mapped(grid.extents)
        self.total = count_of(self.builder, self.extents)
        self.tiles = Tiles(self.grid, self.layout, context)
        self.is_ordered = any(contains(op.head, Atomic) for op in find(grid.body, While))
        self.late: dict[Value, Value] = {}
        """Captures that the host can work out only once the body is written."""

    @abstractmethod
    def write_body(self, number: Poly, worker: Poly) -> None:
        """Writes one task or one thread, which calls `write_group` for its groups."""

    @abstractmethod
    def finish(self, pitches: list[Value]) -> tuple[Poly, Poly]:
        """How many tasks or blocks to run, and how many groups can run at once."""

    def run(self, kernel: str, position: int) -> Launch:
        builder, layout, on_gpu = self.builder, self.layout, self.context.target.is_gpu
        number, worker = Value(Elem.I64, "number"), Value(Elem.I64, "worker")
        with builder.block() as ops:
            self.context.assumptions.teach(builder.facts)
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
        if on_gpu and any(op.effect.stops for op in walk(body)):
            captures.insert(0, self.host.failure)
        body = finish_body(body, self.context.target, 0 if contains(body, Shuffle) else 64)
        label, threads = self.grid.label, layout.block_threads
        name = re.sub("[^0-9A-Za-z]+", "_", f"{kernel}_{label}" if label else kernel)[:200]
        self.context.note(self.grid.span, f"launch {position + 1}{_blocks(layout) * on_gpu}")
        launch = Launch(
            f"kl_{name}_{position}", label or kernel, tuple(captures), number, worker, body,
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


def _as_seen(storage: Storage, read_only: bool) -> Storage:
    assert isinstance(storage.memory, Global)
    return replace(storage, memory=replace(storage.memory, read_only=read_only))


def _blocks(layout: Layout) -> str:
    clusters = f", in clusters of {layout.cluster}" if layout.cluster > 1 else ""
    sharing = f", {layout.groups} groups in each" if layout.groups > 1 else ""
    return f": blocks of {layout.block_threads} threads{clusters}{sharing}"
