"""Drops each `Clear` whose zeros nothing can see, and writes the others as loops.

Where a loop writes some rows whole and skips others, only those that it skips are cleared.
One that adds to its rows clears each just before.
A user's own fill, as in `var t = zeros(f32, (M, N))`, is dropped on the same terms. Afterwards
the kernel has no `Clear`.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.parts import narrowed
from klc.lang.analysis.coverage import is_overwritten
from klc.lang.analysis.places import enter
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import (
    Access,
    Accessor,
    Block,
    Clear,
    Forall,
    If,
    Index,
    KernelIR,
    Load,
    Op,
    Plane,
    Prefix,
    Store,
)
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import blocks, contains, find, state, walk, with_blocks
from klc.lang.ir.values import Buffer, Role, constant

_SMALL_ROW = 16


def fill_with_zeros(kernel: KernelIR) -> KernelIR:
    return replace(kernel, body=_filled(kernel.body, Facts()))


def _filled(block: Block, facts: Facts) -> Block:
    ops: list[Op] = []
    rest = list(reversed(block))
    while rest:
        op = rest.pop()
        later = tuple(reversed(rest)) if (buffer := _filled_by(op)) else ()
        if buffer and is_overwritten(buffer, later, facts):
            continue
        if isinstance(op, Clear) and (sunk := _with_rows_cleared(op.buffer, later, facts)):
            rest = list(reversed(sunk))
        elif isinstance(op, Clear):
            ops += _fill(op.buffer)
        elif blocks(op) and not any(map(_filled_by, walk((op,)))):
            ops.append(op)
        else:
            ops.append(with_blocks(op, [_filled(each, facts) for each in enter(facts, op)]))
    return tuple(ops)


def _with_rows_cleared(buffer: Buffer, block: Block, facts: Facts) -> Block | None:
    """`block` with its first loop over `buffer` clearing rows, if that saves a pass."""
    loop = next((op for op in block if _touches((op,), buffer)), None)
    if not isinstance(loop, Forall) or contains(loop.body, Prefix, Plane):
        return None
    rank, prefix = len(loop.indices), tuple(map(Poly.of, loop.indices))
    users = [op for op in walk(loop.body) if buffer in state(op)]
    accesses = [op for op in users if isinstance(op, Load | Store) and op.index[:rank] == prefix]
    if accesses != users or buffer.shape[:rank] != loop.extents:
        return None
    row = replace(buffer, shape=buffer.shape[rank:])
    as_row: dict[Accessor, Buffer] = dict.fromkeys(accesses, row)

    def cleared(body: Block) -> Block | None:
        """None if each path needs the zeros."""
        if is_overwritten(row, narrowed(body, as_row), facts):
            return body
        at = next((at for at, op in enumerate(body) if _touches((op,), buffer)), None)
        if at is None or not isinstance(branch := body[at], If):
            return None
        sides = [cleared(side) for side in enter(facts, branch)]
        if sides == [None, None]:
            return None
        filled = (
            (*_fill(buffer, prefix), *old) if new is None else new
            for old, new in zip(blocks(branch), sides, strict=True)
        )
        return *body[:at], with_blocks(branch, list(filled)), *body[at + 1 :]

    [body] = [cleared(each) for each in enter(facts, loop)]
    if body is None and _sweeps_rows(loop, row, accesses):
        body = *_fill(buffer, prefix), *loop.body
    if not body:
        return None
    return tuple(replace(loop, body=body) if op is loop else op for op in block)


def _sweeps_rows(loop: Forall, row: Buffer, accesses: list[Load | Store]) -> bool:
    """Whether `loop` has rows that are small, or updates them whole, and so may as well clear."""
    size = product(row.shape).constant
    is_swept = any(inner.extents == row.shape for inner in find(loop.body, Forall))
    is_small = size is not None and size <= _SMALL_ROW
    return is_small or (is_swept and any(isinstance(op, Load) for op in accesses))


def _touches(block: Block, buffer: Buffer) -> bool:
    return any(buffer in state(op) for op in walk(block))


def _filled_by(op: Op) -> Buffer | None:
    """The buffer that `op` does nothing but fill, if there is one."""
    match op:
        case Clear(buffer=buffer):
            return buffer
        case Forall(body=(Store(buffer=buffer),)) if buffer.role is Role.LOCAL:
            return buffer
    return None


def _fill(buffer: Buffer, prefix: Index = ()) -> list[Op]:
    builder = Builder()
    with builder.forall(buffer.shape[len(prefix) :], buffer.span) as indices:
        index = (*prefix, *map(Poly.of, indices))
        builder.emit(Store(buffer, index, constant(buffer.elem, 0), Access(buffer.span)))
    return builder.ops
