"""Places a group's tiles: in registers, in shared memory or on the stack, or else in scratch."""

from __future__ import annotations

import math
from dataclasses import dataclass

from klc.compiler.lane.ops import Global, Private, Shared
from klc.compiler.schedule.assumptions import powers_of_two
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.geometry import SCRATCH_ALIGNMENT, packed_strides
from klc.compiler.schedule.layout.layouts import Layout
from klc.compiler.schedule.loops import tiles_in
from klc.compiler.schedule.lower.storage import Storage
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Check, Forall, Index, Opcode
from klc.lang.ir.poly import Atom, Poly
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer, Dimension, Value, ages

_SHARED_BYTES = 40 * 1024
"""Of the 48 KB that every block may have. The rest is for exchanges."""
_STACK_BYTES = 128 * 1024
_LEAST_ROOM = 4096
_MODEST = 1 << 20


@dataclass(frozen=True)
class ScratchTile:
    """A tile with a slot in scratch for each group that can run at once."""

    elem: Elem
    shape: Index
    """The most that it can be, in the host's terms."""
    address: Value
    pitch: Value
    """The bytes from one slot to the next. The host supplies this and `address`."""


class Tiles:
    def __init__(self, grid: Forall, layout: Layout, context: Context) -> None:
        self.scratch: list[ScratchTile] = []
        self._layout, self._context = layout, context
        self._host_age = next(ages)
        self.in_lanes = {tile for loop in find(grid.body, Forall) for tile in tiles_in(loop.body)}
        self._near: dict[Buffer, int] = {}
        """The bytes of each tile that goes in shared memory or on the stack."""
        self.needs_scratch = False
        room = _SHARED_BYTES // layout.groups if context.target.is_gpu else _STACK_BYTES
        for tile in tiles_in(grid.body):
            if tile not in self.in_lanes and tile not in layout.registers:
                size = self._bounded_size(tile)
                if size is not None and size <= room and layout.cluster == 1:
                    self._near[tile], room = size, room - size
                else:
                    self.needs_scratch = True

    def place(
        self, builder: Builder, tile: Buffer, shape: Index, group: Poly, slot: Poly
    ) -> tuple[Storage, list[Check]]:
        """`group` counts within the block, and `slot` among all groups that run at once."""
        strides, on_gpu = packed_strides(shape, tile.elem.size), self._context.target.is_gpu
        checks = []
        if (spread := self._layout.registers.get(tile)) is not None:
            size = (spread.steps or 1) * spread.width * tile.elem.size
            storage, where = Storage(Private(tile.name, size), strides), "registers"
        elif tile in self._near and on_gpu:
            memory = Shared(tile.name, self._near[tile] * self._layout.groups)
            storage, where = Storage(memory, strides, group * self._near[tile]), "shared memory"
        elif tile in self._near:
            private = Private(tile.name, self._near[tile])
            storage, where = Storage(private, strides, is_private=True), "the stack"
        else:
            room = tuple(self._room(builder, extent) for extent in shape)
            scratch = ScratchTile(tile.elem, room, Value(Elem.I64), Value(Elem.I64))
            self.scratch.append(scratch)
            for value in scratch.address, scratch.pitch:
                builder.facts.assume_multiple(value, SCRATCH_ALIGNMENT)
            checks = [_fits(builder, tile, *pair) for pair in zip(shape, room, strict=True)]
            origin = slot * Poly.of(scratch.pitch)
            storage = Storage(
                Global(tile.name, scratch.address, False), strides, origin, not on_gpu
            )
            where = "scratch"
        self._context.note(tile.span, f"tile `{tile.name}` lives in {where}")
        return storage, checks

    def _bounded_size(self, tile: Buffer) -> int | None:
        assumptions, size = self._context.assumptions, tile.elem.size
        for extent in tile.shape:
            bound: int | None = assumptions.facts.interval(extent)[1]
            if bound is not None and bound > _MODEST:
                # A CPU's scratch is as quick as its stack, and is not worth a guard.
                classes = powers_of_two(16, _SHARED_BYTES) if self._context.target.is_gpu else []
                bound = assumptions.bound(extent, classes)
            if bound is None:
                return None
            size *= max(bound, 1)
        return math.ceil(size / 16) * 16

    def _room(self, builder: Builder, extent: Poly) -> Poly:
        """A bound on `extent` that the host can compute; failing that, all dimensions summed."""
        if (bound := self._host_bound(builder.facts, extent)) is not None:
            return bound
        inputs = self._context.assumptions.inputs
        return sum((Poly.of(v) for v in inputs if isinstance(v, Dimension)), Poly.of(_LEAST_ROOM))

    def _host_bound(self, facts: Facts, poly: Poly) -> Poly | None:
        inner = [atom for atom in poly.atoms() if not self._is_hosts(atom)]
        if not inner:
            return poly
        atom = max(inner, key=lambda each: each.age)
        slope, rest = poly.split(atom)
        if facts.nonnegative(slope):
            bounds = list(facts.upper_bounds(atom))
        else:
            bounds = [Poly.of(facts.interval(Poly.of(atom))[0])] if facts.at_most(slope, 0) else []
        modest = (bound for bound in bounds if abs(bound.terms.get((), 0)) <= _MODEST)
        found = (self._host_bound(facts, slope * bound + rest) for bound in modest)
        return next((bound for bound in found if bound is not None), None)

    def _is_hosts(self, atom: Atom) -> bool:
        return all(value.age < self._host_age for value in Poly.of(atom).values())


def _fits(builder: Builder, tile: Buffer, extent: Poly, room: Poly) -> Check:
    message = "this tile has {} elements along one axis, but there is room for only {}"
    values = builder.index(extent), builder.index(room)
    return Check(builder.compute(Opcode.LE, *values), message, values, tile.span)
