"""Store sinking: an element that branches write is written once, after them.

`if c { y[i] = a } else { y[i] = b }` then stores whole vectors, and may become a select. So does
`y[i] = a; if c { y[i] = b }`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from klc.compiler.passes.selects import convert_branches
from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import is_plain_access, surely_differ
from klc.lang.ir.ops import (
    Accessor,
    Atomic,
    Block,
    Compute,
    Declare,
    Forall,
    Get,
    If,
    Index,
    KernelIR,
    Load,
    Op,
    Set,
    Store,
)
from klc.lang.ir.poly import product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, contains, defined_in, find, state, walk, with_blocks
from klc.lang.ir.values import Buffer, Cell, Value, constant

_LONGEST_RECORD = 8


def sink_stores(kernel: KernelIR) -> KernelIR:
    body = _sunk(kernel.body, in_parallel=False)
    is_changed = find(body, Store) != find(kernel.body, Store)
    return convert_branches(replace(kernel, body=body)) if is_changed else kernel


def _sunk(block: Block, in_parallel: bool) -> Block:
    if not (contains(block, If) and contains(block, Store)):
        return block
    ops: list[Op] = []
    for op in block:
        is_within = in_parallel or isinstance(op, Forall)
        op = with_blocks(op, [_sunk(each, is_within) for each in blocks(op)])
        ops += _with_stores_after(op) if in_parallel and isinstance(op, If) else (op,)
    return with_overwritten_last(tuple(ops)) if in_parallel else tuple(ops)


def _with_stores_after(branch: If) -> Block:
    """For those that both of its sides make."""
    if loop := _within_a_loop(branch):
        return (loop,)
    before, after = list[Op](), list[Op]()
    while twins := _last_twins(branch):
        sets: dict[Op, Op] = {}
        for store, twin in twins:
            cell = Cell(store.value.elem, store.buffer.name)
            sets |= {each: Set(cell, each.value) for each in (store, twin)}
            before.append(Declare(cell, constant(cell.elem, 0)))
            after[:0] = _from_cell(store, cell)
        then, otherwise = (_replaced(side, sets) for side in blocks(branch))
        branch = replace(branch, then=then, otherwise=otherwise)
    return *before, branch, *after


def _last_twins(branch: If) -> list[tuple[Store, Store]]:
    then, otherwise = map(_last_stores, blocks(branch))
    return [(store, otherwise[place]) for place, store in then.items() if place in otherwise]


def _within_a_loop(branch: If) -> Forall | None:
    """One loop around the branch, if each side only writes the same small record, as a pixel is."""
    match branch.then, branch.otherwise:
        case (Forall() as first,), (Forall() as second,) if (
            _fills_a_record(first) and _fills_a_record(second) and first.extents == second.extents
        ):
            copier = Rewriter()
            copier.bind(second.indices, first.indices)
            copier.inline(second.body)
            inner = replace(branch, then=first.body, otherwise=tuple(copier.builder.ops))
            body = _with_stores_after(inner)
            return replace(first, body=body) if isinstance(body[-1], Store) else None
    return None


def _fills_a_record(loop: Forall) -> bool:
    is_small = product(loop.extents).constant in range(_LONGEST_RECORD + 1)
    return (
        is_small
        and not loop.construct
        and all(isinstance(op, Compute | Load | Store) for op in loop.body)
    )


def _last_stores(side: Block) -> dict[tuple[Buffer, Index], Store]:
    """The last to each buffer, if it can wait until `side` has ended, by its element."""
    last = {op.buffer: (at, op) for at, op in enumerate(side) if isinstance(op, Store)}
    if not last or contains(side, Atomic):
        return {}
    local = defined_in(side)
    return {
        (op.buffer, op.index): op
        for at, op in last.values()
        if is_plain_access(op)
        and all(local.isdisjoint(subscript.values()) for subscript in op.index)
        and op.buffer not in (later := effects(side[at + 1 :])).reads
        and op.buffer not in later.writes
    }


def with_overwritten_last(block: Block) -> Block:
    """Delays each store that a later branch may repeat. `block` is within a parallel loop."""
    branches = tuple(op for op in block if isinstance(op, If))
    overwritten = {(op.buffer, op.index) for op in find(branches, Store)}
    for store in (op for op in block if isinstance(op, Store)):
        if (store.buffer, store.index) in overwritten and store in block:
            at = block.index(store)
            if uses := _later_uses(store, block[at + 1 :]):
                cell = Cell(store.value.elem, store.buffer.name)
                in_cell: dict[Op, Op] = {
                    op: Get(op.result, cell) if isinstance(op, Load) else Set(cell, op.value)
                    for op in uses
                }
                in_cell[store] = Declare(cell, store.value)
                block = *_replaced(block, in_cell), *_from_cell(store, cell)
    return block


def _later_uses(store: Store, rest: Block) -> list[Load | Store]:
    """All those of its element, if some write it, and no other access may be to it."""
    ops = [op for op in walk(rest) if store.buffer in state(op)]
    uses = [op for op in ops if isinstance(op, Load | Store) and op.index == store.index]
    in_loops = {op for loop in find(rest, Forall) for op in walk(loop.body)}
    is_legal = (
        all(is_plain_access(op) and op not in in_loops for op in (store, *uses))
        and all(
            op in uses or (isinstance(op, Accessor) and surely_differ(op.index, store.index))
            for op in ops
        )
        and not contains(rest, Atomic)
    )
    return uses if is_legal and contains(tuple(uses), Store) else []


def _from_cell(store: Store, cell: Cell) -> Block:
    value = Value(cell.elem)
    return Get(value, cell), replace(store, value=value)


def _replaced(block: Block, new: Mapping[Op, Op]) -> Block:
    return tuple(
        new.get(op) or with_blocks(op, [_replaced(each, new) for each in blocks(op)])
        for op in block
    )
