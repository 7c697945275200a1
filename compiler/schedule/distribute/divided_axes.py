"""Splits an axis in two where subscripts divide its index, as those of a reshaped view do.

With `k` as `8 * a + b`, `x[k // 8]` is `x[a]`: lanes share a load or make a wide one, where they
would have gathered.
"""

from __future__ import annotations

from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.loops import is_ordered, is_pinned
from klc.compiler.schedule.runs import quotients_in
from klc.lang.ir.ops import AccumulateAt, For, Forall, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains

_MOST_AXES = 8


def split_divided_axes(loop: Forall, context: Scheduling) -> Forall:
    if is_pinned(loop) or is_ordered(loop) or contains(loop.body, AccumulateAt):
        return loop
    split = _next_split(loop, context)
    if split is None or not context.choose("divide_axes", loop.span, SWITCH, True):
        return loop
    while split is not None and len(loop.indices) < _MOST_AXES:
        loop = _split(loop, *split, context.policy.shuffled_stride)
        split = _next_split(loop, context)
    return loop


def _next_split(loop: Forall, context: Scheduling) -> tuple[int, Poly, Poly] | None:
    """An axis, and the two extents whose product it is."""
    quotients, facts = quotients_in(loop), context.assumptions.facts
    for axis in reversed(range(len(loop.indices))):
        for quotient in quotients:
            inner = quotient.denominator
            outer, rest = loop.extents[axis].divide(inner)
            if (
                quotient.numerator.slope(loop.indices[axis]) == 1
                and rest == 0
                and 1 not in (outer, inner)
                and all(map(facts.nonnegative, (outer, inner)))
            ):
                return axis, outer, inner
    return None


def _split(loop: Forall, axis: int, outer: Poly, inner: Poly, most_unrolled: int) -> Forall:
    """A few neighbours on the last axis stay in one iteration, and are stored together."""
    copier, before, after = Rewriter(), loop.extents[:axis], loop.extents[axis + 1 :]
    copies = 0 if after else inner.constant or 0
    if 0 < copies <= most_unrolled and not contains(loop.body, Forall, For, While):
        with copier.like(loop, (*before, outer)) as new:
            for offset in range(copies):
                copier.bind(loop.indices, [*new[:axis], Poly.of(new[axis]) * inner + offset])
                copier.inline(loop.body)
    else:
        with copier.like(loop, (*before, outer, inner, *after)) as new:
            whole = Poly.of(new[axis]) * inner + Poly.of(new[axis + 1])
            copier.bind(loop.indices, [*new[:axis], whole, *new[axis + 2 :]])
            copier.inline(loop.body)
    [split] = copier.builder.ops
    assert isinstance(split, Forall)
    return split
