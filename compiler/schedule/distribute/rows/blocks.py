"""One block of rows, as the code for its passes sees it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from klc.compiler.schedule.distribute.rows.programs import RowProgram
from klc.compiler.schedule.distribute.rows.results import Kept, RowCopier
from klc.compiler.schedule.extents import lesser
from klc.compiler.schedule.slices import Needs
from klc.lang.ir.builder import Builder
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter


@dataclass(frozen=True)
class RowBlock:
    program: RowProgram
    uniform: Rewriter
    """Knows the other axes, and the values that all rows share."""
    kept: Kept
    top: Poly
    """Its first row."""
    live: Poly
    """How many rows it has."""
    tile_rows: int
    height: Poly
    """How many it works on. A GPU's warps work on all of theirs, and repeat the last live one."""

    @property
    def builder(self) -> Builder:
        return self.uniform.builder

    @property
    def rows(self) -> Poly:
        """Of all the blocks."""
        return self.program.loop.extents[self.program.axis]

    def copier(self, place: Poly, row: Poly, needs: Needs = ()) -> RowCopier:
        copier = RowCopier(self.program, self.uniform, self.kept, (place,))
        copier.bind([self.program.row], [row])
        copier.provide(needs)
        return copier

    @contextmanager
    def each_row(self, needs: Needs = (), only_live: bool = False) -> Iterator[RowCopier]:
        with self.builder.forall(
            (self.live if only_live else self.height,), self.program.loop.span
        ) as (index,):
            place = Poly.of(index)
            is_live = only_live or self.height == self.live
            yield self.copier(
                place,
                self.top + (place if is_live else lesser(self.builder, place, self.live - 1)),
                needs,
            )
