"""Runs all the steps of a short axis side by side, so that no lanes need lie along it."""

from __future__ import annotations

from collections.abc import Callable

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.jam import differences, is_common, jam
from klc.compiler.schedule.loops import is_ordered, is_pinned, outermost_loops, reductions
from klc.lang.analysis.places import axes
from klc.lang.ir.ops import Allocate, Block, Compute, For, Forall, Load, Opcode, Print, While
from klc.lang.ir.poly import product
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Value


def jam_taps(loop: Forall, context: Scheduling) -> Forall:
    """For a loop whose last axis goes to lanes: the short axes along which a window moves.

    Such a window has its taps copied, each to a row of its own.
    """

    def is_tap(loop: Forall, index: Value) -> bool:
        others = [each for each in loop.indices if each is not index]
        return index is not loop.indices[-1] and any(
            at.slope(index) == 1 and any(at.slope(other) == 1 for other in others)
            for op in find(loop.body, Load)
            for at in op.index
        )

    return _jam_short_axes(loop, is_tap, context)


def jam_lists(loop: Forall, context: Scheduling) -> Forall:
    """The short axes that pick among the items of a list, which then need no branch."""

    def picks_items(loop: Forall, index: Value) -> bool:
        return len(loop.indices) > 1 and any(
            op.opcode is Opcode.LT and op.args[0] is index and op.args[1].constant is not None
            for op in find(loop.body, Compute)
        )

    return _jam_short_axes(loop, picks_items, context)


def _jam_short_axes(
    loop: Forall, is_wanted: Callable[[Forall, Value], bool], context: Scheduling
) -> Forall:
    if is_pinned(loop) or is_ordered(loop) or contains(loop.body, For, While, Allocate, Print):
        return loop
    for axis in reversed(range(len(loop.indices))):
        copies = loop.extents[axis].constant or 0
        if 1 < copies <= context.policy.jammed_axis and is_wanted(loop, loop.indices[axis]):
            is_cheap = copies * cost(loop.body) <= context.policy.jammed_operations
            if context.choose("jam", loop.span, (1, copies), copies if is_cheap else 1) > 1:
                [jammed] = jam(loop, axis, copies, is_even=True)
                assert isinstance(jammed, Forall)
                return _jam_short_axes(jammed, is_wanted, context)
    return loop


def jam_channels(loop: Forall, context: Scheduling) -> Block | None:
    """For long reductions that keep a tiny last axis, as a mean colour does: all run side by side.

    Lanes can then lie along the reduced axis, and each takes whole pixels.
    """
    if is_pinned(loop) or is_ordered(loop) or contains(loop.body, Allocate, Print):
        return None
    policy, geometry, last = context.policy, context.geometry, len(loop.indices) - 1
    tiny = range(policy.fixed_last_axis + 1)
    if (copies := loop.extents[last].constant or 0) not in tiny[2:]:
        return None
    differing = differences(loop, last)
    outer = [index for index, extent in axes(loop).items() if extent.constant not in tiny]

    def reads_pixels(inner: Forall) -> bool:
        """Each just once. Lanes would do better along an axis that shares the loads."""
        return any(
            geometry.is_adjacent(op, loop.indices[last])
            and geometry.is_streamed(op, [*outer, *inner.indices])
            for op in find(inner.body, Load)
        )

    long = [
        each
        for each in outermost_loops(loop.body)
        if is_common(each, differing) and reductions(each) and reads_pixels(each)
        if context.assumptions.exceeds(product(each.extents), policy.short_column)
    ]
    if not long or copies * sum(cost(each.body) for each in long) > policy.jammed_operations:
        return None
    if not context.choose("jam_channels", loop.span, SWITCH, True):
        return None
    return jam(loop, last, copies, is_even=True)
