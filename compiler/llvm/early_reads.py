"""Moves a GPU thread's reads of read-only memory ahead of its arithmetic, so that they overlap.

`ptxas` would rather save registers: it leaves a load just before its first use.
"""

from __future__ import annotations

from klc.compiler.lane import Global, Permute, Read, Vote, Write
from klc.lang.ir.ops import Block, Compute, Declare, Get, If, Op, Set
from klc.lang.ir.traverse import blocks, definitions, operands, walk, with_blocks
from klc.lang.ir.values import Value

_BYTES_IN_FLIGHT = 64
"""For each thread. More would cost registers, and the memory system is full by then."""

_MOVABLE = Compute | Permute | Vote
_PASSABLE = _MOVABLE | Read | Write | Declare | Get | Set | If
"""Not what may stop the thread, since a check may guard the read, nor what makes it wait."""


def read_early(block: Block) -> Block:
    settled: list[Op] = []
    passed: list[Op] = []
    in_flight = 0
    for op in block:
        if inner := blocks(op):
            op = with_blocks(op, [read_early(each) for each in inner])
        if not all(isinstance(each, _PASSABLE) for each in walk((op,))):
            settled += [*passed, op]
            passed, in_flight = [], 0
        elif isinstance(op, Read) and _is_read_only(op):
            size = op.result.elem.size * op.result.lanes
            needed = _needed_by(op, passed)
            if in_flight + size > _BYTES_IN_FLIGHT or not all(
                isinstance(n, _MOVABLE) for n in needed
            ):
                needed, in_flight = set(passed), 0
            settled += [*(each for each in passed if each in needed), op]
            passed, in_flight = [each for each in passed if each not in needed], in_flight + size
        else:
            passed.append(op)
    return (*settled, *passed)


def _is_read_only(op: Read) -> bool:
    return isinstance(op.place.memory, Global) and op.place.memory.read_only


def _needed_by(read: Read, earlier: list[Op]) -> set[Op]:
    wanted: set[Value] = set(operands(read))
    needed = set()
    for op in reversed(earlier):
        if not wanted.isdisjoint(definitions(op)):
            needed.add(op)
            wanted.update(operands(op))
    return needed
