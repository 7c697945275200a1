"""Lowers device scope to the entry that the host runs."""

from __future__ import annotations

from collections.abc import Iterable

from klc.compiler.lane.ops import Fetch, Global, Launch, Plan, Read, Release, Reserve
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.geometry import SCRATCH_ALIGNMENT, packed_strides
from klc.compiler.schedule.lower.cpu_launch import CpuLaunch
from klc.compiler.schedule.lower.gpu_launch import GpuLaunch
from klc.compiler.schedule.lower.launches import Host
from klc.compiler.schedule.lower.scalars import ScalarLowering
from klc.compiler.schedule.lower.scratch import bytes_for
from klc.compiler.schedule.lower.storage import Storage, locate
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Allocate, Block, Forall, Load, Op
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import free_values
from klc.lang.ir.values import Buffer, Value

_SMALL_BYTES = 4096
"""Buffers up to this constant size share one allocation."""


def lower_host(name: str, body: Block, context: Context) -> Plan:
    lowering = _HostLowering(name, context)
    builder, assumptions = lowering.builder, context.assumptions
    lowering.inline(body)
    entry = remove_dead_code(tuple(builder.ops))
    if lowering.arena_size:
        entry = (Reserve(lowering.arena, builder.index(lowering.arena_size)), *entry)
    used = set(free_values(entry))
    return Plan(
        name=name,
        target=context.target,
        inputs={value: slot for value, slot in assumptions.inputs.items() if value in used},
        workers=lowering.host.workers,
        failure=lowering.host.failure,
        body=entry,
        launches=tuple(lowering.launches),
        needs=tuple(assumptions.needs),
        prefers=tuple(assumptions.prefers),
        sites=tuple(context.sites),
        notes=tuple(context.notes),
    )


class _HostLowering(ScalarLowering):
    def __init__(self, name: str, context: Context) -> None:
        super().__init__(Builder(), context, polls=True)
        self._name = name
        self._storage = {
            buffer: Storage(Global(buffer.name, address, False), context.geometry.strides(buffer))
            for buffer, address in context.geometry.addresses.items()
        }
        workers, failure = Value(Elem.I64, "workers"), Value(Elem.I64, "failure")
        self.host = Host(self, context, self._storage, workers, failure)
        self.launches: list[Launch] = []
        self.arena, self.arena_size = Value(Elem.I64, "arena"), 0
        self.builder.facts.assume_multiple(self.arena, SCRATCH_ALIGNMENT)
        context.assumptions.teach(self.builder.facts)
        self._reserved = 0

    def inline(self, block: Iterable[Op]) -> None:
        outer, self._reserved = self._reserved, 0
        super().inline(block)
        self.builder.ops.extend(Release() for _ in range(self._reserved))
        self._reserved = outer

    def visit(self, op: Op) -> None:
        match op:
            case Forall():
                lowering = (GpuLaunch if self.context.target.is_gpu else CpuLaunch)(self.host, op)
                self.launches.append(lowering.run(self._name, len(self.launches)))
            case Allocate():
                self._storage[op.buffer] = self._allocate(op.buffer)
            case Load():
                self.replacements[op.result] = self._fetch(op)
            case _:
                super().visit(op)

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
