"""Turns a CPU's atomic updates of whole rows into plain ones, by giving each row to one thread.

A CPU has no atomic vector. So each thread goes through all iterations, and runs just those whose
row it owns, as in the gradient of an embedding. No thread then waits for another, or takes its
cache lines.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.serialise import in_order
from klc.compiler.schedule.distribute.slices import backward_slice
from klc.compiler.schedule.loops import accesses_in, combines, is_pinned
from klc.compiler.schedule.ops import MERGEABLE
from klc.lang.analysis.uniformity import varying
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Atomic, Block, Forall, Index, Op, Opcode, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, find, operands, walk
from klc.lang.ir.values import Value, constant

_GOLDEN_RATIO = constant(Elem.U64, 0x9E3779B97F4A7C15)
"""Its multiples spread any run of rows evenly (Knuth's multiplicative hashing)."""
_HALF = constant(Elem.U64, 32)


def with_row_owners(loop: Forall, context: Scheduling) -> Forall | None:
    """A loop over the threads that does the work of `loop`, if that updates rows atomically."""
    if context.target.is_gpu or is_pinned(loop) or combines(loop):
        return None
    if len(loop.indices) > 1 and not contains(loop.body, Forall):
        row = replace(loop, indices=loop.indices[-1:], extents=loop.extents[-1:], construct=None)
        loop = replace(loop, indices=loop.indices[:-1], extents=loop.extents[:-1], body=(row,))
    for row in find(loop.body, Forall):
        for update in (op for op in row.body if isinstance(op, Atomic)):
            key = tuple(at for at in update.index if not at.mentions(row.indices[-1]))
            if not (key and _is_row_update(update, row, loop, context)):
                continue
            finder = backward_slice(loop, key)
            if finder is None or cost(finder) > context.policy.cheap_prelude:
                continue
            is_long = context.assumptions.exceeds(row.extents[0], context.policy.short_loop)
            if context.choose("own_rows", loop.span, SWITCH, is_long):
                context.note(update.access.span, "each thread updates the rows that it owns")
                return _for_each_owner(loop, update, key, finder, context)
    return None


def _is_row_update(update: Atomic, row: Forall, loop: Forall, context: Scheduling) -> bool:
    """Whether it is all that touches its tensor, at a different element for each step of `row`."""
    index = row.indices[-1]
    differing = varying(row.body, [index]) - {index}
    return (
        update.kind in MERGEABLE
        and len(row.indices) == 1
        and not is_pinned(row)
        and [op for op in accesses_in(loop.body) if op.buffer is update.buffer] == [update]
        and not any(update.result in operands(op) for op in walk(loop.body))
        and context.geometry.is_adjacent(update, index)
        and all(differing.isdisjoint(at.values()) for at in update.index)
    )


def _for_each_owner(
    loop: Forall, update: Atomic, key: Index, finder: Block, context: Scheduling
) -> Forall:
    copier, threads = _PlainUpdater(update), Poly.of(context.workers)
    builder = copier.builder
    with builder.forall((threads,), loop.span, construct="parallel", label=loop.label) as (thread,):
        with copier.like(loop, loop.extents) as indices:
            copier.bind(loop.indices, indices)
            owner = _owner(builder, copier.evaluate(finder, key), context.workers)
            is_own = builder.compute(Opcode.EQ, owner, thread)
            builder.branch(is_own, lambda: copier.inline(loop.body))
        every = builder.ops.pop()
        assert isinstance(every, Forall)
        builder.splice(in_order(every, context))
    [owners] = builder.ops
    assert isinstance(owners, Forall)
    return owners


def _owner(builder: Builder, key: Index, threads: Value) -> Value:
    compute, hashed = builder.compute, constant(Elem.U64, 0)
    for subscript in key:
        mixed = compute(Opcode.ADD, hashed, builder.cast(builder.index(subscript), Elem.U64))
        hashed = compute(Opcode.MUL, mixed, _GOLDEN_RATIO)
    scaled = compute(
        Opcode.MUL, compute(Opcode.SHR, hashed, _HALF), builder.cast(threads, Elem.U64)
    )
    return builder.cast(compute(Opcode.SHR, scaled, _HALF), Elem.I64)


class _PlainUpdater(Rewriter):
    def __init__(self, update: Atomic) -> None:
        super().__init__()
        self._update = update

    def visit(self, op: Op) -> None:
        if op is not self._update:
            self.copy(op)
            return
        update, builder = self._update, self.builder
        index, (term,) = self.mapped(update.index), self.mapped(update.args)
        old = builder.load(update.buffer, index, update.access)
        new = builder.compute(Opcode(update.kind), old, term)
        builder.emit(Store(update.buffer, index, new, update.access))
