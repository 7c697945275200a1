"""Scalar promotion: an element that a serial loop keeps updating lives in a cell meanwhile.

`for k in K { y[i] += x[i, k] }` then reads `y[i]` before the loop, and writes it afterwards.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from klc.lang.analysis.dependence import Dependence
from klc.lang.analysis.places import is_plain_access, surely_differ
from klc.lang.analysis.touches import survey
from klc.lang.ir.ops import Accessor, Allocate, For, Forall, Index, KernelIR, Load, Op, Store, While
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, defined_in, find, walk
from klc.lang.ir.values import Buffer, Cell

_MOST_ELEMENTS = 16
"""Of one buffer."""


def promote_elements(kernel: KernelIR) -> KernelIR:
    has_serial_loop = any(contains(op.body, For, While) for op in find(kernel.body, Forall))
    return _Promoter().kernel(kernel) if has_serial_loop else kernel


class _Promoter(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._around: list[Forall] = []
        self._cells: dict[Op, Cell] = {}

    def clobbers(self, body: tuple[Op, ...]) -> set[Cell]:
        stored = (self._cells[op] for op in find(body, Store) if op in self._cells)
        return super().clobbers(body).union(stored)

    def visit(self, op: Op) -> None:
        match op:
            case Forall():
                self._around.append(op)
                self.copy(op)
                self._around.pop()
            case For() | While() if self._around:
                self._promote_in(op)
            case Load() if op in self._cells:
                self.replacements[op.result] = self.builder.get(self._cells[op])
            case Store() if op in self._cells:
                self.builder.set(self._cells[op], self.mapped(op.value))
            case _:
                self.copy(op)

    def _promote_in(self, loop: For | While) -> None:
        builder, stores = self.builder, []
        for ops in list(self._elements(loop)):
            buffer, index, access = self.mapped((ops[0].buffer, ops[0].index, ops[0].access))
            cell = builder.declare(builder.load(buffer, index, access), buffer.name)
            self._cells |= dict.fromkeys(ops, cell)
            stores.append((buffer, index, cell, access))
        self.copy(loop)
        for buffer, index, cell, access in stores:
            builder.emit(Store(buffer, index, builder.get(cell), access))

    def _elements(self, loop: For | While) -> Iterator[list[Accessor]]:
        """For each element to promote, its accesses."""
        uses: dict[Buffer, dict[Index, list[Accessor]]] = defaultdict(lambda: defaultdict(list))
        for op in walk((loop,)):
            if isinstance(op, Accessor) and not op.buffer.is_read_only and op not in self._cells:
                uses[op.buffer][op.index].append(op)
        local = defined_in((loop,))
        shared = {op for inner in find((loop,), Forall) for op in walk(inner.body)}
        tiles = {op.buffer for op in find(self._around[0].body, Allocate)}
        for buffer, elements in uses.items():
            ops = [op for each in elements.values() for op in each]
            if (
                buffer not in tiles
                and len(elements) <= _MOST_ELEMENTS
                and all(is_plain_access(op) and op not in shared for op in ops)
                and all(local.isdisjoint(at.values()) for index in elements for at in index)
                and all(surely_differ(*pair) for pair in combinations(elements, 2))
                and all(self._exists(buffer, index) for index in elements)
                and all(any(op.effect.writes for op in each) for each in elements.values())
                and self._is_owned(buffer)
            ):
                yield from elements.values()

    def _exists(self, buffer: Buffer, index: Index) -> bool:
        return all(map(self.builder.facts.in_range, self.mapped(index), self.mapped(buffer.shape)))

    def _is_owned(self, buffer: Buffer) -> bool:
        """Whether no other worker can see it accessed where the loop would not have."""
        dependence = Dependence(survey((self._around[0],), lambda each: each is buffer))
        touches = dependence.survey.touches[buffer]
        return all(
            dependence.is_partitioned(loop, dependence.inside(loop, touches))
            for loop in self._around
        )
