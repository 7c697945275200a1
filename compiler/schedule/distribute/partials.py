"""Splits a reduction across groups in two: each leaves a partial result, and a loop folds them."""

from __future__ import annotations

from collections.abc import Iterable

from klc.compiler.schedule.extents import count_of
from klc.compiler.schedule.loops import reductions
from klc.compiler.schedule.ops import Grid
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Accumulate, Allocate, Forall, Index, Operator, Store
from klc.lang.ir.poly import Poly, flatten
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.values import Buffer, Cell, Role, Value
from klc.lang.source import Span


def allocate(builder: Builder, name: str, elem: Elem, shape: Index, span: Span) -> Buffer:
    buffer = Buffer(name, elem, shape, Role.LOCAL, span)
    builder.emit(Allocate(buffer))
    return buffer


class Partials:
    """Scratch that holds one partial result of a reduction at each index of `shape`."""

    def __init__(self, builder: Builder, operator: Operator, shape: Index, span: Span) -> None:
        self._builder = builder
        self._operator = operator
        self._access = Access(span)
        self.buffers = [allocate(builder, "partial", elem, shape, span) for elem in operator.elems]

    def start(self, copier: Rewriter, cells: tuple[Cell, ...]) -> None:
        """Redirects what `copier` accumulates into `cells` to fresh ones."""
        fresh = map(self._builder.declare, self._operator.identity)
        copier.replacements.update(zip(cells, fresh, strict=True))

    def store(self, index: Index, values: Iterable[Value]) -> None:
        for buffer, value in zip(self.buffers, values, strict=True):
            self._builder.emit(Store(buffer, index, value, self._access))

    def load(self, index: Index) -> tuple[Value, ...]:
        return tuple(self._builder.load(buffer, index, self._access) for buffer in self.buffers)

    def fold_into(self, cells: tuple[Cell, ...], index: Index) -> None:
        self._builder.emit(Accumulate(self._operator, cells, self.load(index), self._access.span))


def run_grid(builder: Builder, grid: Grid) -> list[Forall]:
    """Writes `grid` with no reduction that leaves a group. Gives the loops that finish them."""
    if not (targets := reductions(grid)):
        builder.emit(grid)
        return []
    groups = count_of(builder, grid.extents)
    partials = {
        cells: Partials(builder, operator, (groups,), grid.span)
        for cells, operator in targets.items()
    }
    copier = Rewriter(builder)
    with copier.like(grid, grid.extents) as indices:
        copier.bind(grid.indices, indices)
        for cells, partial in partials.items():
            partial.start(copier, cells)
        copier.inline(grid.body)
        group = flatten(map(Poly.of, indices), grid.extents)
        for cells, partial in partials.items():
            partial.store((group,), map(builder.get, copier.mapped(cells)))
    with builder.block() as folds:
        for cells, partial in partials.items():
            with builder.forall((groups,), grid.span, label=grid.label) as (index,):
                partial.fold_into(cells, (Poly.of(index),))
    return [fold for fold in folds if isinstance(fold, Forall)]
