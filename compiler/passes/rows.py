"""Nests a reduction along rows with the statement that broadcasts it back over them.

`y = x - mean(x, axis = 1)[:, None]` becomes what `parallel` would have given: one loop over the
rows, which reduces each and then uses it while it is still close at hand.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.producers import (
    StoreForwarder,
    absorb_producers,
    in_device_scope,
    may_interleave,
)
from klc.lang.ir.ops import AccumulateAt, Allocate, Forall, KernelIR, Plane, Prefix
from klc.lang.ir.traverse import contains, find

_MAX_LOOPS = 16
"""The most in one nest. Each merge copies the nest so far, which would take quadratic time."""


def nest_rows(kernel: KernelIR) -> KernelIR:
    if not contains(kernel.body, Allocate):
        return kernel
    body = in_device_scope(kernel.body, lambda block: absorb_producers(block, _merged))
    return replace(kernel, body=body)


def _merged(producer: Forall, consumer: Forall) -> Forall | None:
    """One loop over the producer's rows that does the work of both, if that is legal."""
    rank = len(producer.extents)
    rows, columns = consumer.extents[:rank], consumer.extents[rank:]
    if (
        producer.extents != rows
        or not 0 < len(find(producer.body, Forall)) < _MAX_LOOPS
        or not all(map(_is_flexible, (producer, consumer)))
    ):
        return None
    writer = StoreForwarder(producer, consumer)
    names = [index.name for index in consumer.indices]
    label = consumer.label or producer.label
    construct = consumer.construct if consumer.construct == "parallel" else None
    with writer.builder.forall(rows, consumer.span, names[:rank], construct, label=label) as row:
        writer.bind(producer.indices, row)
        writer.inline(producer.body)
        with writer.builder.forall(columns, consumer.span, names[rank:]) as column:
            writer.bind(consumer.indices, row + column)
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
