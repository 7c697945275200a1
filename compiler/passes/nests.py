"""Merges a reduction along some axes with another statement over the same elements.

`dx = g` and `dbias = sum(g, axis = 0)` then read `g` once, and so do the least and the greatest of
each column.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from klc.compiler.passes.producers import absorb_producers, in_device_scope, may_interleave
from klc.compiler.passes.statements import is_plain, merge_neighbours, share_a_buffer
from klc.lang.analysis.places import axes
from klc.lang.ir.ops import Accumulate, Compute, Declare, Forall, Get, KernelIR, Load, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer, Value

_MAX_LOOPS = 8
"""The most in a nest that is merged. Each merge copies it, which would take quadratic time."""


class _Traversal(NamedTuple):
    """How a statement goes over the whole of a tensor."""

    statement: Forall
    inner: Forall
    """The loop that accesses it, which in a flat statement is the statement."""
    tensor: Buffer
    indices: tuple[Value, ...]
    """Of each of its axes."""


def merge_nests(kernel: KernelIR) -> KernelIR:
    body = in_device_scope(
        kernel.body, lambda each: absorb_producers(each, _merged, share_a_buffer)
    )
    return replace(kernel, body=body)


def _merged(first: Forall, second: Forall) -> Forall | None:
    are_simple = all(_is_nest(loop) or is_plain(loop) for loop in (first, second))
    if first.label != second.label or not (are_simple and (_is_nest(first) or _is_nest(second))):
        return None
    pairs = itertools.product(_traversals(first), _traversals(second))
    return next(filter(None, (_joined(a, b) for a, b in pairs if a.tensor is b.tensor)), None)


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


def _traversals(statement: Forall) -> Iterator[_Traversal]:
    for inner in [op for op in statement.body if isinstance(op, Forall)] or [statement]:
        extents = axes(statement) | axes(inner)
        by_subscript = {Poly.of(index): index for index in extents}
        for op in inner.body:
            if isinstance(op, Load | Store) and by_subscript.keys() >= {*op.index}:
                indices = tuple(by_subscript[at] for at in op.index)
                is_whole = tuple(extents[index] for index in indices) == op.buffer.shape
                if is_whole and len(indices) == len({*indices}) == len(extents):
                    yield _Traversal(statement, inner, op.buffer, indices)


def _joined(first: _Traversal, second: _Traversal) -> Forall | None:
    """One nest, if that is legal and has fewer inner loops. A flat statement takes its shape."""
    model, other = (second, first) if _is_nest(second.statement) else (first, second)
    nest, inner = model.statement, model.inner
    partner = dict(zip(model.indices, other.indices, strict=True))
    outer = [partner[index] for index in nest.indices]
    if _is_nest(other.statement) and {*outer} != {*other.statement.indices}:
        return None
    copier, statements = Rewriter(), (first.statement, second.statement)
    with copier.like(nest, nest.extents) as row:
        copier.bind([*nest.indices, *outer], row + row)
        for loop in statements:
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
    return merged if is_shorter and may_interleave(*statements, [both]) else None
