"""The last rewrite of a gradient, which puts its temporaries where the scheduler can hold them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from klc.lang.analysis.places import axes
from klc.lang.gradient.stages import in_stages
from klc.lang.gradient.tapes import STRETCH
from klc.lang.gradient.writing import allocate, as_index, loops, zero
from klc.lang.ir import ops
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Accessor, Block, Forall, Index, Op
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.rewriter import Rewriter, apply
from klc.lang.ir.traverse import blocks, contains, defined_in
from klc.lang.ir.values import Buffer, Cell, Value


class Finisher(Rewriter):
    def __init__(self, builder: Builder, results: Mapping[Buffer, Buffer]) -> None:
        """`results` has the temporaries that are to be written straight to a result."""
        super().__init__(builder)
        self._results = results
        self.replacements.update(results)
        self._hoisted: dict[Buffer, tuple[Index, Index]] = {}
        """The tiles that lanes have no room for, with the subscripts to put before and after."""
        self._near: set[Cell] = set()
        """The cells that no `Forall` lies between and here."""

    def visit(self, op: Op) -> None:
        builder = self.builder
        match op:
            case ops.Allocate() if op.buffer in self._results or op.buffer in self._hoisted:
                pass
            case ops.Store() if op.buffer in self._results:
                result = self._results[op.buffer]
                value = builder.cast(self.mapped(op.value), result.elem)
                builder.emit(ops.Store(result, self.mapped(op.index), value, op.access))
            case ops.Clear(buffer=tile) if tile in self._hoisted:
                before, after = self.mapped(self._hoisted[tile])
                with loops(builder, self.mapped(tile.shape), tile.span) as index:
                    at = before + index + after
                    builder.emit(
                        ops.Store(self.mapped(tile), at, zero(tile.elem), Access(tile.span))
                    )
            case _ if isinstance(op, Accessor) and op.buffer in self._hoisted:
                before, after = self._hoisted[op.buffer]
                self.copy(replace(op, index=before + op.index + after))
            case ops.Declare():
                self._near.add(op.cell)
                self.copy(op)
            case ops.Accumulate() if op.cells[0] in self._near:
                cells = self.mapped(op.cells)
                held = list(map(builder.get, cells))
                totals = apply(builder, op.operator, held, self.mapped(op.values))
                for cell, total in zip(cells, totals, strict=True):
                    builder.set(cell, total)
            case Forall():
                if op.construct != "parallel":
                    self._hoist_tiles(op)
                outer, self._near = self._near, set()
                self.copy(
                    replace(op, body=in_stages(op.body)) if op.construct == "parallel" else op
                )
                self._near = outer
            case _:
                self.copy(op)

    def _hoist_tiles(self, loop: Forall) -> None:
        """Gives every iteration its part of one buffer, in place of a large tile of its own."""
        inside = defined_in((loop,))
        for tile, around in _tiles((loop,), {}):
            indices, extents = as_index(around), tuple(around.values())
            size = product(tile.shape).constant
            is_large = size is None or size > STRETCH
            is_known = all(inside.isdisjoint(each.values()) for each in extents + tile.shape)
            if is_large and is_known and tile not in self._hoisted:
                # Neighbouring addresses go to whatever runs side by side: a scan, or else lanes.
                by_rows = contains(loop.body, ops.Prefix)
                self._hoisted[tile] = (indices, ()) if by_rows else ((), indices)
                shape = self.mapped(extents + tile.shape if by_rows else tile.shape + extents)
                self.replacements[tile] = allocate(
                    self.builder, tile.name, tile.elem, shape, tile.span
                )


def _tiles(
    block: Block, around: Mapping[Value, Poly]
) -> Iterator[tuple[Buffer, Mapping[Value, Poly]]]:
    """Each buffer that `block` allocates, with the axes of the parallel loops around it."""
    for op in block:
        if isinstance(op, ops.Allocate):
            yield op.buffer, around
        for inner in () if isinstance(op, ops.Generate) else blocks(op):
            yield from _tiles(inner, {**around, **axes(op)} if isinstance(op, Forall) else around)
