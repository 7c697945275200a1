"""Skips the write of a blend with what is there already, if no lane takes the new value.

So a conditional store that has become a whole one stays cheap where its condition is rare.
"""

from __future__ import annotations

from klc.compiler.lane.ops import Location, Read, Vote, Write
from klc.lang.elements import Elem
from klc.lang.ir.ops import Block, Compute, If, Op, Opcode
from klc.lang.ir.traverse import blocks, walk, with_blocks
from klc.lang.ir.values import Value

_NARROW = 2
"""Elements up to this size are so many to a vector that some lane nearly always changes."""


def skip_idle_write_backs(block: Block) -> Block:
    ops: list[Op] = []
    contents: dict[Value, Location] = {}
    """Whole vectors that were read, while nothing has been written since."""
    blends: dict[Value, tuple[Value, Value]] = {}
    """For each select, its condition and what it gives otherwise."""
    for op in block:
        match op:
            case Read(mask=None) if op.result.lanes > 1 and op.result.elem.size > _NARROW:
                contents[op.result] = op.place
            case Compute(opcode=Opcode.SELECT, args=(condition, _, kept)) if condition.lanes > 1:
                blends[op.result] = condition, kept
            case Write(mask=None) if op.value in blends:
                condition, kept = blends[op.value]
                if contents.get(kept) == op.place:
                    changes = Value(Elem.BOOL)
                    ops.append(Vote(changes, "any", condition))
                    op = If(changes, (op,))
            case _ if inner := blocks(op):
                op = with_blocks(op, list(map(skip_idle_write_backs, inner)))
        if contents and any(each.effect.writes for each in walk((op,))):
            contents.clear()
        ops.append(op)
    return tuple(ops)
