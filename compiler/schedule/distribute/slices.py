"""Computes a value of a loop's body ahead of that body, from the loop's indices alone."""

from __future__ import annotations

from collections.abc import Iterable

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.loops import axis_facts, is_in_bounds
from klc.lang.analysis.effects import effects
from klc.lang.ir.ops import Block, Compute, Forall, Load, Op
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import defined_in, free_values, walk


def backward_slice(loop: Forall, wanted: Iterable[Poly]) -> Block | None:
    """The operations behind `wanted`, if all are safe in any iteration, whatever its branches."""
    facts, use = axis_facts(loop), effects(loop.body)

    def is_safe(op: Op) -> bool:
        if not isinstance(op, Load):
            return isinstance(op, Compute)
        return is_in_bounds(op, facts) and op.buffer in use.reads - use.writes

    needed = [value for poly in wanted for value in poly.values()]
    ops = remove_dead_code(tuple(filter(is_safe, walk(loop.body))), needed)
    missing = {*needed, *free_values(ops)} & defined_in(loop.body) - defined_in(ops)
    return None if missing else ops
