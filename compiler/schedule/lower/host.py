"""Lowering: writes a schedule as lane IR, starting from the entry that the host runs."""

from __future__ import annotations

from collections.abc import Iterable

from klc.compiler.lane.ops import Fetch, Global, Launch, Plan, Read, Release, Reserve
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.geometry import SCRATCH_ALIGNMENT, packed_strides
from klc.compiler.schedule.layout.layouts import Blocks, Schedule
from klc.compiler.schedule.lower.context import Lowering
from klc.compiler.schedule.lower.cpu_launch import CpuLaunch
from klc.compiler.schedule.lower.gpu_launch import GpuLaunch
from klc.compiler.schedule.lower.launches import GridLowering, HostScope
from klc.compiler.schedule.lower.scalars import ScalarLowering
from klc.compiler.schedule.lower.scratch import bytes_for
from klc.compiler.schedule.lower.storage import Storage, locate
from klc.compiler.schedule.ops import Grid
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Allocate, Load, Op
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import free_values
from klc.lang.ir.values import Buffer, Value

_SMALL_BYTES = 4096
"""Buffers up to this constant size share one allocation."""


def lower(schedule: Schedule) -> Plan:
    context = Lowering(schedule)
    lowering = _HostLowering(context)
    builder, guards = lowering.builder, schedule.guards
    lowering.inline(schedule.kernel.body)
    entry = remove_dead_code(tuple(builder.ops))
    if lowering.arena_size:
        entry = (Reserve(lowering.arena, builder.index(lowering.arena_size)), *entry)
    used = set(free_values(entry))
    return Plan(
        name=schedule.kernel.name,
        target=context.target,
        inputs={value: slot for value, slot in guards.inputs.items() if value in used},
        workers=schedule.workers,
        failure=lowering.host.failure,
        body=entry,
        launches=tuple(lowering.launches),
        needs=tuple(guards.needs),
        prefers=tuple(guards.prefers),
        sites=tuple(context.sites),
        notes=tuple(context.notes),
    )


class _HostLowering(ScalarLowering):
    def __init__(self, context: Lowering) -> None:
        super().__init__(Builder(), context)
        constants, geometry = context.schedule.guards.constants, context.geometry
        self.bind(constants, map(Poly.of, constants.values()))
        self._storage = {
            each: Storage(Global(each.name, address, False), self.mapped(geometry.strides(each)))
            for each, address in geometry.addresses.items()
        }
        self.host = HostScope(self, context, self._storage, Value(Elem.I64, "failure"))
        self.launches: list[Launch] = []
        self.arena, self.arena_size = Value(Elem.I64, "arena"), 0
        self.builder.facts.assume_multiple(self.arena, SCRATCH_ALIGNMENT)
        context.schedule.guards.teach(self.builder.facts)
        self._reserved = 0

    def inline(self, block: Iterable[Op]) -> None:
        outer, self._reserved = self._reserved, 0
        super().inline(block)
        self.builder.ops.extend(Release() for _ in range(self._reserved))
        self._reserved = outer

    def visit(self, op: Op) -> None:
        match op:
            case Grid():
                self.launches.append(self._lowering_of(op).run(len(self.launches)))
            case Allocate():
                self._storage[op.buffer] = self._allocate(op.buffer)
            case Load():
                self.replacements[op.result] = self._fetch(op)
            case _:
                super().visit(op)

    def _lowering_of(self, grid: Grid) -> GridLowering:
        workers = self.context.schedule.layouts[grid].workers
        if isinstance(workers, Blocks):
            return GpuLaunch(self.host, grid, workers)
        return CpuLaunch(self.host, grid, workers)

    def _allocate(self, buffer: Buffer) -> Storage:
        builder, shape, size = self.builder, self.mapped(buffer.shape), buffer.elem.size
        strides, elements = packed_strides(shape, size), product(shape).constant
        if elements is not None and 0 <= elements * size <= _SMALL_BYTES:
            origin = Poly.of(self.arena_size)
            self.arena_size += (elements * size // 16 + 1) * 16
            return Storage(Global(buffer.name, self.arena, False), strides, origin)
        address = Value(Elem.I64, buffer.name)
        builder.emit(Reserve(address, bytes_for(builder, shape, size)))
        builder.facts.assume_multiple(address, SCRATCH_ALIGNMENT)
        self._reserved += 1
        self.context.note(buffer.span, f"`{buffer.name}` lives in scratch")
        return Storage(Global(buffer.name, address, False), strides)

    def _fetch(self, op: Load) -> Value:
        builder, slot, result = self.builder, self._storage[op.buffer], Value(op.buffer.elem)
        if self.context.target.is_gpu:
            builder.emit(Fetch(result, builder.index(Poly.of(self.arena) + slot.origin)))
            self.context.note(op.access.span, "the host waits for the device")
        else:
            builder.emit(Read(result, locate(builder, slot.memory, slot.origin, result.elem.size)))
        return result
