"""Blocks all-pairs work in registers: picks the axis along which iterations share the most.

Distances, forces and direct convolutions all have an inner loop in which one operand ignores an
axis. Jamming that axis loads the operand, and computes whatever follows from it alone, just once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from klc.compiler.passes.cost import cost, trips
from klc.compiler.passes.unroll import should_unroll
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.jam import differences, is_common, jam
from klc.compiler.schedule.extents import powers_of_two
from klc.compiler.schedule.loops import (
    is_ordered,
    is_pinned,
    outermost_loops,
    replace_loops,
)
from klc.lang.analysis.uniformity import varying
from klc.lang.ir.ops import Allocate, Block, Compute, For, Forall, Load, Op, Print, While
from klc.lang.ir.poly import product
from klc.lang.ir.traverse import blocks, contains, definitions, find, walk
from klc.lang.ir.values import Cell, Value


class _Candidate(NamedTuple):
    loop: Forall
    axis: int
    common: int
    own: int
    """The cost of one trip of its inner loops: what iterations share, and what they do not."""


def block_in_registers(loop: Forall, lane_axis: int | None, context: Scheduling) -> Forall:
    """`loop` with one axis jammed, its own or an inner loop's, if iterations share enough.

    `lane_axis` is the one that lanes will lie along, or None if each iteration gets a group.
    """
    if is_pinned(loop) or is_ordered(loop) or contains(loop.body, Allocate, Print):
        return loop
    best = max(_candidates(loop, lane_axis), key=lambda each: each.common / each.own, default=None)
    if best is None:
        return loop
    extent = best.loop.extents[best.axis]
    legal = powers_of_two(1, context.policy.jammed_axis)
    if (length := extent.constant) is not None and length <= legal[-1]:
        legal = [*(each for each in legal if each < length), max(length, 1)]
    copies = context.choose("jam", best.loop.span, legal, _copies(best, loop, legal, context))
    if copies == 1:
        return loop
    is_even = context.assumptions.is_multiple(extent, copies)
    context.note(best.loop.span, f"{copies} iterations run side by side")

    def change(each: Forall) -> Block:
        if each is best.loop:
            return jam(each, best.axis, copies, is_even)
        return (replace(each, body=replace_loops(each.body, change)),)

    *before, jammed = change(loop)
    assert isinstance(jammed, Forall) and not before
    return jammed


def _candidates(outer: Forall, lane_axis: int | None) -> Iterator[_Candidate]:
    """Only what differs between workers counts as common: the rest is cheap for all of them."""
    own_axes = range(len(outer.indices)) if len(outer.indices) > 1 else ()
    places = [(outer, axis) for axis in own_axes if axis != lane_axis]
    if lane_axis is not None:
        inner = (each for each in find(outer.body, Forall) if not is_ordered(each))
        places += [(each, 0) for each in inner if _stays_a_loop(each)]
    elif len(list(outermost_loops(outer.body))) > 1:
        return  # A group keeps its row between passes, and has no room for several.
    for loop, axis in places:
        if not any(map(_stays_a_loop, walk(loop.body))):
            continue
        seeds = outer.indices if lane_axis is None else [outer.indices[lane_axis]]
        by_worker = varying(outer.body, seeds)
        common, own = _work(loop.body, differences(loop, axis), by_worker, is_repeated=False)
        if common and own:
            yield _Candidate(loop, axis, common, own)


def _stays_a_loop(op: Op) -> bool:
    if not isinstance(op, For | Forall):
        return isinstance(op, While)
    count = trips(op)
    return count is None or not should_unroll(count, op.body)


def _work(
    block: Block, differing: set[Value | Cell], by_worker: set[Value | Cell], is_repeated: bool
) -> tuple[int, int]:
    """The common work and the rest, in one trip of each loop that is not unrolled."""
    common = own = 0
    for op in block:
        if isinstance(op, Compute) and op.result.poly is not None:
            continue  # Addresses only advance.
        if op.nested and is_common(op, differing):
            stays = _stays_a_loop(op)
            count = (trips(op) or 0) if isinstance(op, For | Forall) and not stays else 1
            for inner in blocks(op):
                shared, apart = _work(inner, differing, by_worker, is_repeated or stays)
                common, own = common + count * shared, own + count * apart
        elif not is_common(op, differing):
            own += cost((op,)) if is_repeated or _stays_a_loop(op) else 0
        elif is_repeated and not by_worker.isdisjoint(definitions(op)):
            common += cost((op,)) * (2 if isinstance(op, Load) else 1)
    return common, own


def _copies(best: _Candidate, outer: Forall, legal: list[int], context: Scheduling) -> int:
    """The most that leave the device busy and the code modest."""
    policy, assumptions = context.policy, context.assumptions
    extent, iterations = best.loop.extents[best.axis], product(outer.extents)
    if best.common * policy.least_common_work < best.own:
        return 1

    # Rows that data counts are often few.
    is_ragged = best.loop is outer and assumptions.follows_data(extent)

    def pays(copies: int) -> bool:
        return (
            copies * best.own <= policy.jammed_operations
            and not assumptions.at_most(extent, copies - 1)
            and (copies <= policy.jammed_axis // 2 or not is_ragged)
            and not (
                best.loop is outer
                and assumptions.at_most(iterations, copies * policy.fewest_jammed_iterations)
            )
        )

    return next((copies for copies in reversed(legal) if pays(copies)), 1)
