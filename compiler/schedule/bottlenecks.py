"""Finds what is likely to cost time in a scheduled kernel, for `klc inspect`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from klc.compiler.abi.slots import Slots
from klc.compiler.schedule.layout.layouts import Blocks, Schedule
from klc.compiler.schedule.loops import accesses_in, away_from_edges
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.compiler.schedule.policy import Policy
from klc.compiler.schedule.run_counts import RunCounts, counts_for
from klc.lang.analysis.uniformity import varying
from klc.lang.ir.ops import (
    Accessor,
    Accumulate,
    Allocate,
    Atomic,
    Call,
    Forall,
    KernelIR,
    Load,
    Op,
)
from klc.lang.ir.poly import product
from klc.lang.ir.traverse import find
from klc.lang.source import Span

_MANY_TIMES = 4
_LEAST_SHARE = 0.02
"""Of all the kernel's accesses to memory. Whatever is rarer than that is left out."""
_SMALL_WORK = 1 << 20
"""A launch with fewer accesses is brief however few run it."""
_FEW_THREADS = 32 * 1024
"""About an eighth of what a large GPU holds."""


class Bottleneck(NamedTuple):
    span: Span
    text: str
    weight: float
    """About how many operations it concerns."""


def find_bottlenecks(
    written: KernelIR, fused: KernelIR, schedule: Schedule, example: Slots
) -> list[Bottleneck]:
    """The costliest first. `written` and `fused` are the kernel before and after fusion."""
    inputs = schedule.guards.inputs.items()
    counts = RunCounts(schedule.kernel.body, {v: example[s] for v, s in inputs if s in example})
    found = [*_recomputed(written, fused, example), *_temporaries(schedule, counts)]
    for grid in schedule.layouts:
        found += [*_gathers(grid, schedule, counts), *_spills(grid, schedule, counts)]
        found += _too_small(grid, schedule, counts)
    weights: dict[tuple[Span, str], float] = {}
    for span, text, weight in found:
        weights[span, text] = weights.get((span, text), 0) + weight
    least = _LEAST_SHARE * _times(accesses_in(schedule.kernel.body), counts)
    worst = (Bottleneck(*key, weight) for key, weight in weights.items() if weight > least)
    return sorted(worst, key=lambda each: -each.weight)


def _times(ops: list[Accessor], counts: RunCounts) -> float:
    return sum(counts[op].times for op in ops)


def _recomputed(written: KernelIR, fused: KernelIR, example: Slots) -> Iterator[Bottleneck]:
    """Functions and reductions that fusion runs far more often than the source does."""

    def times_by_place(kernel: KernelIR, hoisted: set[Op]) -> dict[tuple[Span, str], float]:
        times: dict[tuple[Span, str], float] = {}
        for op, count in counts_for(kernel, example).items():
            if isinstance(op, Call | Accumulate) and op not in hoisted:
                what = f"`{op.function.name.name}`" if isinstance(op, Call) else "reduction"
                times[op.span, what] = times.get((op.span, what), 0) + count.times
        return times

    hoisted: set[Op] = set()
    for loop in find(fused.body, Forall):
        moving = varying(loop.body, loop.indices[-1:])
        hoisted |= {op for op in loop.body if isinstance(op, Call) and op.result not in moving}
    needed = times_by_place(written, set())
    for (span, what), times in times_by_place(fused, hoisted).items():
        if (once := needed.get((span, what))) and (repeats := round(times / once)) >= _MANY_TIMES:
            text = f"each {what} is computed {repeats:,} times, since it is fused into its uses"
            yield Bottleneck(span, text, times)


def _gathers(grid: Grid, schedule: Schedule, counts: RunCounts) -> Iterator[Bottleneck]:
    """Accesses to the device's memory whose neighbouring lanes are not neighbours there."""
    layout, geometry, policy = schedule.layouts[grid], schedule.geometry, Policy(schedule.target)
    for loop in find(grid.body, LaneLoop):
        if loop not in layout.loops or not (schedule.target.is_gpu or layout.loops[loop].width > 1):
            continue
        index = loop.indices[-1]
        moving = varying(loop.body, [index]) - {index}
        by_data = varying(loop.body, [op.result for op in find(loop.body, Load)])
        for op in accesses_in(loop.body):
            if op.buffer in layout.tiles:
                continue
            name, offset = op.buffer.name, geometry.offset(op).substitute(away_from_edges)
            verb = "gather from" if isinstance(op, Load) else "scatter to"
            step = offset.slope(index)
            if step is None or not moving.isdisjoint(offset.values()):
                if layout.loops[loop].seams and by_data.isdisjoint(offset.values()):
                    continue
                text = f"{'atomic ' * isinstance(op, Atomic)}{verb} `{name}`"
            elif (apart := abs(counts.average(step) or 0)) > policy.thread_bytes:
                text = f"{verb} `{name}`: neighbouring lanes are {apart:,.0f} bytes apart"
            else:
                continue
            yield Bottleneck(op.access.span, text, counts[op].times)


def _spills(grid: Grid, schedule: Schedule, counts: RunCounts) -> Iterator[Bottleneck]:
    """A CPU's stack and scratch are both in its caches, so only a GPU's tiles can spill."""
    for tile, layout in schedule.layouts[grid].tiles.items():
        if schedule.target.is_gpu and layout.space in ("private", "scratch"):
            uses = [op for op in accesses_in(grid.body) if op.buffer is tile]
            if layout.space == "scratch" or any(
                at.constant is None for op in uses for at in op.index
            ):
                text = f"tile `{tile.name}` spills to the device's memory"
                yield Bottleneck(tile.span, text, _times(uses, counts))


def _temporaries(schedule: Schedule, counts: RunCounts) -> Iterator[Bottleneck]:
    body, least = schedule.kernel.body, Policy(schedule.target).cached_row
    tiles = {tile for layout in schedule.layouts.values() for tile in layout.tiles}
    for op in find(body, Allocate):
        elements = counts.average(product(op.buffer.shape)) or 0
        if op.buffer not in tiles and elements > least:
            size = f"{elements * op.buffer.elem.size / 1e6:,.1f} MB"
            text = f"`{op.buffer.name}` spills to scratch: {size} are written and read back"
            yield Bottleneck(op.buffer.span, text, 2 * elements * counts[op].times)


def _too_small(grid: Grid, schedule: Schedule, counts: RunCounts) -> Iterator[Bottleneck]:
    workers, work = schedule.layouts[grid].workers, _times(accesses_in(grid.body), counts)
    groups = counts.average(product(grid.extents))
    if groups is None or work < _SMALL_WORK * counts[grid].times:
        return
    loops = find(grid.body, LaneLoop)
    span = max(loops, key=lambda loop: _times(accesses_in(loop.body), counts), default=grid).span
    if isinstance(workers, Blocks):
        # A product's warps keep a multiprocessor busy with few threads.
        is_product = bool(schedule.layouts[grid].pipelines)
        threads = groups * workers.threads
        has_few_groups = groups < Policy(schedule.target).few_groups
        is_idle = has_few_groups if is_product else threads < _FEW_THREADS
        if is_idle:
            text = f"a launch of {threads:,.0f} threads is too small to fill the device"
            yield Bottleneck(span, text, work)
    elif groups < Policy(schedule.target).few_rows:
        text = f"a launch is too small to use more than {groups:.0f} of the CPU's threads"
        yield Bottleneck(span, text, work)
