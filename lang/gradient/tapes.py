"""Takes a sequential loop through its iterations last to first.

A first run logs, for each iteration, its cells and whatever it is about to overwrite. Undoing
those writes then brings back the state in which the iteration began.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from klc.lang.gradient.pins import Pins, pinned, pins_of, unpinned
from klc.lang.gradient.places import Surroundings
from klc.lang.gradient.replay import Replay, Snapshot
from klc.lang.gradient.writing import allocate, loops
from klc.lang.ir.ops import Access, Accessor, Block, For, Index, Opcode, Store, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import defined_in, walk
from klc.lang.ir.values import Buffer, Value
from klc.lang.source import Span

STRETCH = 128
"""The iterations that a tape holds when their number is not known before the launch. The loop then
runs again from its start for each such stretch."""


def iteration_of(loop: For | While) -> Block:
    return loop.body if isinstance(loop, For) else loop.head + loop.body


class Tape:
    def __init__(self, replay: Replay, loop: For | While, entry: Snapshot, span: Span) -> None:
        self._replay, self._builder = replay, replay.builder
        self._loop, self._entry, self._span = loop, entry, span
        block = iteration_of(loop)
        inside = defined_in(block)
        writes = (op for op in walk(block) if isinstance(op, Accessor) and op.effect.writes)
        self._parts = dict.fromkeys(
            (op.buffer, pins_of([op.index], inside))
            for op in writes
            if op.buffer in entry.rewritten
        )
        """Those that one iteration may write."""
        self._logs: dict[object, Buffer] = {}

    @contextmanager
    def backwards(self, count: Value, placement: Surroundings) -> Iterator[dict[Value, Poly]]:
        """Opens a loop, in whose body the replay stands at the start of an iteration.

        Gives the loop's index and its extent, which is `count` unless there is no room for that.
        """
        builder, total = self._builder, Poly.of(count)
        if placement.has_room((total,)):
            with self._stretch(Poly.of(0), total, total) as step:
                yield {step: total}
            return
        with builder.loop(total.ceil_div(STRETCH), span=self._span) as done:
            end = total - Poly.of(done) * STRETCH
            length = Poly.of(builder.relate(Opcode.MIN, end, STRETCH))
            with self._stretch(end - length, length, Poly.of(STRETCH)) as step:
                yield {step: length}

    @contextmanager
    def _stretch(self, start: Poly, length: Poly, capacity: Poly) -> Iterator[Value]:
        builder, replay, span = self._builder, self._replay, self._span
        block = iteration_of(self._loop)
        for cell in self._entry.cells:
            self._logs[cell] = allocate(builder, cell.name, cell.elem, (capacity,), span)
        for buffer, pins in self._parts:
            shape = capacity, *replay.mapped(unpinned(buffer.shape, pins))
            self._logs[buffer, pins] = allocate(builder, buffer.name, buffer.elem, shape, span)
        with replay.rewound(self._entry, span):
            if start != 0:
                with builder.loop(start, span=span) as step:
                    self._stand_at(Poly.of(step))
                    replay.inline(block)
            with builder.loop(length, span=span) as step:
                self._stand_at(start + Poly.of(step))
                self._log(Poly.of(step))
                replay.inline(block)
            with builder.loop(length, span=span) as step:
                slot = length - 1 - Poly.of(step)
                self._stand_at(start + slot)
                for cell in self._entry.cells:
                    value = builder.load(self._logs[cell], (slot,), Access(span))
                    replay.replacements[cell] = builder.declare(value, cell.name)
                for part in self._parts:
                    self._undo(*part, slot)
                yield step
                # The replay has written again, and the next iteration may not undo the same part.
                for buffer, pins in self._parts:
                    if isinstance(self._loop, For) and _mention(pins, self._loop.index):
                        self._undo(buffer, pins, slot)

    def _stand_at(self, iteration: Poly) -> None:
        if isinstance(self._loop, For):
            self._replay.bind([self._loop.index], [iteration])

    def _log(self, slot: Poly) -> None:
        builder, replay, access = self._builder, self._replay, Access(self._span)
        for cell in self._entry.cells:
            builder.emit(Store(self._logs[cell], (slot,), builder.get(replay.mapped(cell)), access))
        for buffer, pins in self._parts:
            log = self._logs[buffer, pins]
            with loops(builder, log.shape[1:], self._span) as rest:
                value = replay.element(buffer, rest, replay.mapped(pins), self._span)
                builder.emit(Store(log, (slot, *rest), value, access))

    def _undo(self, buffer: Buffer, pins: Pins, slot: Poly) -> None:
        builder, replay, access = self._builder, self._replay, Access(self._span)
        log, now = self._logs[buffer, pins], replay.mapped(pins)

        def restore(rest: Index) -> None:
            value = builder.load(log, (slot, *rest), access)
            builder.emit(Store(*replay.locate(buffer, pinned(rest, now)), value, access))

        with loops(builder, log.shape[1:], self._span) as rest:
            inside = builder.is_inside(now, replay.mapped(buffer.shape))
            builder.branch(inside, lambda: restore(rest))


def _mention(pins: Pins, value: Value) -> bool:
    return any(pin is not None and pin.mentions(value) for pin in pins)
