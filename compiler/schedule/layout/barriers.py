"""Decides where the threads of a group must wait for each other."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass

from klc.compiler.schedule.loops import touches
from klc.lang.ir.ops import Block, Effect, Forall, If, Op
from klc.lang.ir.traverse import blocks, with_blocks
from klc.lang.ir.values import Buffer


@dataclass(frozen=True, eq=False)
class Meet(Op):
    """All that the group's threads did before is visible to all of them after."""

    effect = Effect(communicates=True)


Accesses = frozenset[tuple[Buffer, bool]]
"""Buffers, each with whether it is written."""


def insert_meetings(block: Block, private: Set[Buffer], repeats: bool) -> Block:
    """A `Meet` between any two statements that touch one buffer, if either writes it."""

    def accesses(block: Block) -> Accesses:
        return frozenset(
            (op.buffer, op.effect.writes) for op in touches(block) if op.buffer not in private
        )

    def insert(block: Block, unmet: Accesses) -> Block:
        ops: list[Op] = []
        for op in block:
            own = accesses((op,))
            if isinstance(op, Forall) or not blocks(op):
                if any((b, True) in unmet or (writes and (b, False) in unmet) for b, writes in own):
                    ops.append(Meet())
                    unmet = frozenset()
            else:
                entry = unmet if isinstance(op, If) else unmet | own
                op = with_blocks(op, [insert(inner, entry) for inner in blocks(op)])
            ops.append(op)
            unmet |= own
        return tuple(ops)

    return insert(block, accesses(block) if repeats else frozenset())
