"""A CPU's launch: each task runs some consecutive groups."""

from __future__ import annotations

from klc.compiler.lane.ops import Poll
from klc.compiler.schedule.extents import clipped
from klc.compiler.schedule.layout.layouts import Blocks, Tasks
from klc.compiler.schedule.lower.launches import GridLowering, HostScope
from klc.compiler.schedule.lower.tiles import GroupNumbers
from klc.compiler.schedule.ops import Grid
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.values import Value


class CpuLaunch(GridLowering):
    def __init__(self, host: HostScope, grid: Grid, tasks: Tasks) -> None:
        super().__init__(host, grid, Blocks(threads=1))
        self._each, self._ahead = host.rewriter.mapped(tasks.groups), tasks.ahead

    def write_body(self, number: Poly, worker: Poly) -> None:
        builder, numbers = self.builder, GroupNumbers(ZERO, worker)
        if self._each == 1 and self._ahead is None:
            self.write_group(number, numbers, ZERO, ZERO)
            return
        count = clipped(builder, self._each, number, self.total)
        with builder.loop(count, "group") as index:
            if self.grid in self.context.schedule.polled:
                builder.emit(Poll())
            if self._ahead is not None:
                ahead = builder.relate(Opcode.MIN, count - Poly.of(index) - 1, 1)
                self.host.rewriter.replacements[self._ahead] = ahead
            self.write_group(number * self._each + Poly.of(index), numbers, ZERO, ZERO)

    def finish(self, pitches: list[Value]) -> tuple[Poly, Poly]:
        return self.total.ceil_div(self._each), self.workers
