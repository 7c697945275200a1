"""Merges the loops of a row that do not wait for one another.

The sweep writes a loop for each sum that it needs. By hand, one would take them in the same pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from klc.lang.analysis.effects import effects
from klc.lang.ir import ops
from klc.lang.ir.ops import Block, Forall, Index, Op
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, definitions, operands, state, walk


def in_stages(block: Block) -> Block:
    """The same work, ordered by how many loops must end before each operation can start."""
    stages: dict[Op, int] = {}
    ready: dict[object, int] = {}
    """The first stage in which each value, cell or tensor may be used."""
    unread: dict[object, int] = {}
    """The first in which it may be overwritten."""
    floor = 0
    for op in block:
        touched = effects((op,))
        used = [each for step in walk((op,)) for each in (*operands(step), *state(step))]
        waits = [*(ready.get(x, 0) for x in used), *(unread.get(x, 0) for x in touched.writes)]
        stage = stages[op] = max([floor, *waits])
        after = stage + 1 if isinstance(op, Forall) else stage
        made = *definitions(op), *touched.writes, *(state(op) if op.effect.declares else ())
        ready |= dict.fromkeys(made, after)
        unread |= {each: max(after, unread.get(each, 0)) for each in touched.reads}
        # What follows may rely on it.
        floor = stage if isinstance(op, ops.Check | ops.Assume) else floor
    groups: dict[tuple[int, Index | Op], list[Op]] = {}
    for op in sorted(block, key=lambda op: (stages[op], isinstance(op, Forall))):
        key = op.extents if isinstance(op, Forall) and _is_plain(op) else op
        groups.setdefault((stages[op], key), []).append(op)
    return tuple(op for group in groups.values() for op in _merged(group))


def _is_plain(loop: Forall) -> bool:
    is_ordered = any(
        isinstance(op, ops.Accumulate) and not op.operator.commutative for op in loop.body
    )
    is_product = any(isinstance(op, ops.Accumulate) and op.factors for op in loop.body)
    others = Forall, ops.For, ops.While, ops.Prefix, ops.Plane
    return not (is_ordered or is_product or contains(loop.body, *others))


def _merged(group: list[Op]) -> Iterator[Op]:
    first, *rest = group
    for loop in rest:
        assert isinstance(first, Forall) and isinstance(loop, Forall)
        copier = Rewriter()
        copier.bind(loop.indices, first.indices)
        copier.inline(loop.body)
        first = replace(first, body=(*first.body, *copier.builder.ops))
    yield first
