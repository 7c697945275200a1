"""Merges statements that go over the same elements into one pass through memory.

`(x, y) = (c * x + y, c * y - x)` then needs no temporary, and neither does a `var` or a kernel's
result that is only written and read element for element. Reductions of one tensor read it once.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.producers import absorb_producers, in_device_scope, may_interleave
from klc.lang.analysis.effects import Effects, effects
from klc.lang.ir.ops import (
    Accumulate,
    Allocate,
    Assume,
    Block,
    Check,
    Compute,
    Declare,
    Forall,
    Get,
    If,
    KernelIR,
    Load,
    Op,
    Set,
    Store,
)
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, contains, defined_in, free_values, walk
from klc.lang.ir.values import Buffer

_MAX_OPERATIONS = 256
"""The most in a loop that is merged. Each merge copies it, which would take quadratic time."""
_MAX_DELAYED = 64
"""The same for the scalars that wait at once."""
_PLAIN = Compute | Load | Store | Declare | Get | Set | If | Check | Assume


def merge_statements(kernel: KernelIR) -> KernelIR:
    def merge_in(block: Block) -> Block:
        return merge_neighbours(tuple(map(merge_in_group, block)))

    def merge_in_group(op: Op) -> Op:
        """Not where there are tiles, whose loops the scheduler lays out together."""
        if (
            isinstance(op, Forall)
            and op.construct == "parallel"
            and not contains(op.body, Allocate)
        ):
            return replace(op, body=merge_neighbours(op.body))
        return op

    return replace(kernel, body=in_device_scope(kernel.body, merge_in))


def merge_neighbours(block: Block) -> Block:
    """For loops directly in `block`."""
    merged = absorb_producers(_with_scalars_delayed(block), _merged, share_a_buffer)
    return merged if len(merged) < len(block) else block


def _with_scalars_delayed(block: Block) -> Block:
    """What is done with a reduction's result waits until it must, to let the next loop up to it."""
    ops: list[Op] = []
    waiting: list[Op] = []
    for op in block:
        held = tuple(waiting)
        is_dependent = bool(held) and not defined_in(held).isdisjoint(free_values((op,)))
        can_wait = isinstance(op, Get) or (is_dependent and isinstance(op, Compute | Set | Store))
        if can_wait and len(waiting) < _MAX_DELAYED:
            waiting.append(op)
            continue
        if is_dependent or (held and not effects(held).commutes_with(effects((op,)))):
            ops += waiting
            waiting = []
        ops.append(op)
    return *ops, *waiting


def share_a_buffer(first: Effects, second: Effects) -> bool:
    shared = (first.reads | first.writes) & (second.reads | second.writes)
    return any(isinstance(state, Buffer) for state in shared)


def _merged(first: Forall, second: Forall) -> Forall | None:
    """One loop with both bodies, if that is legal."""
    is_alike = (first.extents, first.label) == (second.extents, second.label)
    if not (is_alike and is_plain(first) and is_plain(second)):
        return None
    writer = _StatementMerger()
    names = [index.name for index in second.indices]
    with writer.builder.forall(second.extents, second.span, names, label=second.label) as indices:
        for loop in first, second:
            writer.bind(loop.indices, indices)
            writer.append(loop.body)
    [both] = writer.builder.ops
    assert isinstance(both, Forall)
    return both if may_interleave(first, second, [both]) else None


def is_plain(loop: Forall) -> bool:
    """Whether it is a short body for each element, with no layout of its own."""
    if loop.simd or loop.construct == "parallel" or len(loop.body) > _MAX_OPERATIONS:
        return False
    return all(
        isinstance(op, _PLAIN) or (isinstance(op, Accumulate) and op.operator.commutative)
        for op in walk(loop.body)
    )


class _StatementMerger(Rewriter):
    """Gives a load the value that was just stored, and drops a store that is overwritten."""

    def __init__(self) -> None:
        super().__init__()
        self._stores: dict[object, Store] = {}
        """For each buffer, the last store, if it always runs and nothing has seen it since."""

    def append(self, body: Block) -> None:
        for op in body:
            for written in effects((op,)).writes if blocks(op) else ():
                self._stores.pop(written, None)
            if isinstance(op, Store) and (overwritten := self._store_under(op)):
                self.builder.ops.remove(overwritten)
            self.visit(op)
            if isinstance(op, Store):
                copy = self.builder.ops[-1]
                assert isinstance(copy, Store)
                self._stores[op.buffer] = copy

    def visit(self, op: Op) -> None:
        if isinstance(op, Load) and (store := self._store_under(op)):
            self.replacements[op.result] = store.value
        else:
            self.copy(op)

    def _store_under(self, op: Load | Store) -> Store | None:
        """The last store, if it is to the same element. Any other is forgotten."""
        store = self._stores.get(op.buffer)
        if store and store.index != self.mapped(op.index):
            del self._stores[op.buffer]
            return None
        return store
