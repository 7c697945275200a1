"""A GPU's launch: a block for each group or few. Groups with tiles in scratch take turns."""

from __future__ import annotations

from klc.compiler.schedule.extents import greater, high_part, lesser, low_part
from klc.compiler.schedule.layout.gpu import gpu_layout
from klc.compiler.schedule.lower.division import Reciprocal
from klc.compiler.schedule.lower.launches import GridLowering, Host
from klc.compiler.schedule.lower.team import Team
from klc.lang.elements import Elem
from klc.lang.ir.ops import Check, Forall, Opcode
from klc.lang.ir.poly import ONE, ZERO, Poly
from klc.lang.ir.traverse import contains
from klc.lang.ir.values import TRUE, Value

_SCRATCH_BUDGET = 1 << 28
"""A GPU runs fewer groups at once rather than take more than this for their tiles."""
_THREADS_PER_MULTIPROCESSOR = 2048


class GpuLaunch(GridLowering):
    def __init__(self, host: Host, grid: Forall) -> None:
        super().__init__(host, *gpu_layout(grid, host.context))
        self._slots = Value(Elem.I64, "slots")
        """How many groups run at once, if they take turns."""
        # Where a group is a block, its number is small, and so is each extent of the grid.
        is_block = self.layout.groups == 1 and not self.tiles.needs_scratch
        self._reciprocals = {
            extent: Reciprocal(self.builder, self.builder.index(extent))
            for extent in self.extents[1:]
            if is_block and extent.constant is None
        }

    def divide(self, group: Value, extent: Poly) -> tuple[Value, Value]:
        if extent in self._reciprocals:
            return self._reciprocals[extent].divide(self.builder, group)
        return super().divide(group, extent)

    def write_body(self, number: Poly, worker: Poly) -> None:
        builder, layout = self.builder, self.layout
        builder.facts.assume_index(worker, Poly.of(layout.block_threads))

        def split(poly: Poly, size: int) -> tuple[Poly, Poly]:
            return high_part(builder, poly, size), low_part(builder, poly, size)

        in_block, rank = split(worker, layout.threads) if layout.groups > 1 else (ZERO, worker)
        cluster, in_cluster = split(number, layout.cluster)
        team = Team(
            builder,
            layout.threads,
            layout.cluster,
            in_cluster * layout.block_threads + rank,
            worker,
        )
        slot = cluster * layout.groups + in_block
        polls = self.is_ordered and contains(self.grid.body, Check)
        if self.tiles.needs_scratch:
            turns = (self.total - slot).ceil_div(Poly.of(self._slots))
            with builder.loop(turns, "turn") as turn, team.repeating():
                group = slot + Poly.of(turn) * Poly.of(self._slots)
                self.write_group(group, team, (in_block, slot), polls)
        else:
            exists = builder.relate(Opcode.LT, slot, self.total) if layout.groups > 1 else TRUE
            builder.branch(exists, lambda: self.write_group(slot, team, (in_block, slot), polls))

    def finish(self, pitches: list[Value]) -> tuple[Poly, Poly]:
        layout = self.layout
        clusters = self.total.ceil_div(layout.groups)
        if self.tiles.needs_scratch:
            each = sum(map(Poly.of, pitches), ONE) * layout.groups
            affordable = greater(self.builder, Poly.of(_SCRATCH_BUDGET) // each, 1)
            useful = Poly.of(self.host.workers) * (
                _THREADS_PER_MULTIPROCESSOR // layout.block_threads
            )
            clusters = lesser(self.builder, clusters, lesser(self.builder, affordable, useful))
            self.late[self._slots] = self.builder.index(clusters * layout.groups)
        return clusters * layout.cluster, clusters * layout.groups
