"""Gives each tile of a launch its storage, in the space that the layout names."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from klc.compiler.lane.matrices import PANEL_BYTES
from klc.compiler.lane.ops import Global, Memory, Private, Shared
from klc.compiler.schedule.extents import MODEST_EXTENT
from klc.compiler.schedule.geometry import SCRATCH_ALIGNMENT, packed_strides
from klc.compiler.schedule.layout.layouts import TileLayout
from klc.compiler.schedule.lower.context import Lowering
from klc.compiler.schedule.lower.storage import Storage, panel_strides
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Check, Index, Opcode
from klc.lang.ir.poly import ZERO, Poly, Quotient
from klc.lang.ir.values import Buffer, Dimension, Value

_LEAST_ROOM = 4096
"""For an extent that nothing bounds, to which the kernel's dimensions are added."""
_SPACE_NAMES = {
    "registers": "registers",
    "private": "the stack",
    "shared": "shared memory",
    "staged": "shared memory, in stages",
    "scratch": "scratch",
}


class GroupNumbers(NamedTuple):
    in_block: Poly
    in_flight: Poly
    """Among all the groups that can run at once."""


@dataclass(frozen=True)
class ScratchTile:
    """A tile with a slot in scratch for each group that can run at once."""

    elem: Elem
    shape: Index
    """The most that it can be, in the host's terms."""
    address: Value
    pitch: Value
    """The bytes from one slot to the next. The host supplies this and `address`."""
    open_axes: tuple[int, ...] = ()
    """Where `shape` is only a bound."""


class Tiles:
    def __init__(
        self,
        layouts: Mapping[Buffer, TileLayout],
        groups_in_block: int,
        host_values: Set[Value],
        context: Lowering,
    ) -> None:
        self.scratch: dict[Buffer, ScratchTile] = {}
        self._layouts, self._groups_in_block = layouts, groups_in_block
        self._host_values, self._context = host_values, context
        sizes = {tile: each.size or 0 for tile, each in layouts.items() if each.space == "staged"}
        # A swizzle repeats after so many bytes, and each tile must start where it does.
        sizes = {tile: size + -size % (8 * PANEL_BYTES) for tile, size in sizes.items()}
        self._staged_origins = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
        self.staged = Shared("operands", sum(sizes.values()), is_dynamic=True)

    def of_group(
        self, builder: Builder, tile: Buffer, shape: Index, group: GroupNumbers
    ) -> tuple[Storage, list[Check]]:
        """The storage of a tile in group scope, and the checks that it has room."""
        layout = self._layouts[tile]
        self._context.note(tile.span, f"tile `{tile.name}` lives in {_SPACE_NAMES[layout.space]}")
        memory: Memory
        origin, checks, is_private = ZERO, [], not self._context.target.is_gpu
        if layout.size is None:
            room = tuple(self._room(builder.facts, extent) for extent in shape)
            open_axes = tuple(axis for axis, extent in enumerate(shape) if extent != room[axis])
            memory, origin = self._in_scratch(builder, tile, room, group, open_axes)
            checks = [_fits(builder, tile, *pair) for pair in zip(shape, room, strict=True)]
        elif layout.space == "staged":
            memory, origin = self.staged, self.stage_origin(tile, ZERO)
        elif layout.space == "shared":
            memory = Shared(tile.name, layout.size * self._groups_in_block)
            origin = group.in_block * layout.size
        else:
            memory, is_private = Private(tile.name, layout.size), True
        panels = layout.panels
        strides = panel_strides(tile, panels) if panels else packed_strides(shape, tile.elem.size)
        return Storage(memory, strides, origin, is_private, panels), checks

    def stage_origin(self, tile: Buffer, stage: Poly) -> Poly:
        """Where one of the copies of a staged tile starts."""
        layout = self._layouts[tile]
        return stage * ((layout.size or 0) // layout.stages) + self._staged_origins[tile]

    def of_lanes(self, builder: Builder, tile: Buffer, lane: Value, group: GroupNumbers) -> Storage:
        """The lanes' copies are interleaved, so a subscript that they share is one wide access."""
        layout, size = self._layouts[tile], tile.elem.size
        assert layout.lane_shape is not None and layout.size is not None
        self._context.note(tile.span, f"tile `{tile.name}` is private to each lane")
        memory: Global | Private = Private(tile.name, layout.size)
        origin = ZERO
        if layout.space == "scratch":
            memory, origin = self._in_scratch(builder, tile, (Poly.of(layout.size // size),), group)
        strides = packed_strides(tuple(map(Poly.of, layout.lane_shape)), size * lane.lanes)
        return Storage(memory, strides, origin + Poly.of(lane) * size, is_private=True)

    def _in_scratch(
        self,
        builder: Builder,
        tile: Buffer,
        room: Index,
        group: GroupNumbers,
        open_axes: tuple[int, ...] = (),
    ) -> tuple[Global, Poly]:
        fresh = ScratchTile(tile.elem, room, Value(Elem.I64), Value(Elem.I64), open_axes)
        scratch = self.scratch.setdefault(tile, fresh)
        for value in scratch.address, scratch.pitch:
            builder.facts.assume_multiple(value, SCRATCH_ALIGNMENT)
        return Global(tile.name, scratch.address, False), group.in_flight * Poly.of(scratch.pitch)

    def _room(self, facts: Facts, extent: Poly) -> Poly:
        """A bound on `extent` that the host can compute; failing that, all dimensions summed."""
        if (bound := self._host_bound(facts, extent)) is not None:
            return bound
        inputs = self._context.schedule.guards.inputs
        return sum((Poly.of(v) for v in inputs if isinstance(v, Dimension)), Poly.of(_LEAST_ROOM))

    def _host_bound(self, facts: Facts, poly: Poly) -> Poly | None:
        inner = [
            atom for atom in poly.atoms() if not set(Poly.of(atom).values()) <= self._host_values
        ]
        if not inner:
            return poly
        # The newest first, since the prover bounds each atom by older ones.
        atom = max(inner, key=lambda each: each.age)
        slope, rest = poly.split(atom)
        if facts.nonnegative(slope):
            bounds = list(facts.upper_bounds(atom))
            if isinstance(atom, Quotient) and (atom.denominator.constant or 0) > 0:
                most = self._host_bound(facts, atom.numerator)
                bounds += [] if most is None else [most // atom.denominator]
        else:
            bounds = [Poly.of(facts.interval(Poly.of(atom))[0])] if facts.at_most(slope, 0) else []
        modest = (bound for bound in bounds if abs(bound.offset) <= MODEST_EXTENT)
        found = (self._host_bound(facts, slope * bound + rest) for bound in modest)
        return next((bound for bound in found if bound is not None), None)


def _fits(builder: Builder, tile: Buffer, extent: Poly, room: Poly) -> Check:
    message = "this tile has {} elements along one axis, but there is room for only {}"
    values = builder.index(extent), builder.index(room)
    return Check(builder.compute(Opcode.LE, *values), message, values, tile.span)
