"""Runs forward code again, on the state that it saw the first time.

Before each block that will be run again, the buffers that it reads are named as lazy tensors. The
passes copy such a tensor only if its buffer is overwritten before the replay.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from klc.lang.analysis.effects import effects
from klc.lang.gradient.activity import Surrogate
from klc.lang.gradient.pins import Pins, pinned, pins_of, unpinned
from klc.lang.gradient.writing import allocate, copy_into, if_else, tabulate, zero
from klc.lang.ir import ops
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Accessor, Index, Op
from klc.lang.ir.poly import ONE, ZERO
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import defined_in, operands, state, walk
from klc.lang.ir.values import Buffer, Cell, Lazy, Value, constant
from klc.lang.source import Span


@dataclass(frozen=True)
class Window:
    """Stands in for a part of a buffer. A part that is one element has one axis all the same."""

    holder: Buffer | Lazy
    pins: Pins

    def locate(self, index: Index) -> Index:
        return unpinned(index, self.pins) or (ZERO,)


@dataclass
class Snapshot:
    """What an operation found when it started."""

    cells: dict[Cell, Value]
    sources: dict[ops.Load, Window]
    """For the reads that never see the operation's own writes."""
    rewritten: dict[Buffer, Window]
    """The other buffers, of which a replay needs a copy to write to."""
    dropped: set[Buffer | Cell]
    """What it writes but does not read back."""


