"""Drops each `Clear` whose zeros nothing can see, and writes the others as loops."""

from __future__ import annotations

from dataclasses import replace

from klc.lang.analysis.coverage import is_overwritten
from klc.lang.analysis.places import enter
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Access, Block, Clear, Kernel, Op, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, contains, with_blocks
from klc.lang.ir.values import Buffer, constant


def fill_with_zeros(kernel: Kernel) -> Kernel:
    return replace(kernel, body=_filled(kernel.body, Facts()))


def _filled(block: Block, facts: Facts) -> Block:
    ops: list[Op] = []
    for at, op in enumerate(block):
        if isinstance(op, Clear):
            if not is_overwritten(op.buffer, block[at + 1 :], facts):
                ops += _fill(op.buffer)
        elif not blocks(op) or contains((op,), Clear):
            inner = [_filled(each, facts) for each in enter(facts, op)]
            ops.append(with_blocks(op, inner) if inner else op)
        else:
            ops.append(op)
    return tuple(ops)


def _fill(buffer: Buffer) -> list[Op]:
    builder = Builder()
    with builder.forall(buffer.shape, buffer.span) as indices:
        index = tuple(map(Poly.of, indices))
        builder.emit(Store(buffer, index, constant(buffer.elem, 0), Access(buffer.span)))
    return builder.ops
