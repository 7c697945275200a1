"""Control flow for vectors: where lanes may disagree, a branch or a loop becomes a mask.

A mask is never empty, because each masked region is skipped when no lane is in it. So whatever is
the same for all lanes stays scalar, and runs unmasked.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import contextmanager
from functools import partial

from klc.compiler.lane.ops import Fail, Poll
from klc.compiler.schedule.lower.context import Lowering
from klc.compiler.schedule.lower.scalars import ScalarLowering
from klc.compiler.schedule.lower.vectors import any_lane, lane_bits, pick, take
from klc.lang.analysis.uniformity import varying
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import (
    Accumulate,
    Block,
    Check,
    Compute,
    Declare,
    For,
    Get,
    If,
    Op,
    Opcode,
    Operator,
    Print,
    Set,
    While,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import find
from klc.lang.ir.values import TRUE, Cell, Value, constant

_ARITHMETIC = (Compute, Declare, Get, Set)


class MaskedLowering(ScalarLowering, ABC):
    def __init__(self, builder: Builder, context: Lowering, width: int) -> None:
        super().__init__(builder, context)
        self.width = width
        self.mask = TRUE
        self.varying: AbstractSet[Value | Cell] = frozenset()
        """What may differ between lanes, in the block being lowered."""
        self._declared_under: dict[Cell, Value] = {}
        self._ends_with: dict[Value, set[Cell]] = {}
        """For a loop, the cells of its block that nothing reads after it."""

    def visit(self, op: Op) -> None:
        builder = self.builder
        match op:
            case Declare():
                lanes = self.width if op.cell in self.varying else 1
                cell = builder.declare(self.mapped(op.initial), op.cell.name, lanes)
                self.replacements[op.cell] = cell
                self._declared_under[cell] = self.mask
            case Set():
                self.assign(self.mapped(op.cell), self.mapped(op.value))
            case If() if (condition := self.mapped(op.condition)).lanes > 1:
                otherwise = builder.compute(Opcode.NOT, condition)
                self._where(condition, lambda: self.inline(op.then), is_rare=not op.otherwise)
                self._where(otherwise, lambda: self.inline(op.otherwise))
            case Print():
                self.each_lane(lambda lane: builder.emit(Print(self._parts(op, lane))))
            case _:
                super().visit(op)

    def inline(self, block: Iterable[Op]) -> None:
        ops = tuple(block)
        if self.varying and any(isinstance(op, While | For) for op in ops):
            self._note_last_readers(ops)
        super().inline(ops)

    def assign(self, cell: Cell, value: Value) -> None:
        if cell.lanes > 1 and self._declared_under.get(cell, TRUE) is not self.mask:
            value = self.builder.select(self.mask, value, self.builder.get(cell))
        self.builder.set(cell, value)

    def check(self, op: Check) -> None:
        builder, condition = self.builder, self.mapped(op.condition)
        if condition.lanes == 1 and all(value.lanes == 1 for value in self.mapped(op.values)):
            super().check(op)
            return

        def report_first() -> None:
            bits = lane_bits(builder, self.mask, self.width)
            lane = builder.cast(builder.compute(Opcode.CTZ, bits), Elem.I32)
            values = tuple(pick(builder, value, lane) for value in self.mapped(op.values))
            builder.emit(Fail(self.context.site(op), values))

        self._where(builder.compute(Opcode.NOT, condition), report_first)

    def combine(
        self, operator: Operator, left: Sequence[Value], right: Sequence[Value]
    ) -> tuple[Value, ...]:
        width = max(value.lanes for value in (*left, *right))
        inner = self.of_width(width)
        parameters = operator.left + operator.right
        if width > 1:
            inner.varying = varying(operator.body, parameters)
        inner.bind(parameters, [*left, *right])
        return inner.evaluate(operator.body, operator.results)

    @abstractmethod
    def of_width(self, width: int) -> MaskedLowering:
        """A lowering like this one, for `width` lanes that are all on."""

    def loop(self, op: For | While) -> None:
        builder = self.builder
        if isinstance(op, While) and op.condition in self.varying:
            self._until_all_leave(op, lambda: self.evaluate(op.head, op.condition))
        elif isinstance(op, For) and (
            op.running in self.varying or self.mapped(op.count).lanes > 1
        ):
            counter = builder.declare(constant(Elem.I64, 0), op.index.name)

            def goes_on() -> Value:
                index = self.replacements[op.index] = builder.get(counter)
                builder.set(counter, builder.index(Poly.of(index) + 1))
                running = builder.get(self.mapped(op.running)) if op.running else TRUE
                return builder.all_of(
                    builder.compute(Opcode.LT, index, self.mapped(op.count)), running
                )

            self._until_all_leave(op, goes_on)
        else:
            self.copy(op)

    def each_lane(self, write: Callable[[int], object]) -> None:
        """Scalar code for each lane that is on, in order."""
        for lane in range(self.width):
            self.builder.branch(take(self.builder, self.mask, [lane]), partial(write, lane))

    def _parts(self, op: Print, lane: int) -> tuple[str | Value, ...]:
        return tuple(
            part if isinstance(part, str) else take(self.builder, part, [lane])
            for part in self.mapped(op.parts)
        )

    def _where(self, condition: Value, write: Callable[[], None], is_rare: bool = False) -> None:
        """A branch with no `else` is taken to be the exception, as in most library functions."""
        mask = self.builder.all_of(self.mask, condition)

        def masked() -> None:
            with self._masked(mask if mask.lanes > 1 else TRUE):
                write()

        self.builder.branch(
            any_lane(self.builder, mask), masked, expected=False if is_rare else None
        )

    def _note_last_readers(self, block: Block) -> None:
        declared = {op.cell for op in block if isinstance(op, Declare)}
        for op in reversed(block):
            read = {each.cell for each in find((op,), Get)}
            read.update(cell for each in find((op,), Accumulate) for cell in each.cells)
            if isinstance(op, For | While):
                self._ends_with[_identity(op)] = declared & read
            declared -= read

    def _until_all_leave(self, loop: For | While, head: Callable[[], Value]) -> None:
        builder = self.builder
        inside = builder.declare(self.mask, "inside", self.width)

        @contextmanager
        def still_inside() -> Iterator[None]:
            with self._masked(builder.get(inside)):
                # Lanes that have left need not keep what no one will read after the loop.
                for cell in self._ends_with.get(_identity(loop), ()):
                    self._declared_under[self.mapped(cell)] = self.mask
                yield

        # Mere arithmetic is harmless under an empty mask, and makes a tighter loop before the test.
        early = tuple(op for op in loop.body if isinstance(op, _ARITHMETIC))
        late = tuple(op for op in loop.body if not isinstance(op, _ARITHMETIC))
        if not all(isinstance(op, Poll) for op in late):
            early, late = (), loop.body

        def run(block: Block) -> None:
            with still_inside():
                self.inline(block)

        def any_stays() -> Value:
            with still_inside():
                builder.set(inside, builder.all_of(self.mask, head()))
            run(early)
            return any_lane(builder, builder.get(inside))

        builder.repeat(any_stays, partial(run, late))

    @contextmanager
    def _masked(self, mask: Value) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        yield
        self.mask = outer


def _identity(loop: For | While) -> Value:
    """What stays the same when a poll is added to the loop."""
    return loop.index if isinstance(loop, For) else loop.condition