class Replay(Rewriter):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._sources: dict[ops.Load, Window] = {}
        self._copies: dict[Buffer, Window] = {}
        self._dropped: set[Buffer | Cell] = set()

    def visit(self, op: Op) -> None:
        if isinstance(op, Surrogate):
            self.replacements[op.result] = self.mapped(op.value)
        elif isinstance(op, ops.Load | ops.Element):
            self.replacements[op.result] = self._read(op)
        elif isinstance(op, ops.KernelCall) or self._is_dropped(op):
            pass
        elif isinstance(op, Accessor) and op.buffer in self._copies:
            window = self._copies[op.buffer]
            assert isinstance(window.holder, Buffer)
            self.copy(replace(op, buffer=window.holder, index=window.locate(op.index)))
        else:
            self.copy(op)

    def _is_dropped(self, op: Op) -> bool:
        return op.effect.writes and all(each in self._dropped for each in state(op))

    def is_in_range(self, op: ops.Load | ops.Element) -> Value:
        ranges = [(each.index, each.shape) for each in op.access.bounds]
        if op.access.unchecked:
            source = op.buffer if isinstance(op, ops.Load) else op.tensor
            ranges.append((op.index, source.shape))
        return self.builder.all_of(*(self.builder.is_inside(*self.mapped(r)) for r in ranges))

    def _read(self, op: ops.Load | ops.Element) -> Value:
        """Cannot fail, since a gradient reads elements that the forward code did not need.

        Out of range, a float is NaN, so that a gradient that does depend on it shows as much.
        """
        source, index = op.buffer if isinstance(op, ops.Load) else op.tensor, op.index
        if isinstance(op, ops.Load) and (
            found := self._sources.get(op) or self._copies.get(op.buffer)
        ):
            source, index = found.holder, found.locate(index)
        access = replace(op.access, bounds=(), unchecked=False)

        def load() -> Value:
            return self.builder.load(self.mapped(source), self.mapped(index), access)

        missing = constant(op.result.elem, math.nan if op.result.elem.is_float else 0)
        return if_else(self.builder, self.is_in_range(op), load, missing)

    def locate(self, buffer: Buffer, index: Index) -> tuple[Buffer, Index]:
        """Where an element of a forward buffer is now."""
        if (window := self._copies.get(buffer)) is None:
            return self.mapped(buffer), index
        assert isinstance(window.holder, Buffer)
        return window.holder, window.locate(index)

    def element(self, buffer: Buffer, rest: Index, pins: Pins, span: Span) -> Value:
        """One element of a part, which may lie outside the buffer. `pins` are already mapped."""
        builder = self.builder
        inside = builder.is_inside(pins, self.mapped(buffer.shape))
        place = self.locate(buffer, pinned(rest, pins))
        return if_else(
            builder, inside, lambda: builder.load(*place, Access(span)), zero(buffer.elem)
        )

    def snapshot(self, buffer: Buffer, pins: Pins, span: Span) -> Window:
        shape, now = self.mapped(unpinned(buffer.shape, pins)) or (ONE,), self.mapped(pins)
        lazy = tabulate(
            self.builder,
            buffer.name,
            buffer.elem,
            shape,
            lambda rest: self.element(buffer, rest, now, span),
            span,
        )
        return Window(lazy, pins)

    def record(self, op: Op, span: Span) -> Snapshot:
        """Notes what `op`, which is about to run, will find."""
        inside, touched = defined_in((op,)), effects((op,))
        steps = list(walk((op,)))
        read = {each.cell for each in steps if isinstance(each, ops.Get | ops.Set)}
        read |= {each.running for each in steps if isinstance(each, ops.For) and each.running}
        entry = Snapshot({}, {}, {}, set(touched.writes))
        for cell in dict.fromkeys(c for each in steps for c in state(each)):
            if cell in read and cell in touched.reads | touched.writes:
                assert isinstance(cell, Cell)
                entry.cells[cell] = self.builder.get(self.mapped(cell))
        accesses = [each for each in steps if isinstance(each, Accessor)]
        for buffer in dict.fromkeys(each.buffer for each in accesses):
            own = [each for each in accesses if each.buffer is buffer]
            if buffer.is_read_only or buffer not in touched.reads:
                continue
            if _reads_own_writes(op, own):
                pins = pins_of((each.index for each in own), inside)
                entry.rewritten[buffer] = self.snapshot(buffer, pins, span)
                continue
            windows: dict[Pins, Window] = {}
            for load in own:
                if isinstance(load, ops.Load) and load not in self._sources:
                    if (pins := pins_of([load.index], inside)) not in windows:
                        windows[pins] = self.snapshot(buffer, pins, span)
                    entry.sources[load] = windows[pins]
        entry.dropped -= {*entry.cells, *entry.rewritten}
        return entry

    @contextmanager
    def rewound(self, entry: Snapshot, span: Span) -> Iterator[None]:
        """Inside, a replay of the operation finds what `entry` noted, and disturbs nothing else."""
        builder = self.builder
        outer = self._sources, self._copies, self._dropped
        cells = {cell: self.mapped(cell) for cell in entry.cells}
        self._sources, self._copies = self._sources | entry.sources, dict(self._copies)
        self._dropped = self._dropped | entry.dropped
        for cell, value in entry.cells.items():
            self.replacements[cell] = builder.declare(value, cell.name)
        for buffer, window in entry.rewritten.items():
            copy = allocate(builder, buffer.name, buffer.elem, window.holder.shape, span)
            copy_into(builder, copy, window.holder, span)
            self._copies[buffer] = Window(copy, window.pins)
        yield
        self._sources, self._copies, self._dropped = outer
        self.replacements.update(cells)


def _reads_own_writes(op: Op, accesses: list[Accessor]) -> bool:
    """`accesses` are those that `op` makes to one buffer, in order."""
    writes = [each for each in accesses if each.effect.writes]
    used = {value for each in walk((op,)) for value in operands(each)}
    reads = [
        each
        for each in accesses
        if isinstance(each, ops.Load) or (isinstance(each, ops.Atomic) and each.result in used)
    ]
    if not (writes and reads):
        return False
    sequential = (
        set(walk((loop,))) for loop in walk((op,)) if isinstance(loop, ops.For | ops.While)
    )
    return accesses.index(writes[0]) <= accesses.index(reads[-1]) or any(
        not (inside.isdisjoint(reads) or inside.isdisjoint(writes)) for inside in sequential
    )
