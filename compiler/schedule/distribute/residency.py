"""Keeps device-scope scalars that depend on tensor data on the device, so the host never waits.

Runs of statements that need such *resident* scalars, and small loops, become launches of a
single group. Resident scalars pass between launches in slots of scratch. Afterwards device scope
holds only grids, control flow, host scalars, and a `Load` of a slot wherever control flow or an
extent depends on one. A launch mentions no cell from outside it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.ops import Grid
from klc.lang.elements import Elem
from klc.lang.ir.ops import (
    Access,
    Accessor,
    Allocate,
    Assume,
    Block,
    Check,
    Declare,
    For,
    Forall,
    Op,
    Store,
    While,
)
from klc.lang.ir.poly import ONE, Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import (
    assigned_cells,
    blocks,
    contains,
    definitions,
    find,
    free_values,
    operands,
    state,
    walk,
)
from klc.lang.ir.values import FALSE, TRUE, Buffer, Cell, Role, Value
from klc.lang.source import Span

Scalar = Value | Cell


def place_scalars(block: Block, span: Span, launches_stop_at_failure: bool) -> Block:
    """A GPU goes on launching after a failed check, so there later launches must ask."""
    resident = _resident_scalars(block)
    placer = _Placer(resident, span)
    solos = [op for op in _statements(block) if _is_solo(op, resident)]
    if not launches_stop_at_failure and any(contains((op,), Check) for op in solos):
        placer.track_failure()
    placer.inline(block)
    return remove_dead_code((*map(Allocate, placer.slots.values()), *placer.builder.ops))


def _launches_grids(op: Op) -> bool:
    return contains((op,), Grid)


def _statements(block: Block) -> Iterable[Op]:
    """Those of device scope, looking into the control flow that the host must run."""
    for op in block:
        if not _launches_grids(op):
            yield op
        elif not isinstance(op, Grid):
            for inner in blocks(op):
                yield from _statements(inner)


def _cells(block: Block) -> list[Cell]:
    """Every cell that `block` mentions, in a repeatable order."""
    named = (each for op in walk(block) for each in state(op))
    return list(dict.fromkeys(each for each in named if isinstance(each, Cell)))


def _is_solo(op: Op, resident: set[Scalar]) -> bool:
    if isinstance(op, Allocate | Assume) or _launches_grids(op):
        return False
    return (
        any(isinstance(each, Accessor | Forall) or each.effect.communicates for each in walk((op,)))
        or not resident.isdisjoint(free_values((op,)))
        or not resident.isdisjoint(_cells((op,)))
    )


def _resident_scalars(block: Block) -> set[Scalar]:
    resident: set[Scalar] = set()
    waiting = list(_statements(block))
    while True:
        hosted = []
        for op in waiting:
            if _is_solo(op, resident):
                resident.update(definitions(op), assigned_cells((op,)))
                if isinstance(op, Declare):
                    resident.add(op.cell)
            else:
                hosted.append(op)
        if len(hosted) == len(waiting):
            return resident
        waiting = hosted


class _Placer(Rewriter):
    def __init__(self, resident: set[Scalar], span: Span) -> None:
        super().__init__()
        self.slots: dict[Scalar, Buffer] = {}
        self._resident = resident
        self._fetched: set[Scalar] = set()
        """Values that the host has too, until the block ends, and so can compute with."""
        self._access = Access(span)
        self._pending: list[Op] = []
        self._unfailed: Cell | None = None
        self._is_first_launch = True

    def track_failure(self) -> None:
        """Later launches may lean on what a check proved, so after a failure they do nothing."""
        self._unfailed = Cell(Elem.BOOL, "unfailed")

    def inline(self, block: Iterable[Op]) -> None:
        outer, self._fetched = self._fetched, set()
        super().inline(block)
        self._flush()
        self._resident |= self._fetched
        self._fetched = outer

    def visit(self, op: Op) -> None:
        if _is_solo(op, self._resident):
            self._pending.append(op)
            return
        needed = [value for value in operands(op) if value in self._resident]
        if needed or blocks(op) or assigned_cells((op,)) or isinstance(op, Check):
            self._flush(before_grids=_launches_grids(op))
        match op:
            case Assume() if needed:
                pass
            case While():
                self.builder.repeat(lambda: self._test(op), lambda: self.inline(op.body))
            case For(running=Cell() as running) if running in self._resident:
                self._fetch(needed)
                self._loop_while_resident(op, running)
            case Grid():
                self._fetch(needed)
                self._launch(
                    replace(op, longest=self.mapped(op.longest)),
                    lambda copier: copier.inline(op.body),
                )
            case _:
                self._fetch(needed)
                self._resident.difference_update(() if blocks(op) else definitions(op))
                self.copy(op)

    def _test(self, loop: While) -> Value:
        self.inline(loop.head)
        self._fetch([loop.condition] if loop.condition in self._resident else [])
        return self.mapped(loop.condition)

    def _loop_while_resident(self, loop: For, running: Cell) -> None:
        builder = self.builder
        seen = builder.declare(self._load(running))
        with builder.loop(Poly.of(self.mapped(loop.count)), loop.index.name, seen) as index:
            self.replacements[loop.index] = index
            self.inline(loop.body)
            builder.set(seen, self._load(running))

    def _fetch(self, values: list[Value]) -> None:
        for value in dict.fromkeys(values):
            self.replacements[value] = self._load(value)
            self._resident.remove(value)
            self._fetched.add(value)

    def _flush(self, before_grids: bool = False) -> None:
        """Launches the statements that have gathered, as a single group."""
        block, self._pending = tuple(self._pending), []
        if not block and not (before_grids and self._unfailed and self._is_first_launch):
            return
        loops = find(block, Forall)
        span = loops[0].span if loops else self._access.span
        label = next((loop.label for loop in loops if loop.label), "")
        is_first, self._is_first_launch = self._is_first_launch, False

        def run(copier: Rewriter) -> None:
            self._mark_unfailed(FALSE)
            copier.inline(block)
            declared = {op.cell for op in block if isinstance(op, Declare)}
            changed = declared | (assigned_cells(block) - {op.cell for op in find(block, Declare)})
            for cell in filter(changed.__contains__, _cells(block)):
                self._store(cell, self.builder.get(copier.mapped(cell)))
            for value in (value for op in block if not blocks(op) for value in definitions(op)):
                self._store(value, copier.mapped(value))
            self._mark_unfailed(TRUE)

        solo = Grid((Value(Elem.I64),), (ONE,), block, span, label=label)
        self._launch(solo, run, is_first)

    def _launch(self, grid: Grid, run: Callable[[Rewriter], None], sure: bool = False) -> None:
        builder, copier = self.builder, Rewriter(self.builder)
        private: Any = ChainMap({}, self.replacements)
        copier.replacements = private
        own = {op.cell for op in find(grid.body, Declare)}
        outer = [cell for cell in _cells(grid.body) if cell not in own]
        hosted = {c: builder.get(self.mapped(c)) for c in outer if c not in self._resident}

        def with_inputs() -> None:
            for value in filter(self._resident.__contains__, free_values(grid.body)):
                copier.replacements[value] = self._load(value)
            for cell in outer:
                initial = hosted[cell] if cell in hosted else self._load(cell)
                copier.replacements[cell] = builder.declare(initial, cell.name)
            run(copier)

        with self.like(grid, self.mapped(grid.extents)) as indices:
            copier.bind(grid.indices, indices)
            may_run = TRUE if sure or self._unfailed is None else self._load(self._unfailed)
            builder.branch(may_run, with_inputs)

    def _mark_unfailed(self, truth: Value) -> None:
        if self._unfailed is not None:
            self._store(self._unfailed, truth)

    def _slot(self, scalar: Scalar) -> Buffer:
        fresh = Buffer(scalar.name or "scalar", scalar.elem, (), Role.LOCAL, self._access.span)
        return self.slots.setdefault(scalar, fresh)

    def _load(self, scalar: Scalar) -> Value:
        return self.builder.load(self._slot(scalar), (), self._access)

    def _store(self, scalar: Scalar, value: Value) -> None:
        self.builder.emit(Store(self._slot(scalar), (), value, self._access))
