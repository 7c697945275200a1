"""Decides where the threads of a group must wait for each other."""

from __future__ import annotations

from collections.abc import Set

from klc.compiler.schedule.loops import accesses_in
from klc.compiler.schedule.ops import GroupBarrier
from klc.lang.ir.ops import Block, Forall, If, Op
from klc.lang.ir.traverse import blocks, with_blocks
from klc.lang.ir.values import Buffer

_Uses = frozenset[tuple[Buffer, bool]]
"""Buffers, each with whether it is written."""


def insert_barriers(block: Block, private: Set[Buffer], repeats: bool) -> Block:
    """A barrier between any two statements that touch one buffer, if either writes it."""

    def accesses(block: Block) -> _Uses:
        return frozenset(
            (op.buffer, op.effect.writes) for op in accesses_in(block) if op.buffer not in private
        )

    def insert(block: Block, pending: _Uses) -> Block:
        ops: list[Op] = []
        for op in block:
            own = accesses((op,))
            if isinstance(op, Forall) or not blocks(op):
                if any(
                    (b, True) in pending or (writes and (b, False) in pending) for b, writes in own
                ):
                    ops.append(GroupBarrier())
                    pending = frozenset()
            else:
                entry = pending if isinstance(op, If) else pending | own
                op = with_blocks(op, [insert(inner, entry) for inner in blocks(op)])
            ops.append(op)
            pending |= own
        return tuple(ops)

    return insert(block, accesses(block) if repeats else frozenset())
