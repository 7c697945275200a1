"""Merges a reduction along some axes with another statement over the same elements.

`dx = g` and `dbias = sum(g, axis = 0)` then read `g` once, and so do the least and the greatest of
each column.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from klc.compiler.passes.producers import absorb_producers, in_device_scope, may_interleave
from klc.compiler.passes.statements import is_plain, merge_neighbours, share_a_buffer
from klc.lang.analysis.places import axes
from klc.lang.ir.ops import (
    Accumulate,
    Compute,
    Declare,
    Forall,
    Get,
    KernelIR,
    Load,
    Store,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer, Value

_MAX_LOOPS = 8
"""The most in a nest that is merged. Each merge copies it, which would take quadratic time."""

_Sweep = tuple[Buffer, tuple[Value, ...], Forall]
"""A tensor that a statement goes all over, the index of each of its axes, and the inner loop."""


def merge_nests(kernel: KernelIR) -> KernelIR:
    body = in_device_scope(
        kernel.body, lambda each: absorb_producers(each, _merged, share_a_buffer)
    )
    return replace(kernel, body=body)


def _merged(first: Forall, second: Forall) -> Forall | None:
    nest, other = (second, first) if _is_nest(second) else (first, second)
    if first.label != second.label or not (_is_nest(nest) and (_is_nest(other) or is_plain(other))):
        return None
    for buffer, indices, inner in _sweeps(nest):
        for same, others, _ in _sweeps(other):
            if same is buffer and (both := _joined(first, second, nest, inner, indices, others)):
                return both
    return None


def _is_nest(loop: Forall) -> bool:
    """Whether it has plain loops inside, and only scalars between. A product has its own ways."""
    inner = [op for op in loop.body if isinstance(op, Forall)]
    return (
        0 < len(inner) < _MAX_LOOPS
        and loop.construct != "parallel"
        and loop.simd is None
        and all(map(is_plain, inner))
        and all(isinstance(op, Forall | Compute | Load | Store | Declare | Get) for op in loop.body)
        and not any(op.factors for op in find(loop.body, Accumulate))
    )


def _sweeps(statement: Forall) -> Iterator[_Sweep]:
    for inner in [op for op in statement.body if isinstance(op, Forall)] or [statement]:
        extents = axes(statement) | axes(inner)
        by_subscript = {Poly.of(index): index for index in extents}
        for op in inner.body:
            if isinstance(op, Load | Store) and by_subscript.keys() >= {*op.index}:
                indices = tuple(by_subscript[at] for at in op.index)
                is_whole = tuple(extents[index] for index in indices) == op.buffer.shape
                if is_whole and len(indices) == len({*indices}) == len(extents):
                    yield op.buffer, indices, inner


def _joined(
    first: Forall,
    second: Forall,
    nest: Forall,
    inner: Forall,
    indices: tuple[Value, ...],
    others: tuple[Value, ...],
) -> Forall | None:
    """One nest, if that is legal and has fewer inner loops. `others` go with `indices`."""
    other, partner = first if nest is second else second, dict(zip(indices, others, strict=True))
    outer = [partner[index] for index in nest.indices]
    if _is_nest(other) and {*outer} != {*other.indices}:
        return None
    copier = Rewriter()
    with copier.like(nest, nest.extents) as row:
        copier.bind([*nest.indices, *outer], row + row)
        for loop in first, second:
            if _is_nest(loop):
                copier.inline(loop.body)
                continue
            with copier.like(inner, copier.mapped(inner.extents)) as column:
                copier.bind([partner[index] for index in inner.indices], column)
                copier.inline(loop.body)
    [both] = copier.builder.ops
    assert isinstance(both, Forall)
    merged = replace(both, body=merge_neighbours(both.body))
    is_shorter = len(find(merged.body, Forall)) < len(find(both.body, Forall))
    return merged if is_shorter and may_interleave(first, second, [both]) else None
