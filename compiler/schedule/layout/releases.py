"""Marks where threads have done with a stage, so that the producer can fill it again."""

from __future__ import annotations

from collections.abc import Mapping

from klc.compiler.schedule.layout.layouts import Pipeline
from klc.compiler.schedule.ops import AwaitProduct, ReleaseTile, TileMove, TileProduct
from klc.lang.ir.ops import Block, For, Forall, Op, Store
from klc.lang.ir.traverse import blocks, find, state, walk, with_blocks
from klc.lang.ir.values import Buffer, Value


def with_releases(block: Block, pipelines: Mapping[Value, Pipeline]) -> Block:
    """`block` with each copied tile released once the last product of it is done."""
    ops: list[Op] = []
    copied: set[Buffer] = set()
    for at, op in enumerate(block):
        pipeline = pipelines.get(op.index) if isinstance(op, For) else None
        if isinstance(op, TileMove):
            copied.update(store.buffer for store in find(op.body, Store))
        elif not (isinstance(op, Forall) or (pipeline and pipeline.only_multiplies)):
            op = with_blocks(op, [with_releases(inner, pipelines) for inner in blocks(op)])
        done = [tile for tile in _multiplied((op,)) if tile in copied]
        done = [tile for tile in done if not _is_needed(tile, block[at + 1 :])]
        ops += op, *map(ReleaseTile, done)
        copied -= {*done}
    return tuple(ops)


def _multiplied(block: Block) -> dict[Buffer, None]:
    products = (op for op in walk(block) if isinstance(op, TileProduct | AwaitProduct))
    return dict.fromkeys(tile for op in products for tile in (op.left, op.right))


def _is_needed(tile: Buffer, block: Block) -> bool:
    """Whether `block` multiplies it before it fills it again."""
    users = (op for op in walk(block) if tile in state(op))
    return isinstance(next(users, None), TileProduct | AwaitProduct)
