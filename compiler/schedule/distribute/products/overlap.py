"""Lets a warpgroup's products run while its threads work on the totals of others.

A trip's last product moves into the next trip. There it starts together with the first ones, and is
awaited only once the work on their totals is done. So attention's softmax hides behind a product.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.loops import tiles_in
from klc.compiler.schedule.ops import AwaitProduct, TileCopy, TileProduct
from klc.compiler.schedule.slices import slice_for
from klc.lang.analysis.effects import effects
from klc.lang.ir.ops import Block, Check, Compute, For, Forall, Op, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import (
    blocks,
    contains,
    defined_in,
    find,
    free_values,
    state,
    walk,
    with_blocks,
)
from klc.lang.ir.values import Buffer
from klc.lang.source import Span


def overlap_products(block: Block, span: Span, context: Scheduling) -> Block:
    ops: list[Op] = []
    for op in block:
        if (
            isinstance(op, For)
            and (parts := _parts(op))
            and context.choose("overlap", span, SWITCH, _fits(op, context), regroups=False)
        ):
            ops += _rotated(op, *parts)
        elif isinstance(op, Forall):
            ops.append(op)
        else:
            ops.append(
                with_blocks(op, [overlap_products(each, span, context) for each in blocks(op)])
            )
    return tuple(ops)


def _parts(loop: For) -> tuple[Block, Block] | None:
    """What stays in a trip, and what moves on: the last product, and all that needs it."""
    body, products = loop.body, find(loop.body, TileProduct)
    is_straight = all(op in body and op.unit == "wgmma" for op in products)
    if len(products) < 2 or not is_straight or loop.running or contains(body, Check):
        return None
    first = body.index(products[-1])
    while isinstance(body[first - 1], TileCopy) or _fills(body[first - 1], products[-1].right):
        first -= 1
    moved = list(body[first : body.index(products[-1]) + 1])
    for op in body[first + len(moved) :]:
        if any(_must_follow(op, each) for each in moved):
            moved.append(op)
    staying = tuple(op for op in body if op not in moved)
    scalars = slice_for(staying, free_values(tuple(moved)))
    own = {each for op in staying if op.effect.declares for each in state(op)}
    needs_trip = any(own.intersection(state(op)) for op in walk(tuple(moved)))
    if needs_trip or not all(isinstance(op, Compute) for op in scalars):
        return None
    return staying, (*scalars, *moved)


def _fills(op: Op, tile: Buffer) -> bool:
    return tile in effects((op,)).writes


def _fits(loop: For, context: Scheduling) -> bool:
    """All its totals are then live at once, beside two trips' left operands of the last."""
    products = find(loop.body, TileProduct)
    columns = sum(op.shape[1] for op in products) + products[-1].shape[2]
    is_wide = all(tile.elem.size > 2 for tile in tiles_in(loop.body))  # See `rounding`.
    return is_wide and columns <= context.policy.overlapped_columns


def _rotated(loop: For, staying: Block, moved: Block) -> Block:
    copier, count = Rewriter(), Poly.of(loop.count)
    builder = copier.builder

    def at(trip: Poly, part: Block) -> Block:
        start = builder.bookmark()
        copier.bind([loop.index], [trip])
        copier.inline(part)
        return builder.written_since(start)

    def write() -> None:
        at(ZERO, staying)
        with builder.loop(count - 1, loop.index.name, span=loop.span) as index:
            start = builder.bookmark()
            old, new = at(Poly.of(index), moved), at(Poly.of(index) + 1, staying)
            builder.rewrite_since(start, _interleaved(old, new))
        at(count - 1, moved)

    builder.branch(builder.relate(Opcode.LT, 0, count), write)
    return remove_dead_code(tuple(builder.ops))


def _interleaved(old: Block, new: Block) -> Block:
    """Both blocks, with each product started as early, and awaited as late, as can be."""
    waiting = {
        op: [each for each in (old + new)[:at] if _must_follow(op, each)]
        for at, op in enumerate(old + new)
    }
    left, done, running = [*new, *old], set[Op](), list[TileProduct]()
    ops: list[Op] = []
    while left or running:
        ready = [op for op in left if done.issuperset(waiting[op])]
        feeding = [op for op in ready if isinstance(op, Compute | TileCopy | TileProduct)]
        if not ready:
            done.add(oldest := running.pop(0))
            ops.append(AwaitProduct(oldest.totals, oldest.left, oldest.right))
            continue
        left.remove(op := (feeding or ready)[0])
        if isinstance(op, TileProduct):
            running.append(op)
            ops.append(replace(op, runs_on=True))
        else:
            done.add(op)
            ops.append(op)
    return tuple(ops)


def _must_follow(op: Op, earlier: Op) -> bool:
    declared = state(earlier) if earlier.effect.declares else ()
    return (
        not effects((op,)).commutes_with(effects((earlier,)))
        or not defined_in((earlier,)).isdisjoint(free_values((op,)))
        or any(each in declared for inner in walk((op,)) for each in state(inner))
    )
