"""Computes each `Generate` that `fuse` left, where it stands, without letting it fail there.

Those are the regions of `guards`, and the stored tensors of which only some elements may be
needed. In their bodies a check only yields a fault (see `faults`), and whatever could do harm after
a failure is skipped. A stored tensor keeps a record beside each element, unless a use can repeat
the checks. The fault then follows the value through arithmetic, and its first other use reports it,
as the original check would have.

Afterwards the kernel has no `Generate` or `Element`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from klc.compiler.passes.bounds import with_checks
from klc.compiler.passes.corner_checks import hoist_checks
from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.passes.faults import (
    NO_FAULT,
    Cause,
    FaultRecord,
    FaultWriter,
    PendingFaults,
    any_fault,
    blank_record,
    earlier_of,
    has_no_fault,
    summary,
)
from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import axes
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import (
    Access,
    Accessor,
    Accumulate,
    Allocate,
    Assume,
    Block,
    Call,
    Check,
    Compute,
    Declare,
    Element,
    Forall,
    Generate,
    Get,
    If,
    KernelIR,
    Op,
    Opcode,
    Set,
    Store,
    While,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import (
    assigned_cells,
    contains,
    definitions,
    free_values,
    operands,
    state,
    walk,
)
from klc.lang.ir.values import TRUE, Buffer, Cell, Dimension, Lazy, Role, Value, constant

T = TypeVar("T")


def speculate(kernel: KernelIR) -> KernelIR:
    if not contains(kernel.body, Generate):
        return kernel
    return _Speculator(1 + max(map(_numbers_shown, walk(kernel.body)))).kernel(kernel)


def _numbers_shown(op: Op) -> int:
    """The most that a message of `op` has."""
    if isinstance(op, Accessor):
        return max((2 * len(bounds.index) for bounds in op.access.bounds), default=0)
    return len(op.values) if isinstance(op, Check) else 0


def _checks_alone(op: Generate) -> Block | None:
    """Code over its indices that fails just when its body would, if that needs no load or loop."""
    if contains(op.body, Element, Generate):
        return None
    checks = remove_dead_code(hoist_checks(with_checks(op.body)))
    return checks if all(isinstance(each, Compute | Check | If) for each in walk(checks)) else None


@dataclass(frozen=True)
class _StoredWithFaults:
    """A use learns of an element's fault from `record`, or else by repeating `checks`."""

    values: Buffer
    record: tuple[Buffer, ...] = ()
    """All but the first are set only where an element failed."""
    numbers: frozenset[int] = frozenset()
    """Of the checks that the record may name."""
    indices: tuple[Value, ...] = ()
    checks: Block = ()
    """Of the element at `indices`."""


@dataclass
class _Exit:
    """The cells through which faults leave the blocks of one loop or branch."""

    op: Op
    cells: tuple[Cell, ...]
    causes: list[Cause] = field(default_factory=list)


