"""Moves a GPU thread's reads of read-only memory ahead of its arithmetic, so that they overlap.

`ptxas` would rather save registers: it leaves a load just before its first use.
"""

from __future__ import annotations

from klc.compiler.lane.ops import Permute, Read, Vote, Write
from klc.lang.ir.ops import Block, Compute, Declare, Get, If, Op, Set
from klc.lang.ir.traverse import blocks, definitions, operands, walk, with_blocks
from klc.lang.ir.values import Value

_MOVABLE = Compute | Permute | Vote
_PASSABLE = _MOVABLE | Read | Write | Declare | Get | Set | If
"""Not what may stop the thread, since a check may guard the read, nor what makes it wait."""


def read_early(block: Block, most_bytes: int) -> Block:
    """`block` with reads brought together, in runs of up to `most_bytes`."""
    settled: list[Op] = []
    passed: list[Op] = []
    in_flight = 0
    for op in block:
        if inner := blocks(op):
            op = with_blocks(op, [read_early(each, most_bytes) for each in inner])
        if not all(isinstance(each, _PASSABLE) for each in walk((op,))):
            settled += [*passed, op]
            passed, in_flight = [], 0
        elif isinstance(op, Read) and op.place.is_read_only_global:
            size = op.result.elem.size * op.result.lanes
            needed = _needed_by(op, passed)
            if in_flight + size > most_bytes or not all(isinstance(n, _MOVABLE) for n in needed):
                needed, in_flight = set(passed), 0
            settled += [*(each for each in passed if each in needed), op]
            passed, in_flight = [each for each in passed if each not in needed], in_flight + size
        else:
            passed.append(op)
    return (*settled, *passed)


def _needed_by(read: Read, earlier: list[Op]) -> set[Op]:
    wanted: set[Value] = set(operands(read))
    needed = set()
    for op in reversed(earlier):
        if not wanted.isdisjoint(definitions(op)):
            needed.add(op)
            wanted.update(operands(op))
    return needed
