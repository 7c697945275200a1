"""A CPU's launch: a task runs enough consecutive groups to be worth handing to a thread."""

from __future__ import annotations

from klc.compiler.passes.cost import cost
from klc.compiler.schedule.distribute.chunks import TASK_COST
from klc.compiler.schedule.extents import clipped, greater, lesser
from klc.compiler.schedule.layout.cpu import cpu_layout
from klc.compiler.schedule.loops import outermost_loops
from klc.compiler.schedule.lower.launches import GridLowering, Host
from klc.compiler.schedule.lower.team import Team
from klc.lang.ir.ops import Forall, Opcode
from klc.lang.ir.poly import ONE, ZERO, Poly
from klc.lang.ir.traverse import defined_in
from klc.lang.ir.values import Value

_TASKS_PER_THREAD = 4
"""Prefetching wants long tasks, but sharing out the work wants several for each thread."""


class CpuLaunch(GridLowering):
    def __init__(self, host: Host, grid: Forall) -> None:
        super().__init__(host, *cpu_layout(grid, host.context))
        self._each = ONE
        if self.total != 1 and not self.is_ordered:
            work = greater(self.builder, self._work(), 1)
            self._each = greater(self.builder, Poly.of(TASK_COST) // work, 1)
        if self.layout.ahead is not None:
            shares = self.total // (Poly.of(self.host.workers) * _TASKS_PER_THREAD)
            self._each = greater(self.builder, self._each, lesser(self.builder, shares, 16))

    def write_body(self, number: Poly, worker: Poly) -> None:
        builder = self.builder
        team = Team(builder, 1, 1, ZERO, ZERO)
        if self._each == 1 and self.layout.ahead is None:
            self.write_group(number, team, (ZERO, worker), polls=True)
            return
        count = clipped(builder, self._each, number, self.total)
        with builder.loop(count, "group") as index:
            if self.layout.ahead is not None:
                ahead = builder.relate(Opcode.MIN, count - Poly.of(index) - 1, 1)
                self.host.rewriter.replacements[self.layout.ahead] = ahead
            self.write_group(number * self._each + Poly.of(index), team, (ZERO, worker), polls=True)

    def finish(self, pitches: list[Value]) -> tuple[Poly, Poly]:
        return self.total.ceil_div(self._each), Poly.of(self.host.workers)

    def _work(self) -> Poly:
        """The cost of one group, with the real length of each loop that the host knows."""
        body, interval = self.grid.body, self.context.assumptions.facts.interval
        local, work = {*self.grid.indices, *defined_in(body)}, Poly.of(cost(body))
        for loop in outermost_loops(body):
            iterations = ONE
            for extent in loop.extents:
                if local.isdisjoint(extent.values()):
                    iterations *= self.host.rewriter.mapped(extent)
                elif (most := interval(extent)[1]) < 1 << 30:
                    iterations *= most
            work += iterations * cost(loop.body)
        return work
