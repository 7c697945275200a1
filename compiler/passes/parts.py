"""Sees a part of a buffer, such as one row, as a buffer of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from klc.lang.ir.ops import Accessor, Block, Op
from klc.lang.ir.traverse import blocks, with_blocks
from klc.lang.ir.values import Buffer


def narrowed(block: Block, parts: Mapping[Accessor, Buffer]) -> Block:
    """`block` with each of these accesses made to its part, which takes the last subscripts."""

    def change(op: Op) -> Op:
        if isinstance(op, Accessor) and (part := parts.get(op)):
            return replace(op, buffer=part, index=op.index[len(op.index) - len(part.shape) :])
        return with_blocks(op, [narrowed(inner, parts) for inner in blocks(op)])

    return tuple(map(change, block))
