"""Moves a serial loop inside the parallel one that it repeats, if each lane keeps to itself.

`for t in T { h = a * h + x[t] }` is then one launch rather than `T`, with `h` in a register.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.producers import absorb_producers, may_interleave
from klc.compiler.passes.promotion import promote_elements
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.loops import accesses_in, is_ordered, is_pinned, tiles_in
from klc.lang.analysis.dependence import keeps_to_itself
from klc.lang.analysis.effects import effects
from klc.lang.analysis.uniformity import varying
from klc.lang.ir.ops import AccumulateAt, Atomic, Block, For, Forall, KernelIR, Op, Store, While
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, contains, defined_in, find, with_blocks
from klc.lang.ir.values import Buffer


def interchange_loops(kernel: KernelIR, context: Scheduling) -> KernelIR:
    if not any(_repeated_loop(loop) for loop in find(kernel.body, For)):
        return kernel
    tiles = {tile for loop in find(kernel.body, Forall) for tile in tiles_in(loop.body)}

    def visit(block: Block, is_nested: bool) -> Block:
        ops: list[Op] = []
        for op in block:
            inside = is_nested or isinstance(op, Forall)
            op = with_blocks(op, [visit(each, inside) for each in blocks(op)])
            if isinstance(op, For) and (swapped := _swapped(op, tiles, context)):
                # A CPU's launches are cheap, and its prefetchers want whole rows.
                pays = is_nested or context.target.is_gpu or not _changes_rows(op, swapped)
                op = swapped if context.choose("interchange", swapped.span, SWITCH, pays) else op
            ops.append(op)
        return absorb_producers(tuple(ops), _starting_with_fill) if is_nested else tuple(ops)

    return promote_elements(replace(kernel, body=visit(kernel.body, is_nested=False)))


def _repeated_loop(loop: For) -> Forall | None:
    """The plain parallel loop that ends the body, if only scalars precede it."""
    *prelude, inner = loop.body
    if loop.running or not isinstance(inner, Forall) or is_pinned(inner) or is_ordered(inner):
        return None
    is_plain = (
        effects(tuple(prelude)).is_pure
        and not contains((*prelude, *inner.body), Forall, For, While, Atomic, AccumulateAt)
        and not tiles_in(loop.body)
    )
    return inner if is_plain else None


def _swapped(loop: For, tiles: set[Buffer], context: Scheduling) -> Forall | None:
    """Only if the lanes carry something from trip to trip, and no tile holds that already."""
    if (inner := _repeated_loop(loop)) is None:
        return None
    use, local, accesses = effects((loop,)), defined_in((loop,)), accesses_in(loop.body)
    if (
        use.communicates
        or not use.reads & use.writes
        or not all(isinstance(state, Buffer) for state in use.writes)
        or any(op.buffer in tiles or op.access.unordered for op in accesses)
        or not all(local.isdisjoint(extent.values()) for extent in inner.extents)
    ):
        return None
    swapped = replace(inner, body=(replace(loop, body=loop.body[:-1] + inner.body),))
    if not keeps_to_itself(swapped, use.writes.__contains__):
        return None
    # With no lanes, nothing would make the checks that precede them.
    has_lanes = all(context.assumptions.bound(1 - n, [0]) is not None for n in inner.extents)
    return swapped if has_lanes else None


def _changes_rows(serial: For, parallel: Forall) -> bool:
    """Whether the lanes go to other elements on each trip."""
    moving = varying(serial.body, [serial.index])
    subscripts = ({v for at in op.index for v in at.values()} for op in accesses_in(serial.body))
    return any(each & moving and each & {*parallel.indices} for each in subscripts)


def _starting_with_fill(fill: Forall, loop: Forall) -> Forall | None:
    """`loop` with each lane making its own part of `fill`, which then needs no barrier."""
    is_fill = len(fill.body) == 1 and isinstance(fill.body[0], Store) and not is_pinned(fill)
    if not (is_fill and fill.extents == loop.extents and isinstance(loop.body[0], For)):
        return None
    copier = Rewriter()
    copier.bind(fill.indices, loop.indices)
    copier.inline(fill.body)
    both = replace(loop, body=(*copier.builder.ops, *loop.body))
    return both if may_interleave(fill, loop, [both]) else None
