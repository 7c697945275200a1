"""Compiles a small dimension as the constant that it is in this call, as 3 channels are.

Loops over it then unroll, and tensors of that extent fit in a lane's registers. It is done only
under a long loop, since each value gets code of its own.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from klc.compiler.schedule.assumptions import Assumptions
from klc.compiler.schedule.choices import SWITCH, Choices
from klc.compiler.schedule.loops import outermost_loops
from klc.compiler.schedule.policy import Policy
from klc.lang.analysis.places import axes
from klc.lang.ir.ops import For, Forall, KernelIR, Load
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find, split_preamble, walk
from klc.lang.ir.values import Buffer, Dimension, Value


def fix_small_extents(
    kernel: KernelIR, assumptions: Assumptions, choices: Choices, policy: Policy
) -> KernelIR:
    fixed: dict[Value, Poly] = {}
    for loop in outermost_loops(kernel.body):
        reads_pixels = _reads_many_pixels(loop, assumptions, policy)
        found = _small_dimensions(loop, len(loop.extents) > 1 or reads_pixels, assumptions, policy)
        if not (small := [each for each in found if each not in fixed]):
            continue
        is_long = reads_pixels or _is_long(loop, assumptions, policy)
        if choices.choose("fix_extents", loop.span, SWITCH, is_long):
            for each in small:
                number = assumptions.bound(Poly.of(each), range(policy.fixed_extent + 1))
                assert number is not None
                fixed[each] = Poly.of(number)
    return _with_constants(kernel, fixed) if fixed else kernel


def _is_long(loop: Forall, assumptions: Assumptions, policy: Policy) -> bool:
    iterations = product(loop.extents)
    counts = (Poly.of(op.count) for op in loop.body if isinstance(op, For))
    return assumptions.exceeds(iterations, policy.many_iterations) or any(
        assumptions.is_known(count) and assumptions.exceeds(iterations * count, policy.many_trips)
        for count in counts
    )


def _small_dimensions(
    loop: Forall, has_channels: bool, assumptions: Assumptions, policy: Policy
) -> list[Value]:
    """Those that bound a loop inside `loop`, or its last axis, if that may be channels."""
    limits = {loop.extents[-1]: policy.fixed_last_axis} if has_channels else {}
    limits |= {
        extent: policy.fixed_extent for op in walk(loop.body) for extent in axes(op).values()
    }
    small = (
        value
        for extent, limit in limits.items()
        for value in extent.values()
        if isinstance(value, Dimension) and assumptions.at_most(Poly.of(value), limit)
    )
    return list(dict.fromkeys(small))


def _reads_many_pixels(loop: Forall, assumptions: Assumptions, policy: Policy) -> bool:
    """Whether its last axis is a tiny last one of a tensor that a long loop inside it reads."""
    channel = Poly.of(loop.indices[-1])
    return any(
        any(len(op.index) > 1 and op.index[-1] == channel for op in find(each.body, Load))
        and assumptions.at_most(loop.extents[-1], policy.fixed_last_axis)
        and assumptions.exceeds(product(each.extents), policy.many_iterations)
        for each in outermost_loops(loop.body)
    )


def _with_constants(kernel: KernelIR, fixed: Mapping[Value, Poly]) -> KernelIR:
    copier = Rewriter()
    copier.bind(fixed, fixed.values())
    preamble, rest = split_preamble(kernel)
    copier.inline(preamble)
    for buffer in (*kernel.parameters, *kernel.results):
        if isinstance(buffer, Buffer):
            copier.replacements[buffer] = replace(buffer, shape=copier.mapped(buffer.shape))
    copier.inline(rest)
    return replace(
        kernel,
        parameters=copier.mapped(kernel.parameters),
        results=copier.mapped(kernel.results),
        body=tuple(copier.builder.ops),
    )
