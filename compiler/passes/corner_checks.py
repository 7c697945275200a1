"""Moves bounds checks out of parallel loops, where two corners of a loop settle them.

A subscript that follows one index step for step is in range throughout if it is at both ends.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from klc.compiler.passes.dead_code import remove_dead_code
from klc.lang.analysis.places import axes
from klc.lang.ir.facts import conjuncts
from klc.lang.ir.ops import Block, Check, Compute, Forall, Op, Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, contains, defined_in, find, free_values, with_blocks
from klc.lang.ir.values import Value


def hoist_checks(block: Block) -> Block:
    """`block`, with the checks of each parallel loop in it as far out as they go."""
    ops: list[Op] = []
    for op in block:
        if contains((op,), Check):
            if isinstance(op, Forall):
                checks, op = check_at_corners(op)
                ops += checks
            op = with_blocks(op, [*map(hoist_checks, blocks(op))])
        ops.append(op)
    return tuple(ops)


def check_at_corners(loop: Forall) -> tuple[Block, Forall]:
    """Code that makes the checks which the corners of `loop` settle, and `loop` without those."""
    copier, local, moved = Rewriter(), defined_in((loop,)), set[Check]()
    builder = copier.builder
    for check, extents in _unconditional_checks(loop, {}):
        code = remove_dead_code((*find(loop.body, Compute), check))
        used = {*free_values(code), *(v for extent in extents.values() for v in extent.values())}
        if local.isdisjoint(used - extents.keys()) and _corners_settle(check, extents, local):
            runs = builder.all_of(*(builder.relate(Opcode.LT, 0, n) for n in extents.values()))
            builder.branch(runs, partial(_check_corners, copier, code, extents))
            moved.add(check)

    def without_moved(outer: Forall) -> Forall:
        kept = (op for op in outer.body if op not in moved)
        return replace(
            outer, body=tuple(without_moved(op) if isinstance(op, Forall) else op for op in kept)
        )

    return tuple(builder.ops), without_moved(loop) if moved else loop


def _check_corners(copier: Rewriter, code: Block, extents: dict[Value, Poly]) -> None:
    for corner in [ZERO] * len(extents), [extent - 1 for extent in extents.values()]:
        copier.bind(extents, corner)
        copier.inline(code)


def _unconditional_checks(
    loop: Forall, outer: dict[Value, Poly]
) -> Iterator[tuple[Check, dict[Value, Poly]]]:
    """Each with the extents of the loops around it."""
    extents = outer | axes(loop)
    for op in loop.body:
        if isinstance(op, Check):
            yield op, extents
        elif isinstance(op, Forall):
            yield from _unconditional_checks(op, extents)


def _corners_settle(check: Check, extents: dict[Value, Poly], local: set[Value]) -> bool:
    """Whether it passes throughout if it does in the first iteration and in the last."""

    def follows_one_index(subscript: Poly) -> bool:
        match list(local.intersection(subscript.values())):
            case [index]:
                return index in extents and subscript.slope(index) in (Poly.of(1), Poly.of(-1))
            case indices:
                return not indices

    tests = [(part.definition, truth) for part, truth in conjuncts(check.condition, True)]
    is_rectangle = all(local.isdisjoint(extent.values()) for extent in extents.values())
    return is_rectangle and all(
        truth
        and test is not None
        and test.opcode is Opcode.IN_RANGE
        and follows_one_index(Poly.of(test.args[0]))
        and local.isdisjoint(Poly.of(test.args[1]).values())
        for test, truth in tests
    )
