"""Layout: decides how each grid falls on threads, registers and memories.

It rewrites a grid only to keep rows and results in tiles, to reduce more cheaply, and to add
barriers and releases. All else that it decides is data.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.cpu import lay_out_for_cpu
from klc.compiler.schedule.layout.extremes import compare_first
from klc.compiler.schedule.layout.gpu import lay_out_for_gpu
from klc.compiler.schedule.layout.layouts import GridLayout, Schedule
from klc.compiler.schedule.layout.polls import polled_loops
from klc.compiler.schedule.layout.products import lay_out_products
from klc.compiler.schedule.loops import replace_loops
from klc.compiler.schedule.ops import Grid, TileProduct
from klc.compiler.schedule.own_totals import own_totals_in_lanes
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Block, Forall, KernelIR
from klc.lang.ir.traverse import contains


def lay_out(kernel: KernelIR, context: Scheduling) -> Schedule:
    layouts: dict[Grid, GridLayout] = {}

    def change(original: Forall) -> Block:
        assert isinstance(original, Grid)
        host = Builder()
        if not contains(original.body, TileProduct):
            original = own_totals_in_lanes(original, context.assumptions)
        if context.target.is_gpu:
            stage = lay_out_products if contains(original.body, TileProduct) else lay_out_for_gpu
            grid, layout = stage(replace(original, body=compare_first(original.body)), context)
        else:
            grid, layout = lay_out_for_cpu(host, original, context)
        layouts[grid] = layout
        return (*host.ops, grid)

    context.assumptions.note_loops(kernel.body)
    body = replace_loops(kernel.body, change)
    return Schedule(
        kernel=replace(kernel, body=body),
        target=context.target,
        geometry=context.geometry,
        guards=context.assumptions.guards,
        workers=context.workers,
        layouts=layouts,
        polled=frozenset(polled_loops(body, context)),
        choices=context.choices.taken,
        notes=tuple(context.notes),
    )
