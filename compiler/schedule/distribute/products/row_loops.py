"""Turns a loop of a GPU's group into a `RowLoop`, with its other loops as lanes."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.rare_branches import speculated
from klc.compiler.schedule.distribute.serialise import in_order, serialise
from klc.compiler.schedule.loops import combines, is_pinned, outermost_loops, replace_loops
from klc.compiler.schedule.ops import LaneLoop, RowLoop
from klc.lang.ir.ops import Allocate, Block, For, Forall, While
from klc.lang.ir.traverse import contains, find, walk


def suits_rows(loop: Forall, context: Scheduling) -> bool:
    """Whether each iteration along its first axis can do without the others, and without a tile."""
    is_free = not any(map(is_pinned, find((loop,), Forall)))
    lanes = [each.body for each in outermost_loops(_row(loop))]
    is_short = all(suits_registers(body, context) for body in lanes)
    return is_free and is_short and not combines(loop) and not contains(loop.body, Allocate)


def suits_registers(body: Block, context: Scheduling) -> bool:
    """Whether a thread can afford a copy of it for each element that it holds."""
    is_short = sum(1 for _ in walk(body)) <= context.policy.bulky_epilogue
    return is_short and not contains(body, Forall, For, While)


def row_loop(loop: Forall, context: Scheduling) -> RowLoop:
    def along_row(inner: Forall) -> Block:
        if len(inner.indices) > 1:
            outer = replace(inner, indices=inner.indices[:1], extents=inner.extents[:1])
            return replace_loops(in_order(replace(outer, body=_row(inner)), context), along_row)
        body = remove_dead_code(serialise(inner.body, context))
        return speculated(LaneLoop(inner.indices, inner.extents, body, inner.span), context)

    return RowLoop(
        loop.indices[:1], loop.extents[:1], replace_loops(_row(loop), along_row), loop.span
    )


def _row(loop: Forall) -> Block:
    """What `loop` does for one index along its first axis."""
    if len(loop.indices) == 1:
        return loop.body
    return (replace(loop, indices=loop.indices[1:], extents=loop.extents[1:]),)
