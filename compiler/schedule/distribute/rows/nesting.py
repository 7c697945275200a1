"""Moves whole tensors into the loop over their rows, or a wide product out of it.

Attention written on whole tensors stores its scores. Once each row has its own, the loop is what
`parallel` would have given. A product that only follows a row's reductions does better by itself.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.distribute.products.nests import contractions_in
from klc.compiler.schedule.loops import accesses_in, is_ordered, is_pinned, tiles_in
from klc.lang.analysis.effects import effects
from klc.lang.ir.ops import Access, Allocate, Block, Check, Compute, Forall, Index, Load, Op, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, defined_in, free_values
from klc.lang.ir.values import Buffer


def with_own_rows(last: Forall, block: Block) -> tuple[Forall, set[Op]] | None:
    """One loop over rows for `last` and the loops that lead to it, and what that makes needless.

    Their temporaries become tiles. None unless they go from product to product.
    """
    if _ends_in_product(last):
        rank = len(last.indices)
    elif any(contractions_in(last)):
        rank = len(last.indices) - 1  # Its last axis is the columns.
    else:
        return None
    if rank == 0 or (chain := _chain(last, rank, block)) is None:
        return None
    loops, allocations = chain
    if not any(any(contractions_in(each)) for each in loops[:-1]):
        return None
    copier = _RowTiles({op.buffer for op in allocations})
    with copier.like(last, last.extents[:rank]) as row:
        for op in allocations:
            copier.replacements[op.buffer] = replace(op.buffer, shape=op.buffer.shape[rank:])
            copier.builder.emit(Allocate(copier.mapped(op.buffer)))
        for loop in loops:
            with copier.like(loop, loop.extents[rank:]) as columns:
                copier.bind(loop.indices, row + columns)
                copier.inline(loop.body)
    *before, nested = copier.builder.ops
    assert isinstance(nested, Forall)
    return None if before else (nested, {*allocations, *loops[:-1]})


def _chain(last: Forall, rank: int, block: Block) -> tuple[list[Forall], list[Allocate]] | None:
    """In order, the loops that share temporaries with `last`, if each row keeps to its own."""
    rows = last.extents[:rank]
    tensors = {
        op.buffer: op for op in block if isinstance(op, Allocate) and op.buffer.shape[:-1] == rows
    }
    end = block.index(last)
    loops, passed, shared = [last], list[Op](), _buffers_of(last) & tensors.keys()
    for op in reversed(block[:end] if shared else ()):
        if shared.isdisjoint(_buffers_of(op)):
            if not op.effect.declares:
                passed.append(op)
        elif isinstance(op, Forall) and effects((op,)).commutes_with(effects(tuple(passed))):
            loops.insert(0, op)
            shared |= _buffers_of(op) & tensors.keys()
        else:
            return None
    early = effects(tuple(loops[:-1]))
    is_own = (
        early.writes <= shared
        and (early.reads - shared).isdisjoint(effects((last,)).writes)
        and not any(shared & _buffers_of(op) for op in (*passed, *block[end + 1 :]))
        and all(_keeps_to_its_row(loop, rows, shared) for loop in loops)
    )
    return (loops, [op for tensor, op in tensors.items() if tensor in shared]) if is_own else None


def _keeps_to_its_row(loop: Forall, rows: Index, tensors: set[Buffer]) -> bool:
    own = tuple(map(Poly.of, loop.indices[: len(rows)]))
    accesses = (op for op in accesses_in(loop.body) if op.buffer in tensors)
    return (
        loop.extents[: len(rows)] == rows
        and not (is_pinned(loop) or is_ordered(loop) or effects((loop,)).communicates)
        and all(isinstance(op, Load | Store) and op.index[:-1] == own for op in accesses)
    )


def with_product_apart(loop: Forall) -> Block | None:
    """A loop that does the rest of each row, and then one that only multiplies."""
    if not _ends_in_product(loop):
        return None
    rest, last, local = loop.body[:-1], loop.body[-1], defined_in(loop.body[:-1])
    assert isinstance(last, Forall)
    uses = effects((last,))
    is_free = (
        {*loop.indices, *local}.isdisjoint(v for extent in last.extents for v in extent.values())
        and all(isinstance(each, Buffer) for each in uses.reads | uses.writes)
        and {*tiles_in(rest)}.isdisjoint(_buffers_of(last))
    )
    # A later launch runs even if a check has failed.
    if not is_free or contains(rest, Check) or not contains(rest, Forall):
        return None
    copier, access = Rewriter(), Access(loop.span)
    builder = copier.builder
    indexing = tuple(op for op in rest if isinstance(op, Compute) and op.result.poly is not None)
    needed = [v for v in free_values((*indexing, last)) if v in local]
    kept = {v: allocate(builder, v.name or "kept", v.elem, loop.extents, loop.span) for v in needed}
    with copier.like(loop, loop.extents) as row:
        copier.bind(loop.indices, row)
        copier.inline(rest)
        for value, tensor in kept.items():
            builder.emit(Store(tensor, tuple(map(Poly.of, row)), copier.mapped(value), access))
    with copier.like(last, loop.extents + last.extents) as indices:
        copier.bind(loop.indices + last.indices, indices)
        index = tuple(map(Poly.of, indices[: len(row)]))
        copier.bind(kept, [builder.load(tensor, index, access) for tensor in kept.values()])
        copier.inline((*indexing, *last.body))
    return tuple(builder.ops)


def _ends_in_product(loop: Forall) -> bool:
    last = loop.body[-1] if loop.body else None
    if not (isinstance(last, Forall) and any(contractions_in(last))):
        return False
    return not any(is_pinned(each) or is_ordered(each) for each in (loop, last))


def _buffers_of(op: Op) -> set[Buffer]:
    return {each.buffer for each in accesses_in((op,))}


class _RowTiles(Rewriter):
    def __init__(self, tensors: set[Buffer]) -> None:
        super().__init__()
        self._tensors = tensors

    def visit(self, op: Op) -> None:
        if isinstance(op, Load | Store) and op.buffer in self._tensors:
            op = replace(op, index=op.index[-1:])
        self.copy(op)
