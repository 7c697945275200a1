"""The parts of a lane loop's layout that follow from its own body, on any target."""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.accumulator import RUN, drifts, terms_in
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.extents import powers_of_two
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.windows import wraps
from klc.compiler.schedule.loops import (
    accesses_in,
    combines,
    is_ordered,
    ordered_step,
    reductions,
    tiles_in,
    uses_planes,
)
from klc.compiler.schedule.ops import LaneLoop
from klc.compiler.schedule.runs import learn_runs
from klc.compiler.schedule.seams import seams_in
from klc.compiler.schedule.sliding import sliding_windows
from klc.compiler.schedule.widths import is_bulky
from klc.lang.ir.ops import Block, Load, Prefix, Store
from klc.lang.ir.poly import product
from klc.lang.ir.values import Role


def fitted(layout: LoopLayout, loop: LaneLoop, context: Scheduling) -> LoopLayout:
    """`layout`, which other loops may share, with what is particular to `loop`."""
    learn_runs(loop, layout.width, context.assumptions)
    lanes = layout.width << len(layout.patch.threads)
    short = max(2 * RUN // terms_in(loop.body), 1) * lanes
    is_long = any(drifts(each) and each.commutative for each in reductions(loop).values())
    scan = ordered_step(loop)
    terms = loop.body[: loop.body.index(scan)] if isinstance(scan, Prefix) else None
    if edge_width := _edge_width(layout, loop, context):
        return replace(layout, edge_width=edge_width)
    return replace(
        layout,
        is_compensated=is_long and not context.assumptions.bound(product(loop.extents), [short]),
        always_masks=_always_masks(loop.body, loop, layout, context),
        always_masks_terms=terms is not None and _always_masks(terms, loop, layout, context),
        overreads=_only_fills_registers(loop, layout, context),
    )


def with_shortcuts(layout: LoopLayout, loop: LaneLoop, context: Scheduling) -> LoopLayout:
    """A fitted layout, whose interior version does without what holds for most of a row."""
    if layout.always_masks or layout.windowed:
        return layout
    # Unrolled steps are tested only at their ends, and a seam may lie between two of them.
    is_one_run = layout.width > 1 and layout.lane_stride == layout.unroll == 1
    seams = seams_in(loop, layout.width, context) if is_one_run else None
    if seams and context.choose("seams", loop.span, SWITCH, True, regroups=False):
        layout = replace(layout, seams=seams)
    # Each thread picks its own version, but a plane's must all take the same.
    sliding = None if uses_planes(loop) else sliding_windows(loop, layout.width)
    if sliding and context.choose("sliding", loop.span, SWITCH, True, regroups=False):
        layout = replace(layout, sliding=sliding)
    return layout


def legal_unrolls(loop: LaneLoop, context: Scheduling) -> list[int]:
    """Each thread picks between unrolled and single steps for itself, so none may need another."""
    is_coupled = is_ordered(loop) or uses_planes(loop)
    if is_coupled or is_bulky(loop, context):
        return [1]
    return powers_of_two(1, context.policy.step_unroll)


def _edge_width(layout: LoopLayout, loop: LaneLoop, context: Scheduling) -> int | None:
    narrow = context.policy.edge_width
    is_free = not (layout.held or combines(loop) or is_ordered(loop) or tiles_in(loop.body))
    return narrow if layout.windowed and layout.width > narrow and is_free and wraps(loop) else None


def _always_masks(part: Block, loop: LaneLoop, layout: LoopLayout, context: Scheduling) -> bool:
    """In registers a mask is cheap, and a warp on an edge would run both versions."""
    in_registers = bool(layout.held) and all(op.buffer in layout.held for op in accesses_in(part))
    short = context.policy.edge_vectors * layout.width
    is_all_edge = not wraps(loop) and any(
        context.assumptions.at_most(x.shape[-1], short) for x in layout.windowed
    )
    pays = in_registers or is_all_edge or is_bulky(loop, context)
    return layout.width > 1 and context.choose("always_mask", loop.span, SWITCH, pays, False)


def _only_fills_registers(loop: LaneLoop, layout: LoopLayout, context: Scheduling) -> bool:
    match loop.body:
        case (Load(buffer=source) as load, Store(buffer=tile)):
            return (
                tile in layout.held
                and source.role is Role.INPUT
                and context.geometry.is_adjacent(load, loop.indices[-1])
                and context.geometry.packed_bytes(source) is not None
            )
    return False