class _Speculator(Rewriter):
    def __init__(self, width: int) -> None:
        super().__init__()
        self._blank = blank_record(width)
        """Wide enough for any check. What a record does not use of it is dead code."""
        self._writer = FaultWriter(self.builder)
        self._carried: dict[object, PendingFaults] = {}
        """For each value, cell and region of the original, the faults that its users must meet."""
        self._met: list[list[PendingFaults]] = []
        """For each open block that must not fail, the faults so far. Empty outside them all."""
        self._exits: list[_Exit] = []
        self._own_cells: set[Cell] = set()
        """Those that the current block declares."""
        self._tiles: set[Buffer] = set()
        """Those allocated under speculation, which a failure may leave unset."""
        self._stored: dict[Lazy, _StoredWithFaults] = {}

    def inline(self, block: Iterable[Op]) -> None:
        self._block(tuple(block), ())

    def evaluate(self, block: Block, result: T) -> T:
        self._block(block, (result,))
        return self.mapped(result)

    def _block(self, block: Block, results: Iterable[object]) -> None:
        """Copies a block of a loop or branch, which uses `results` at its end."""
        if not self._met:
            self._run(block, results)
            return
        with self._collecting() as met:
            self._run(block, results)
        self._leave(self._writer.union(met))

    def _run(self, block: Block, results: Iterable[object]) -> None:
        outer = self._own_cells
        self._own_cells = {op.cell for op in block if isinstance(op, Declare)}
        for op in block:
            self.visit(op)
        self._own_cells = outer
        self._meet(self._faults_of(results))

    def visit(self, op: Op) -> None:
        match op:
            case Compute() | Call() | Get():
                self._carried[op.result] = self._passed_on(op)
                self.copy(op)
            case Declare(initial=value) | Set(value=value) if op.cell in self._own_cells:
                self._carried[op.cell] = self._faults_of([value])
                self.copy(op)
            case Generate(indices=()):
                self._region(op)
            case Generate():
                self._store(op)
            case Element():
                self._take(op)
            case _:
                read = state(op) if op.effect.reads and not isinstance(op, Accumulate) else ()
                # The condition of a `While` is met at the end of its head.
                used = () if isinstance(op, While) else (*read, *operands(op))
                self._meet(self._faults_of(used))
                if self._met:
                    self._copy_safely(op)
                else:
                    self.copy(op)

    # Carrying faults

    def _faults_of(self, items: Iterable[object]) -> PendingFaults:
        return self._writer.union(self._carried.get(each, {}) for each in items)

    def _passed_on(self, op: Compute | Call | Get) -> PendingFaults:
        if not isinstance(op, Compute) or op.opcode is not Opcode.SELECT:
            return self._faults_of([op.cell] if isinstance(op, Get) else op.args)
        condition, then, otherwise = (self._faults_of([arg]) for arg in op.args)
        sides = [
            self._writer.where(self.mapped(op.args[0]), truth, faults)
            for truth, faults in ((True, then), (False, otherwise))
            if faults
        ]
        return self._writer.union([condition, *sides])

    def _meet(self, faults: PendingFaults) -> None:
        """Reports `faults`, or under speculation adds them to those of the block."""
        if self._met:
            self._met[-1].append(self._writer.possible(faults))
        else:
            self._writer.report(faults)

    @contextmanager
    def _collecting(self) -> Iterator[list[PendingFaults]]:
        """Speculates inside. Gives the list of the faults that are met there."""
        self._met.append([])
        yield self._met[-1]
        self._met.pop()

    def _leave(self, faults: PendingFaults) -> None:
        """Hands the faults of a block to the loop or branch that holds it."""
        if not faults:
            return
        builder, exit_ = self.builder, self._exits[-1]
        exit_.causes += faults
        if isinstance(exit_.op, Forall):
            record = self._writer.first_of(faults)
            cells = exit_.cells[: len(record)]
            builder.emit(Accumulate(any_fault(len(record)), cells, record, exit_.op.span))
            return

        def keep_the_first() -> None:
            record = self._writer.first_of(faults)
            cells = exit_.cells[: len(record)]
            kept = earlier_of(builder, tuple(map(builder.get, cells)), record)
            for cell, value in zip(cells, kept, strict=True):
                builder.set(cell, value)

        self._if_any(faults, keep_the_first)

    def _if_any(self, faults: PendingFaults, write: Callable[[], object]) -> None:
        self.builder.branch(self._writer.none_of(faults), lambda: None, write, expected=True)

    # Lazy tensors

    def _region(self, op: Generate) -> None:
        """Computes a scalar in place. Its faults go with its value and the cells it assigns."""
        with self._collecting() as met:
            self._run(op.body, [op.value])
        self.replacements[op.tensor] = self.mapped(op.value)
        faults = self._carried[op.tensor] = self._writer.union(met)
        for cell in assigned_cells(op.body):
            self._carried[cell] = self._writer.union([self._faults_of([cell]), faults])

    def _store(self, op: Generate) -> None:
        """Computes a tensor into memory, with records that are dead code if uses repeat checks."""
        builder, tensor, access = self.builder, op.tensor, Access(op.span)
        self._meet(self._faults_of(value for extent in tensor.shape for value in extent.values()))
        shape = self.mapped(tensor.shape)
        elems = tensor.elem, *(each.elem for each in self._blank)
        values, *record = (Buffer(tensor.name, elem, shape, Role.LOCAL, op.span) for elem in elems)
        # Repeated checks would miss a fault that comes in with an input.
        inputs = *free_values(op.body), op.value, *effects(op.body).reads
        checks = None if self._faults_of(inputs) else _checks_alone(op)
        for buffer in values, *record:
            builder.emit(Allocate(buffer))
        names, clobbers = [index.name for index in op.indices], self.clobbers(op.body)
        with builder.forall(shape, op.span, names, label=op.label, clobbers=clobbers) as indices:
            self.bind(op.indices, indices)
            with self._collecting() as met:
                self._run(op.body, [op.value])
            index, faults = tuple(map(Poly.of, indices)), self._writer.union(met)

            def store_record() -> None:
                for buffer, value in zip(record, self._writer.first_of(faults), strict=False):
                    builder.emit(Store(buffer, index, value, access))

            builder.emit(Store(values, index, self.mapped(op.value), access))
            builder.emit(Store(record[0], index, NO_FAULT, access))
            self._if_any(faults, store_record)
        if checks is None:
            width, numbers = summary(faults)
            self._stored[tensor] = _StoredWithFaults(values, tuple(record[:width]), numbers)
        else:
            self._stored[tensor] = _StoredWithFaults(values, indices=op.indices, checks=checks)

    def _take(self, op: Element) -> None:
        """Reads an element and finds its fault. `fuse` has written the checks of its bounds."""
        if not op.index:
            self.replacements[op.result] = self.replacements[op.tensor]
            self._carried[op.result] = self._carried[op.tensor]
            return
        builder, stored = self.builder, self._stored[op.tensor]
        self._meet(self._faults_of(operands(op)))
        index, access = self.mapped((op.index, op.access))
        is_safe = self.builder.is_inside(index, stored.values.shape) if self._met else TRUE

        def load(condition: Value, *buffers: Buffer) -> FaultRecord:
            blanks = [constant(buffer.elem, 0) for buffer in buffers]
            return self._computed_if(
                condition, blanks, lambda: [builder.load(each, index, access) for each in buffers]
            )

        [self.replacements[op.result]] = load(is_safe, stored.values)
        if stored.numbers:
            number = load(is_safe, stored.record[0])
            has_failed = builder.compute(Opcode.NOT, has_no_fault(builder, number))
            record = number + load(has_failed, *stored.record[1:])
            self._carried[op.result] = self._writer.of_record(record, stored.numbers)
        elif stored.checks:
            self.bind(stored.indices, index)
            with self._collecting() as met:
                self._run(stored.checks, ())
            self._carried[op.result] = self._writer.where(is_safe, True, self._writer.union(met))

    # Running on after a failure

    def _copy_safely(self, op: Op) -> None:
        match op:
            case Check():
                check = replace(
                    op, condition=self.mapped(op.condition), values=self.mapped(op.values)
                )
                self._meet(self._writer.of_check(check))
            case Assume():
                pass
            case Allocate():
                self._tiles.add(op.buffer)
                self.copy(op)
            case _ if isinstance(op, Accessor):
                self._access(op)
            case Forall() if not contains(op.body, Element, Generate):
                # A loop that folds no faults can still become a product on tensor cores.
                for each in hoist_checks(with_checks((op,))):
                    if isinstance(each, Forall):
                        self._control(each)
                    else:
                        self.visit(each)
            case _ if op.nested:
                self._control(op)
            case _:
                self.copy(op)

    def _access(self, op: Accessor) -> None:
        """Touches memory only inside the buffer, whatever the checks before it found."""
        checks = Builder()
        checks.check_bounds(op.access)
        for each in checks.ops:
            self.visit(each)
        is_safe = self.builder.is_inside(self.mapped(op.index), self.mapped(op.buffer).shape)
        if op.effect.reads and op.buffer in self._tiles:
            is_safe = self.builder.all_of(is_safe, self._none_met())
        bare = replace(op, access=replace(op.access, bounds=()))
        results = definitions(op)

        def access() -> tuple[Value, ...]:
            self.copy(bare)
            return self.mapped(results)

        blanks = [constant(result.elem, 0) for result in results]
        self.bind(results, self._computed_if(is_safe, blanks, access))

    def _control(self, op: Op) -> None:
        """Copies a loop or branch. After a failure, a loop runs only if a shape bounds it."""
        builder = self.builder
        lengths = (value for extent in axes(op).values() for value in extent.values())
        is_bounded = not isinstance(op, While) and all(isinstance(v, Dimension) for v in lengths)
        exit_ = _Exit(op, tuple(builder.declare(each, "fault") for each in self._blank))
        self._exits.append(exit_)
        builder.branch(TRUE if is_bounded else self._none_met(), lambda: self._copy_control(op))
        self._exits.pop()
        width, numbers = summary(exit_.causes)
        self._meet(self._writer.of_record(tuple(map(builder.get, exit_.cells[:width])), numbers))

    def _copy_control(self, op: Op) -> None:
        if not isinstance(op, While):
            self.copy(op)
            return
        builder, number = self.builder, self._exits[-1].cells[0]

        def head() -> Value:
            condition = self.evaluate(op.head, op.condition)
            return builder.all_of(condition, has_no_fault(builder, (builder.get(number),)))

        builder.repeat(head, lambda: self.inline(op.body), op.span, self.clobbers((op,)))

    def clobbers(self, body: Block) -> set[Cell]:
        return super().clobbers(body) | set(self._exits[-1].cells if self._exits else ())

    def _none_met(self) -> Value:
        return self._writer.none_of(self._writer.union(each for met in self._met for each in met))

    def _computed_if(
        self, condition: Value, blanks: Iterable[Value], compute: Callable[[], Iterable[Value]]
    ) -> tuple[Value, ...]:
        """What `compute` gives, which runs only if `condition` holds; otherwise `blanks`."""
        builder = self.builder
        cells = [builder.declare(blank) for blank in blanks]

        def assign() -> None:
            for cell, value in zip(cells, compute(), strict=True):
                builder.set(cell, value)

        builder.branch(condition, assign)
        return tuple(map(builder.get, cells))
