"""Lets two tensors trade names in a device-scope loop, where the program has them trade contents.

That is `(a, b) = (b, a)`, and also `u = step(u)`, whose temporary is dead once it is copied. A flag
says which name means which, and one real move after the loop puts them right if need be.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from klc.compiler.passes.copies import whole_copy
from klc.compiler.passes.producers import in_device_scope
from klc.lang.ir.ops import (
    Allocate,
    Atomic,
    Block,
    For,
    Forall,
    KernelIR,
    Load,
    Op,
    Opcode,
    Store,
    While,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, defined_in, state, walk
from klc.lang.ir.values import FALSE, Buffer, Cell, constant

_MOST_TRADES = 3
"""In one loop. Each doubles the code of the statements that touch its tensors."""


def rename_swaps(kernel: KernelIR) -> KernelIR:
    def rename_in(block: Block) -> Block:
        return tuple(new for op in block for new in _renamed(op, _MOST_TRADES))

    return replace(kernel, body=in_device_scope(kernel.body, rename_in))


def _renamed(loop: Op, trades: int) -> Block:
    if not (trades and isinstance(loop, For | While)):
        return (loop,)
    statements = list(_statements(loop))
    if any(isinstance(op, Atomic) for op in statements):
        return (loop,)
    for op in statements:
        pair = _swapped(op) or _replaced(op, loop)
        if pair is None:
            continue
        own = [each for each in loop.body if isinstance(each, Allocate) and each.buffer in pair]
        inside = {each.buffer for each in statements if isinstance(each, Allocate)}
        sizes = (value for extent in pair[0].shape for value in extent.values())
        is_hoistable = len(own) == len(inside.intersection(pair))
        if is_hoistable and defined_in((loop,)).isdisjoint(sizes):
            rest = replace(loop, body=tuple(each for each in loop.body if each not in own))
            traded = _Trader(op, pair).run(rest)
            return *own, *(new for each in traded for new in _renamed(each, trades - 1))
    return (loop,)


def _statements(op: Op) -> Iterator[Op]:
    """What device scope runs inside `op`."""
    for block in () if isinstance(op, Forall) else blocks(op):
        for each in block:
            yield each
            yield from _statements(each)


def _swapped(op: Op) -> tuple[Buffer, Buffer] | None:
    """The two tensors, if `op` does nothing but exchange all their elements."""
    match op:
        case Forall(body=(Load() as a, Load() as b, Store() as first, Store() as second)):
            moves = {(first.buffer, first.value), (second.buffer, second.value)}
            own = tuple(map(Poly.of, op.indices))
            is_whole = all(
                (each.index, each.buffer.shape) == (own, op.extents)
                for each in (a, b, first, second)
            )
            is_crossed = moves == {(a.buffer, b.result), (b.buffer, a.result)}
            if is_whole and is_crossed and a.buffer is not b.buffer:
                return a.buffer, b.buffer
    return None


def _replaced(op: Op, loop: For | While) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if `op` is a whole copy that ends a temporary of this trip."""
    if op not in loop.body or (pair := whole_copy(op)) is None:
        return None
    is_own = any(isinstance(each, Allocate) and each.buffer is pair[0] for each in loop.body)
    later = loop.body[loop.body.index(op) + 1 :]
    is_dead = not any(pair[0] in state(each) for each in walk(later))
    return pair if is_own and is_dead else None


class _Trader(Rewriter):
    """Flips a flag in place of `move`, and writes each use of the pair for both of its values."""

    def __init__(self, move: Op, pair: tuple[Buffer, Buffer]) -> None:
        super().__init__()
        self._move, self._pair = move, pair
        self._is_traded = self.builder.declare(FALSE, "traded")

    def run(self, loop: Op) -> Block:
        """The flag's declaration, the loop, and what then reads the flag and makes the move."""
        builder = self.builder
        self.copy(loop)
        builder.branch(builder.get(self._is_traded), lambda: self._copy_as(self._move, self._pair))
        return tuple(builder.ops)

    def clobbers(self, body: Block) -> set[Cell]:
        return super().clobbers(body) | {self._is_traded}

    def visit(self, op: Op) -> None:
        builder = self.builder
        is_control = bool(op.nested) and not isinstance(op, Forall)
        if op is self._move:
            builder.set(self._is_traded, builder.compute(Opcode.NOT, builder.get(self._is_traded)))
        elif is_control or not any(b in state(each) for each in walk((op,)) for b in self._pair):
            self.copy(op)
        else:
            seen = builder.declare(constant(op.result.elem, 0)) if isinstance(op, Load) else None
            builder.branch(
                builder.get(self._is_traded),
                lambda: self._copy_as(op, self._pair[::-1], seen),
                lambda: self._copy_as(op, self._pair, seen),
            )
            if isinstance(op, Load) and seen is not None:
                self.replacements[op.result] = builder.get(seen)

    def _copy_as(self, op: Op, pair: tuple[Buffer, Buffer], seen: Cell | None = None) -> None:
        """With `pair` for the two tensors. A load leaves its value in `seen`."""
        copier = Rewriter(self.builder)
        copier.replacements = self.replacements | dict(zip(self._pair, pair, strict=True))
        copier.copy(op)
        if isinstance(op, Load) and seen is not None:
            self.builder.set(seen, copier.mapped(op.result))
