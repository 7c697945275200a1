"""The scheduler's forms print, and their verifiers catch what a faulty stage could leave."""

from dataclasses import replace

import pytest
from schedule.examples import AVX2, GPU, example, planned, scheduled

from klc.compiler import pipeline
from klc.compiler.lane import ops as lane
from klc.compiler.lane.verifier import verify_plan
from klc.compiler.schedule.layout.linear import blocked, interleaved
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.compiler.schedule.verifier import verify_grids, verify_schedule
from klc.lang.ir.ops import Forall
from klc.lang.ir.traverse import find
from klc.lang.ir.verifier import InvalidIRError


@pytest.mark.parametrize("arch", [GPU, AVX2])
@pytest.mark.parametrize(
    ("form", "parts"),
    [
        ("checked", ["parallel (%b)", "generate"]),
        ("grids", ["grid (", "lanes ("]),
        ("layout", ["as loop_layout(patch=[registers c1", "as tile_layout(", "keep_rows = true"]),
        ("lanes", ["# prefers", "entry(", "run ", "launch kl_softmax_0(", "= read ", "write "]),
    ],
)
def test_each_form_prints_the_same_every_time(arch, form, parts):
    call = example("softmax", arch, B=4096, N=4096)
    text = pipeline.emit(*call, form)
    assert [part for part in parts if part not in text] == []
    assert text == pipeline.emit(*call, form)


def test_a_loop_that_nobody_runs_is_caught():
    kernel, _ = pipeline.distributed(*example("softmax", GPU, B=4096, N=4096))
    [grid] = find(kernel.body, Grid)
    loop = find(grid.body, LaneLoop)[0]
    plain = Forall(loop.indices, loop.extents, loop.body, loop.span)
    left_over = replace(grid, body=tuple(plain if op is loop else op for op in grid.body))
    with pytest.raises(InvalidIRError, match="not for a group"):
        verify_grids(replace(kernel, body=(left_over,)))
    with pytest.raises(InvalidIRError, match="the host cannot run"):
        verify_grids(replace(kernel, body=(plain,)))


@pytest.mark.parametrize(
    ("kernel", "change", "rule"),
    [
        ("softmax", {"patch": blocked(4, 2)}, "does not use the group's threads"),
        ("softmax", {"steps": None}, "registers are indexed in a loop"),
        ("softmax", {"patch": interleaved(4, 128, 1)}, "changes its layout in registers"),
        ("running_sum", {"patch": interleaved(4, 128, 1)}, "laid out of order"),
    ],
)
def test_a_wrong_layout_is_caught(kernel, change, rule):
    schedule = scheduled(kernel, GPU, B=4096, N=4096 if kernel == "softmax" else 1 << 20)
    grid, layout = list(schedule.layouts.items())[-1]
    loop = find(grid.body, LaneLoop)[-1]
    loops = {**layout.loops, loop: replace(layout.loops[loop], **change)}
    layouts = {**schedule.layouts, grid: replace(layout, loops=loops)}
    with pytest.raises(InvalidIRError, match=rule):
        verify_schedule(replace(schedule, layouts=layouts))


def test_a_wrong_launch_is_caught():
    plan = planned("saxpy", AVX2, S=1 << 20)
    [run] = find(plan.body, lane.Run)

    def verify(**changes):
        launch = replace(run.launch, **changes)
        changed = replace(run, launch=launch, args=run.args[: len(launch.captures)])
        body = tuple(changed if op is run else op for op in plan.body)
        verify_plan(replace(plan, body=body, launches=(launch,)))

    with pytest.raises(InvalidIRError, match="not visible"):
        verify(captures=run.launch.captures[:-1])
    with pytest.raises(InvalidIRError, match="this worker cannot run it"):
        verify(body=(lane.Barrier("block"),))
