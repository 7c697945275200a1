"""Lowers a grid to a launch, and writes the host code that runs it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from klc.compiler.lane.ops import Global, Launch, Release, Reserve, Run
from klc.compiler.lane.passes import finish_body
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.extents import count_of, lesser
from klc.compiler.schedule.layout.layouts import Blocks, Tasks
from klc.compiler.schedule.loops import accesses_in
from klc.compiler.schedule.lower.context import Lowering
from klc.compiler.schedule.lower.division import shorten_divisions
from klc.compiler.schedule.lower.groups import GroupLowering
from klc.compiler.schedule.lower.products.producer import Producer
from klc.compiler.schedule.lower.scratch import bytes_for
from klc.compiler.schedule.lower.storage import Storage
from klc.compiler.schedule.lower.team import Team
from klc.compiler.schedule.lower.tiles import GroupNumbers, ScratchTile, Tiles
from klc.compiler.schedule.lower.vectorise import GroupScope, Vectoriser
from klc.compiler.schedule.ops import Grid
from klc.lang.elements import Elem
from klc.lang.ir.ops import Index, Load, Opcode
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import free_values, operands, walk
from klc.lang.ir.values import Buffer, Value


@dataclass(frozen=True)
class HostScope:
    """The place in the entry where a launch is run."""

    rewriter: Rewriter
    context: Lowering
    storage: Mapping[Buffer, Storage]
    failure: Value


class GridLowering(ABC):
    """What the two kinds of device share. Each says how groups fall on its tasks or blocks."""

    def __init__(self, host: HostScope, grid: Grid, blocks: Blocks) -> None:
        """To a CPU, `blocks` are single threads."""
        context = self.context = host.context
        self.host, self.builder = host, host.rewriter.builder
        self.grid, self.layout, self.blocks = grid, context.schedule.layouts[grid], blocks
        self.extents = host.rewriter.mapped(grid.extents)
        self.total = count_of(self.builder, self.extents)
        self.workers = Poly.of(context.schedule.workers)
        self._tiles = Tiles(self.layout.tiles, blocks.groups, self._host_values(), context)
        self.producer = (
            Producer(host.rewriter, host.storage, self.layout, blocks) if blocks.producers else None
        )
        self.late: dict[Value, Value] = {}
        """Captures that the host can work out only once the body is written."""

    @abstractmethod
    def write_body(self, number: Poly, worker: Poly) -> None:
        """Writes one task or one thread, which calls `write_group` for its groups."""

    @abstractmethod
    def finish(self, pitches: list[Value]) -> tuple[Poly, Poly]:
        """How many tasks or blocks to run, and how many groups can run at once."""

    def run(self, position: int) -> Launch:
        """Writes the host's code for the launch that comes at `position` in the plan."""
        builder, target = self.builder, self.context.target
        number, worker = Value(Elem.I64, "number"), Value(Elem.I64, "worker")
        with builder.block() as ops:
            builder.facts.assume_index(Poly.of(number), Poly.of(1 << (31 if target.is_gpu else 48)))
            self.write_body(Poly.of(number), Poly.of(worker))
        body = remove_dead_code(tuple(ops))
        count = self._reserve_scratch()
        if target.is_gpu:
            hosts = set(free_values(body)) - {number, worker, *self.late}
            body = shorten_divisions(body, hosts, builder)
        maps = self.producer.maps if self.producer else ()
        captures = [value for value in free_values(body) if value not in (number, worker, *maps)]
        if target.is_gpu and any(op.effect.stops for op in walk(body)):
            captures.insert(0, self.host.failure)
        kernel, label = self.context.schedule.kernel.name, self.grid.label
        name = re.sub("[^0-9A-Za-z]+", "_", f"{kernel}_{label}" if label else kernel)[:200]
        size = _describe(self.blocks) if target.is_gpu else ""
        self.context.note(self.grid.span, f"launch {position + 1}{size}")
        launch = Launch(
            symbol=f"kl_{name}_{position}",
            label=label or kernel,
            captures=tuple(captures),
            number=number,
            worker=worker,
            body=finish_body(body, target, builder.facts, self.blocks.early_bytes),
            threads=self.blocks.block_threads,
            cluster=self.blocks.cluster,
            resident=self.blocks.resident,
            ordered=self.grid.looks_back,
            ascending=isinstance(self.layout.workers, Tasks) and self.layout.workers.ascending,
            tensor_maps=maps,
            dynamic_bytes=self._tiles.staged.size,
        )
        args = tuple(self.late.get(value, value) for value in (*captures, *maps))
        builder.emit(Run(launch, builder.index(count), args))
        builder.ops.extend(Release() for _ in self._tiles.scratch)
        return launch

    def write_group(self, group: Poly, numbers: GroupNumbers, rank: Poly, thread: Poly) -> None:
        """`rank` numbers the threads of the group, and `thread` those of the block."""
        builder, blocks, body = self.builder, self.blocks, self.grid.body
        written = {access.buffer for access in accesses_in(body) if not isinstance(access, Load)}
        storage = {
            buffer: _as_seen(storage, read_only=buffer not in written)
            for buffer, storage in self.host.storage.items()
        }
        replacements: Any = ChainMap({}, self.host.rewriter.replacements)
        scope = GroupScope(builder, self.context, storage, self._tiles, numbers, replacements)
        combine, place = Vectoriser(scope).combine, (blocks.cluster, rank, thread)
        team = Team(builder, combine, blocks.threads, *place, blocks.move_together)
        used = {value for op in walk(body) for value in operands(op)}
        lowering = GroupLowering(scope, team, self.layout, used, self.producer)
        lowering.bind(self.grid.indices, self._coordinates(group))
        with team.repeating() if blocks.takes_turns else nullcontext():
            lowering.inline(body)

    def _reserve_scratch(self) -> Poly:
        """Gives how many tasks or blocks to run, which the size of their scratch may limit."""
        builder, tiles = self.builder, self._tiles.scratch.values()
        pitches = [bytes_for(builder, self._room(tile), tile.elem.size) for tile in tiles]
        count, in_flight = self.finish(pitches)
        for tile, pitch in zip(tiles, pitches, strict=True):
            self.late[tile.pitch], self.late[tile.address] = pitch, Value(Elem.I64)
            size = bytes_for(builder, (in_flight, Poly.of(pitch)), 1)
            builder.emit(Reserve(self.late[tile.address], size))
        return count

    def _room(self, tile: ScratchTile) -> Index:
        if self.grid.longest is None or len(tile.shape) == 1:
            return tile.shape
        longest = Poly.of(self.host.rewriter.mapped(self.grid.longest))
        return tuple(
            lesser(self.builder, extent, longest) if axis in tile.open_axes else extent
            for axis, extent in enumerate(tile.shape)
        )

    def _host_values(self) -> set[Value]:
        """The integers that the grid can mention, and the host knows."""
        used = (value for value in free_values((self.grid,)) if value.elem is Elem.I64)
        known = (Poly.of(self.host.rewriter.mapped(value)) for value in used)
        return {*self.context.schedule.guards.inputs, *(v for poly in known for v in poly.values())}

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


def _describe(blocks: Blocks) -> str:
    clusters = f", in clusters of {blocks.cluster}" if blocks.cluster > 1 else ""
    sharing = f", {blocks.groups} groups in each" if blocks.groups > 1 else ""
    return f": blocks of {blocks.block_threads} threads{clusters}{sharing}"
