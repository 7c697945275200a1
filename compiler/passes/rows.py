"""Nests a reduction along rows with the statement that broadcasts it back over them.

`y = x - mean(x, axis = 1)[:, None]` becomes what `parallel` would have given: one loop over the
rows, which reduces each and then uses it while it is still close at hand.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from klc.compiler.passes.producers import (
    StoreForwarder,
    absorb_producers,
    in_device_scope,
    may_interleave,
)
from klc.lang.analysis.places import axes
from klc.lang.ir.ops import (
    Accumulate,
    AccumulateAt,
    Block,
    Forall,
    KernelIR,
    Load,
    Plane,
    Prefix,
    Store,
)
from klc.lang.ir.poly import ZERO
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Value

_MAX_LOOPS = 16
"""The most in one nest. Each merge copies the nest so far, which would take quadratic time."""


def nest_rows(kernel: KernelIR) -> KernelIR:
    return replace(kernel, body=nest_reductions(kernel.body, lambda *_: False))


def nest_reductions(block: Block, nests_columns: Callable[[Forall, Forall], bool]) -> Block:
    """`nests_columns` decides for a producer and a consumer whose reduced axes are not the last."""

    def merge(producer: Forall, consumer: Forall) -> Forall | None:
        has_reduction = 0 < len(find(producer.body, Forall)) < _MAX_LOOPS
        if not (has_reduction and all(map(_is_flexible, (producer, consumer)))):
            return None
        shared = _shared_axes(producer, consumer)
        both = _merged(producer, consumer, shared) if shared else None
        leading = [index for index, extent in axes(consumer).items() if extent != 1][: len(shared)]
        if both is None or (set(shared) == set(leading) and not _are_columns(producer, consumer)):
            return both
        return both if nests_columns(producer, consumer) else None

    return in_device_scope(block, lambda each: absorb_producers(each, merge))


def _are_columns(producer: Forall, consumer: Forall) -> bool:
    """Whether both reduce down columns, which may be too few to share out."""
    for loop in producer, consumer:
        terms = tuple(op for inner in find(loop.body, Forall) for op in inner.body)
        lasts = [op.index[-1] for op in find(terms, Load) if len(op.index) > 1]
        is_product = any(op.factors for op in find(terms, Accumulate))
        if is_product or not (lasts and all(at.mentions(loop.indices[-1]) for at in lasts)):
            return False
    return True


def _shared_axes(producer: Forall, consumer: Forall) -> dict[Value, Value]:
    """Pairs each of the producer's indices with the consumer's that picks the same element."""
    extents = axes(producer) | axes(consumer)
    needed = {index for index in producer.indices if extents[index] != 1}
    stores = {op.buffer: op for op in producer.body if isinstance(op, Store)}
    for load in (op for op in find(consumer.body, Load) if op.buffer in stores):
        pairs = zip(load.index, stores[load.buffer].index, strict=True)
        shared = {
            own: other
            for own, other in ((read.atom, written.atom) for read, written in pairs)
            if isinstance(own, Value) and isinstance(other, Value)
            if own in consumer.indices and other in needed and extents[own] == extents[other]
        }
        if len(shared) == len(needed) and set(shared.values()) == needed:
            return {index: shared[index] for index in consumer.indices if index in shared}
    return {}


def _merged(producer: Forall, consumer: Forall, shared: dict[Value, Value]) -> Forall | None:
    """One loop over the shared axes that does the work of both, if that is legal."""
    writer, extents = StoreForwarder(producer, consumer), axes(consumer)
    own = [index for index in consumer.indices if index not in shared and extents[index] != 1]
    label = consumer.label or producer.label
    construct = consumer.construct if consumer.construct == "parallel" else None

    def loop_over(indices: Collection[Value], **options: Any) -> AbstractContextManager[Any]:
        shape, names = tuple(extents[each] for each in indices), [each.name for each in indices]
        return writer.builder.forall(shape, consumer.span, names, **options)

    writer.bind(everything := producer.indices + consumer.indices, [ZERO] * len(everything))
    with loop_over(shared, construct=construct, label=label) as row:
        writer.bind([*shared, *shared.values()], row + row)
        writer.inline(producer.body)
        with loop_over(own) as column:
            writer.bind(own, column)
            writer.inline(consumer.body)
    [both] = writer.builder.ops
    assert isinstance(both, Forall)
    return both if writer.has_forwarded and may_interleave(producer, consumer, [both]) else None


def _is_flexible(loop: Forall) -> bool:
    """Whether nothing in it depends on how its axes are grouped."""
    return not (
        loop.simd
        or contains(loop.body, Plane, AccumulateAt)
        or any(isinstance(op, Prefix) for op in loop.body)
    )
