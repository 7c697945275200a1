"""Cuts the vectors of a CPU's divergent loops into single registers.

LLVM cuts wide vectors by itself, but keeps their masks whole, so each trip would pack its
comparisons together and unpack them again for every `select`, on the critical path.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from klc.compiler.lane.ops import Permute, Vote
from klc.lang.elements import Elem
from klc.lang.ir.ops import Block, Compute, Declare, Get, Op, Opcode, Set, While
from klc.lang.ir.traverse import blocks, definitions, find, with_blocks
from klc.lang.ir.values import Cell, Value


def split_loops(body: Block, vector_bytes: int) -> Block:
    """Other operations still see whole vectors, and LLVM drops the joins that none of them use."""
    loops = [loop for loop in find(body, While) if any(isinstance(op, Vote) for op in loop.head)]
    compared = {
        arg.elem.size
        for loop in loops
        for op in find((loop,), Compute)
        for arg in op.args
        if op.result.elem is Elem.BOOL and arg.lanes > 1 and arg.elem is not Elem.BOOL
    }
    if not compared:
        return body
    cells = {op.cell for loop in loops for op in find((loop,), Set)}
    return _LoopSplitter(vector_bytes // min(compared), loops, cells).block(body, in_loop=False)


class _LoopSplitter:
    def __init__(self, width: int, loops: Sequence[While], cells: set[Cell]) -> None:
        self._width = width
        self._loops = loops
        self._cells = {
            cell: [replace(cell, lanes=width) for _ in range(cell.lanes // width)]
            for cell in cells
            if cell.lanes > width
        }
        self._parts: dict[Value, list[Value]] = {}

    def block(self, block: Block, in_loop: bool) -> Block:
        return tuple(new for op in block for new in self._rewrite(op, in_loop))

    def _rewrite(self, op: Op, in_loop: bool) -> list[Op]:
        match op:
            case Compute() if in_loop and op.result.lanes > self._width:
                parts = self._define(op.result)
                operands = zip(*(self._cut(arg, len(parts)) for arg in op.args), strict=True)
                pieces = zip(parts, operands, strict=True)
                return [*(replace(op, result=r, args=a) for r, a in pieces), self._join(op.result)]
            case Declare(cell, value) | Set(cell, value) if cell in self._cells:
                cells = self._cells[cell]
                return list(map(type(op), cells, self._cut(value, len(cells))))
            case Get() if op.cell in self._cells:
                gets = map(Get, self._define(op.result), self._cells[op.cell])
                return [*gets, self._join(op.result)]
            case Vote(kind="any" | "all") if in_loop and op.mask in self._parts:
                return self._vote(op)
        if inner := [self.block(each, in_loop or op in self._loops) for each in blocks(op)]:
            return [with_blocks(op, inner)]
        rewritten = [op]
        for value in definitions(op):
            if value.lanes > self._width:
                for k, part in enumerate(self._define(value)):
                    lanes = range(k * self._width, (k + 1) * self._width)
                    rewritten.append(Permute(part, (value,), tuple(lanes)))
        return rewritten

    def _define(self, value: Value) -> list[Value]:
        count = value.lanes // self._width
        self._parts[value] = [Value(value.elem, lanes=self._width) for _ in range(count)]
        return self._parts[value]

    def _cut(self, value: Value, count: int) -> list[Value]:
        """A scalar stands for every part."""
        return self._parts.get(value) or [value] * count

    def _join(self, value: Value) -> Op:
        return Permute(value, tuple(self._parts[value]), tuple(range(value.lanes)))

    def _vote(self, op: Vote) -> list[Op]:
        merged, *rest = self._parts[op.mask]
        merges: list[Op] = []
        for part in rest:
            args, merged = (merged, part), Value(Elem.BOOL, lanes=self._width)
            merges.append(Compute(merged, Opcode.OR if op.kind == "any" else Opcode.AND, args))
        return [*merges, replace(op, mask=merged)]
