"""Gives each group its own copy of a small atomic tensor, when no one reads the old values."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce

from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.extents import powers_of_two
from klc.compiler.schedule.loops import accesses_in, tiles_in
from klc.compiler.schedule.ops import MERGEABLE, Grid, new_lane_loop
from klc.lang.elements import Elem
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Access, Atomic, Forall, If, Op, Opcode, Store
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find, operands, walk
from klc.lang.ir.values import Buffer, Value


def small_atomics(loop: Forall, context: Scheduling) -> tuple[list[Atomic], int]:
    """An update of each tensor that is worth copying, and the chunk size at which it pays."""
    used = {value for op in walk(loop.body) for value in operands(op)}
    own = tiles_in(loop.body)
    accesses = accesses_in(loop.body)
    chosen, elements, room = [], 0, context.policy.atomic_copy_bytes
    for buffer, first in {op.buffer: op for op in find(loop.body, Atomic)}.items():
        is_blind = all(
            isinstance(op, Atomic) and op.kind == first.kind and op.result not in used
            for op in accesses
            if op.buffer is buffer
        )
        if buffer in own or not is_blind or first.kind not in MERGEABLE:
            continue
        size = _bounded_size(buffer, context)
        if size is not None and size * buffer.elem.size <= room:
            chosen.append(first)
            elements, room = elements + size, room - size * buffer.elem.size
    copied = {op.buffer for op in chosen}
    each_iteration = max(sum(op.buffer in copied for op in accesses), 1)
    return chosen, elements * context.policy.updates_per_element // each_iteration


def with_private_copies(grid: Grid, updates: list[Atomic], context: Scheduling) -> Grid:
    """`grid` with each group updating copies of its own, and merging them at its end."""
    ways = context.choose("ways", grid.span, powers_of_two(1, 8), context.policy.atomic_ways)
    privatiser = _AtomicPrivatiser(ways)
    builder, identities = privatiser.builder, {}
    for op in updates:
        buffer, access = op.buffer, Access(op.access.span)
        [identities[op]] = builtin(Opcode(op.kind), buffer.elem).identity
        # Threads that update one column of different rows should meet different banks.
        padding = int(len(buffer.shape) > 1 and builder.facts.divisor(buffer.shape[-1]) % 2 == 0)
        shape = (Poly.of(ways), *buffer.shape[:-1], *(n + padding for n in buffer.shape[-1:]))
        copy = allocate(builder, buffer.name, buffer.elem, shape, access.span)
        with new_lane_loop(builder, buffer.shape, access.span) as indices:
            for way in range(ways):
                index = (Poly.of(way), *map(Poly.of, indices))
                builder.emit(Store(copy, index, identities[op], access))
        privatiser.copies[buffer] = copy
        context.note(access.span, f"each group updates its own copy of `{buffer.name}`")
    privatiser.inline(grid.body)
    for op, identity in identities.items():
        copy = privatiser.copies[op.buffer]
        with new_lane_loop(builder, op.buffer.shape, op.access.span, simd=1) as at:
            index = tuple(map(Poly.of, at))
            parts = (builder.load(copy, (Poly.of(way), *index), op.access) for way in range(ways))
            value = reduce(partial(builder.compute, Opcode(op.kind)), parts)
            merge = replace(op, result=Value(value.elem), index=index, args=(value,))
            builder.emit(If(builder.compute(Opcode.NE, value, identity), (merge,)))
    return replace(grid, body=tuple(builder.ops))


class _AtomicPrivatiser(Rewriter):
    def __init__(self, ways: int) -> None:
        super().__init__()
        self.copies: dict[Buffer, Buffer] = {}
        self._ways = ways
        self._way = ZERO

    def visit(self, op: Op) -> None:
        if isinstance(op, Forall):
            self._way = Poly.of(op.indices[-1]) % self._ways
        elif isinstance(op, Atomic) and op.buffer in self.copies:
            op = replace(op, buffer=self.copies[op.buffer], index=(self._way, *op.index))
        self.copy(op)


def _bounded_size(buffer: Buffer, context: Scheduling) -> int | None:
    size = 1
    for extent in buffer.shape:
        classes = powers_of_two(16, context.policy.atomic_copy_bytes // Elem.I32.size)
        if (bound := extent.constant or context.assumptions.bound(extent, classes)) is None:
            return None
        size *= bound
    return size
