"""Drops each `Clear` whose zeros nothing can see, and writes the others as loops.

A user's own fill, as in `var t = zeros(f32, (M, N))`, is dropped on the same terms. Afterwards
the kernel has no `Clear`.
"""

from __future__ import annotations

from dataclasses import replace

from klc.lang.analysis.coverage import is_overwritten
from klc.lang.analysis.places import enter
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Access, Block, Clear, Forall, KernelIR, Op, Store
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, walk, with_blocks
from klc.lang.ir.values import Buffer, Role, constant


def fill_with_zeros(kernel: KernelIR) -> KernelIR:
    return replace(kernel, body=_filled(kernel.body, Facts()))


def _filled(block: Block, facts: Facts) -> Block:
    ops: list[Op] = []
    for at, op in enumerate(block):
        if (buffer := _filled_by(op)) and is_overwritten(buffer, block[at + 1 :], facts):
            continue
        if isinstance(op, Clear):
            ops += _fill(op.buffer)
        elif blocks(op) and not any(map(_filled_by, walk((op,)))):
            ops.append(op)
        else:
            ops.append(with_blocks(op, [_filled(each, facts) for each in enter(facts, op)]))
    return tuple(ops)


def _filled_by(op: Op) -> Buffer | None:
    """The buffer that `op` does nothing but fill, if there is one."""
    match op:
        case Clear(buffer=buffer):
            return buffer
        case Forall(body=(Store(buffer=buffer),)) if buffer.role is Role.LOCAL:
            return buffer
    return None


def _fill(buffer: Buffer) -> list[Op]:
    builder = Builder()
    with builder.forall(buffer.shape, buffer.span) as indices:
        index = tuple(map(Poly.of, indices))
        builder.emit(Store(buffer, index, constant(buffer.elem, 0), Access(buffer.span)))
    return builder.ops
