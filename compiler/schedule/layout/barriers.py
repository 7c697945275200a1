"""Decides where the threads of a group must wait for each other."""

from __future__ import annotations

from collections.abc import Mapping, Set

from klc.compiler.schedule.layout.layouts import Pipeline
from klc.compiler.schedule.loops import accesses_in
from klc.compiler.schedule.ops import GroupBarrier, RowLoop, TileProduct
from klc.lang.ir.ops import Block, For, Forall, If, Op
from klc.lang.ir.traverse import blocks, find, with_blocks
from klc.lang.ir.values import Buffer, Value

_Uses = frozenset[tuple[Buffer, bool]]
"""Buffers, each with whether it is written."""


def insert_barriers(
    block: Block,
    private: Set[Buffer],
    repeats: bool,
    pipelines: Mapping[Value, Pipeline] | None = None,
) -> Block:
    """A barrier between any two statements that touch one buffer, if either writes it.

    Once a pipeline has started, it keeps its own tiles in order. What it runs ahead stays as it
    is, since the pipeline knows those operations by identity.
    """
    ahead = {op for each in (pipelines or {}).values() for op in each.ahead}

    def insert(block: Block, pending: _Uses, private: Set[Buffer]) -> Block:
        ops: list[Op] = []
        for op in block:
            own, is_compound = _uses((op,), private), blocks(op) and not isinstance(op, Forall)
            pipeline = (pipelines or {}).get(op.index) if isinstance(op, For) else None
            if (pipeline or not is_compound) and _conflicts(own, pending):
                ops.append(GroupBarrier())
                pending = frozenset()
            if isinstance(op, RowLoop):
                op = with_blocks(op, [insert(op.body, frozenset(), private)])
            elif is_compound and op not in ahead:
                entry = pending if isinstance(op, If) else pending | own
                unseen = private | {*pipeline.tiles} if pipeline else private
                op = with_blocks(op, [insert(inner, entry, unseen) for inner in blocks(op)])
            ops.append(op)
            pending |= own
        return tuple(ops)

    return insert(block, _uses(block, private) if repeats else frozenset(), private)


def _uses(block: Block, private: Set[Buffer]) -> _Uses:
    uses = {(op.buffer, op.effect.writes) for op in accesses_in(block)}
    uses.update((tile, False) for op in find(block, TileProduct) for tile in op.sides)
    return frozenset(use for use in uses if use[0] not in private)


def _conflicts(uses: _Uses, earlier: _Uses) -> bool:
    return any((b, True) in earlier or (writes and (b, False) in earlier) for b, writes in uses)
