"""Recognises a `for` loop that only adds up terms. It needs no tape, and no order."""

from __future__ import annotations

from klc.lang.analysis.effects import effects
from klc.lang.ir.ops import (
    Accumulate,
    Allocate,
    Block,
    Compute,
    For,
    Forall,
    Get,
    If,
    Op,
    Opcode,
    Set,
)
from klc.lang.ir.traverse import assigned_cells, blocks, operands, state, walk
from klc.lang.ir.values import Cell, Value


class Summation:
    def __init__(self, loop: For) -> None:
        touched = effects((loop,))
        self.steps: dict[Set, tuple[Compute, int]] = {}
        """Each assignment, with its addition, and which operand of that is the sum so far."""
        self._sums: set[Value] = set()
        self._additions: dict[Value, tuple[Compute, int]] = {}
        # Its body would run in a lane, which has no room for tiles or for the user's loops.
        is_large = any(
            isinstance(op, Allocate) or (isinstance(op, Forall) and op.construct)
            for op in walk(loop.body)
        )
        self.is_sum = (
            not (loop.running or touched.communicates or is_large)
            and all(
                isinstance(cell, Cell) and self._only_adds(loop.body, cell, None)
                for cell in touched.writes
            )
            and not self._looks_at_a_sum(loop.body)
        )

    def _looks_at_a_sum(self, body: Block) -> bool:
        """Whether a sum so far has any use but as one operand of its next step."""
        stepping: set[Op] = {*self.steps, *(addition for addition, _ in self.steps.values())}
        return any(
            sum(value in self._sums for value in operands(op)) > (1 if op in stepping else 0)
            for op in walk(body)
        )

    def _only_adds(self, block: Block, cell: Cell, held: Value | None) -> bool:
        """`held` is the value that is known to be in `cell`."""
        for op in block:
            match op:
                case Get() if op.cell is cell:
                    self._sums.add(held := op.result)
                case Compute() if held in (addends := _addends(op)):
                    self._additions[op.result] = op, addends.index(held)
                case Set() if op.cell is cell:
                    addition, at = self._additions.get(op.value, (None, 0))
                    if addition is None or addition.args[at] is not held:
                        return False
                    self.steps[op] = addition, at
                    self._sums.add(held := op.value)
                case Accumulate() if cell in op.cells:
                    held = None
                    if op.operator.kind is not Opcode.ADD:
                        return False
                case _ if cell in state(op):
                    return False
                case _:
                    known = held if isinstance(op, If) else None
                    if not all(self._only_adds(each, cell, known) for each in blocks(op)):
                        return False
                    held = None if cell in assigned_cells((op,)) else held
        return True


def _addends(op: Compute) -> list[object]:
    """Its operands, with False in place of any that it does not simply add."""
    positions = {Opcode.ADD: (0, 1), Opcode.SUB: (0,), Opcode.FMA: (2,)}.get(op.opcode, ())
    return [arg if at in positions else False for at, arg in enumerate(op.args)]
