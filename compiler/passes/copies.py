"""Builds a tensor in the buffer that it would only be copied to, as in `y = other_kernel(x)`.

It works in device scope alone: deeper down, a local buffer is a tile, which is the faster place.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TypeVar, cast

from klc.lang.analysis.effects import effects
from klc.lang.ir.ops import Allocate, Block, Forall, Index, KernelIR, Load, Op, Store
from klc.lang.ir.poly import ONE, ZERO, Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, contains
from klc.lang.ir.values import Buffer

T = TypeVar("T")


def elide_copies(kernel: KernelIR) -> KernelIR:
    if not contains(kernel.body, Allocate):
        return kernel
    elider = _CopyElider()
    elider.plan(kernel.body)
    return elider.kernel(kernel) if elider.dropped else kernel


def whole_copy(op: Op) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if `op` does nothing but copy one buffer to another."""
    moves: dict[Index, tuple[Load, Store]]
    last_axis: Index
    match op:
        case Forall(body=(Load() as load, Store() as store)):
            moves, last_axis = {(): (load, store)}, ()
        case Forall(body=(Load() as load, Load() as im, Store() as store, Store() as im_store)):
            # The two parts of complex numbers.
            moves, last_axis = {(ZERO,): (load, store), (ONE,): (im, im_store)}, (Poly.of(2),)
        case _:
            return None
    source, target, index = load.buffer, store.buffer, tuple(map(Poly.of, op.indices))
    is_whole = source.shape == target.shape == (*op.extents, *last_axis) and all(
        (read.buffer, write.buffer, write.value) == (source, target, read.result)
        and read.index == write.index == (*index, *part)
        for part, (read, write) in moves.items()
    )
    return (source, target) if is_whole and source is not target else None


class _CopyElider(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.dropped: set[Op] = set()
        self._targets: dict[Buffer, Buffer] = {}

    def plan(self, block: Block) -> None:
        """Picks each copy that is its source's last use, if the target is idle until then."""
        mentions: dict[object, list[int]] = defaultdict(list)
        allocations = {op.buffer: at for at, op in enumerate(block) if isinstance(op, Allocate)}
        for at, op in enumerate(block):
            touched = effects((op,))
            for state in touched.reads | touched.writes:
                mentions[state].append(at)
            for inner in () if isinstance(op, Forall) else blocks(op):
                self.plan(inner)
        for at, op in enumerate(block):
            if (copy := whole_copy(op)) and copy[0] in allocations:
                source, target = copy
                first, last = mentions[source][0], mentions[source][-1]
                is_free = not any(first <= other < at for other in mentions[target])
                if last == at and is_free and allocations.get(target, -1) < first:
                    self._targets[source] = target
                    self.dropped |= {op, block[allocations[source]]}
                    mentions[target] = sorted(mentions[target] + mentions[source])

    def visit(self, op: Op) -> None:
        if op not in self.dropped:
            self.copy(op)

    def mapped(self, item: T) -> T:
        while isinstance(item, Buffer) and item in self._targets:
            item = cast(T, self._targets[item])
        return super().mapped(item)
