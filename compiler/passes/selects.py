"""If-conversion: turns cheap branches that only compute into selects, with no mask and no jump.

`a if c else b` must compute one of its sides anyway, so it may be fairly long. A branch with one
side is the way to write a rare case, and stays unless that side is very short.
"""

from __future__ import annotations

from collections import ChainMap
from functools import cache

from klc.compiler.passes.cost import cost
from klc.lang.ir.ops import Block, Compute, Declare, Get, If, KernelIR, Load, Op, Set
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, defined_in, find
from klc.lang.ir.values import Cell, Value

_MAX_COST_OF_EXCEPTION = 10
"""Of a branch with one side, which is then paid for even where it is not taken."""
_MAX_COST_OF_CHOICE = 48
"""Of the longer of two sides."""
_MAX_COST_OF_SHORTER_SIDE = 12
"""This is what a select adds where every lane would have taken the longer side."""


def convert_branches(kernel: KernelIR) -> KernelIR:
    return _IfConverter().kernel(kernel) if contains(kernel.body, If) else kernel


def with_selects(block: Block) -> Block:
    converter = _IfConverter()
    converter.inline(block)
    return tuple(converter.builder.ops)


class _IfConverter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._is_cheap = cache(self._is_worth_converting)

    def visit(self, op: Op) -> None:
        if isinstance(op, If) and self._is_cheap(op) and self._loads_are_safe(op):
            contents: ChainMap[Cell, Value] = ChainMap()
            self._choose(op, contents)
            for cell, value in contents.items():
                self.builder.set(self.mapped(cell), value, op.span)
        else:
            self.copy(op)

    def _is_worth_converting(self, op: If) -> bool:
        for each in op.then + op.otherwise:
            is_simple = isinstance(each, Compute | Get | Set | Declare | Load)
            if not (is_simple or (isinstance(each, If) and self._is_cheap(each))):
                return False
        shorter, longer = sorted([cost(op.then), cost(op.otherwise)])
        limit = _MAX_COST_OF_CHOICE if op.then and op.otherwise else _MAX_COST_OF_EXCEPTION
        return shorter <= _MAX_COST_OF_SHORTER_SIDE and longer <= limit

    def _loads_are_safe(self, op: If) -> bool:
        """Whether every load may run whatever the condition is."""
        loads = find((op,), Load)
        inside = defined_in((op,)) if loads else set()
        return all(
            load.buffer.is_read_only
            and not any(value in inside for poly in load.index for value in poly.values())
            and not self.mapped(load.access).bounds
            and all(map(self.builder.facts.in_range, self.mapped(load.index), load.buffer.shape))
            for load in loads
        )

    def _choose(self, op: If, contents: ChainMap[Cell, Value]) -> None:
        """Computes both sides, and records in `contents` what each assigned cell then holds."""
        then, otherwise = contents.new_child(), contents.new_child()
        self._run_side(op.then, then)
        self._run_side(op.otherwise, otherwise)
        condition = self.builder.decided(self.mapped(op.condition))
        for cell in {**then.maps[0], **otherwise.maps[0]}:
            sides = self._held(cell, then), self._held(cell, otherwise)
            contents[cell] = self.builder.select(condition, *sides)

    def _run_side(self, block: Block, contents: ChainMap[Cell, Value]) -> None:
        """Writes `block` unconditionally, with its assignments going only to `contents`."""
        for op in block:
            match op:
                case Declare(initial=value) | Set(value=value):
                    contents[op.cell] = self.mapped(value)
                case Get():
                    self.replacements[op.result] = self._held(op.cell, contents)
                case If():
                    self._choose(op, contents)
                case _:
                    self.copy(op)
        for op in block:
            if isinstance(op, Declare):
                del contents[op.cell]

    def _held(self, cell: Cell, contents: ChainMap[Cell, Value]) -> Value:
        return contents[cell] if cell in contents else self.builder.get(self.mapped(cell))
