"""Producer-consumer loop fusion: the search, the test of legality, and store-to-load forwarding.

A producer is a `Forall` that stores what a later one, its consumer, reads. `rows`, `scans` and
`statements` each supply one way of merging the two.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cache

from klc.lang.analysis.dependence import Dependence
from klc.lang.analysis.effects import Effects, effects
from klc.lang.analysis.touches import survey
from klc.lang.ir.ops import Block, Compute, Forall, Index, Load, Op, Store
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, find, with_blocks
from klc.lang.ir.values import Buffer, Value

_REACH = 64
"""The most operations, arithmetic aside, between the two loops. It keeps the search linear."""


def in_device_scope(block: Block, rewrite: Callable[[Block], Block]) -> Block:
    """Rewrites `block`, and first each block in it that no `Forall` holds."""
    return rewrite(
        tuple(
            op
            if isinstance(op, Forall)
            else with_blocks(op, [in_device_scope(each, rewrite) for each in blocks(op)])
            for op in block
        )
    )


def _feeds(producer: Effects, consumer: Effects) -> bool:
    return bool(producer.writes & consumer.reads)


def absorb_producers(
    block: Block,
    merge: Callable[[Forall, Forall], Forall | None],
    are_related: Callable[[Effects, Effects], bool] = _feeds,
) -> Block:
    """Offers `merge` each loop with the related earlier ones that could be moved down to it."""
    effects_of = cache(lambda op: effects((op,)))
    merged: dict[Op, Op | None] = {}
    earlier: list[Op] = []
    for op in block:
        if isinstance(op, Compute):
            continue
        consumer = op
        passed: list[Op] = []
        for original in reversed(earlier[-_REACH:] if isinstance(op, Forall) else []):
            if (producer := merged.get(original, original)) is None:
                continue
            assert isinstance(consumer, Forall)
            made = effects_of(producer)
            if (
                isinstance(producer, Forall)
                and are_related(made, effects_of(consumer))
                and all(made.commutes_with(effects_of(each)) for each in passed)
                and (both := merge(producer, consumer))
            ):
                merged[original], merged[op], consumer = None, both, both
            else:
                passed.append(producer)
        earlier.append(op)
    return tuple(kept for op in block if (kept := merged.get(op, op)))


def may_interleave(producer: Forall, consumer: Forall, shared: list[Forall]) -> bool:
    """Whether each iteration of the merged `shared` loops keeps to its own elements."""
    first, second = effects((producer,)), effects((consumer,))
    contested = first.writes & (second.reads | second.writes) | second.writes & first.reads
    dependence = Dependence(survey((shared[0],), contested.__contains__))
    return not (first.communicates and second.communicates) and all(
        isinstance(state, Buffer)
        and all(
            dependence.is_partitioned(each, dependence.survey.touches[state]) for each in shared
        )
        for state in contested
    )


class StoreForwarder(Rewriter):
    """Copies two loops, giving each load the value that was just stored there."""

    def __init__(self, producer: Forall, consumer: Forall) -> None:
        super().__init__()
        self.has_forwarded = False
        counts = Counter(store.buffer for store in find(producer.body, Store))
        rewritten = effects((consumer,)).writes
        self._produced = {
            buffer
            for buffer in effects((producer,)).writes - effects((producer,)).reads - rewritten
            if isinstance(buffer, Buffer) and counts[buffer] == 1
        }

    def visit(self, op: Op) -> None:
        if isinstance(op, Load | Store) and op.buffer in self._produced:
            stored = self._stored(op.buffer, self.mapped(op.index))
            if isinstance(op, Store):
                stored.append(self.mapped(op.value))
            elif stored:
                self.replacements[op.result], self.has_forwarded = stored[0], True
                return
        self.copy(op)

    def _stored(self, buffer: Buffer, index: Index) -> list[Value]:
        return self.builder.remember(("stored", buffer, index), list)
