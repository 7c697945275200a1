"""Layouts for a GPU: part of a warp, a block or a cluster for each group, by the size of its rows.

Nothing here depends on an address if the launch combines values, since that would let addresses
change the bits of a result.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.context import Context
from klc.compiler.schedule.layout.families import (
    CLUSTER_BLOCK,
    LARGEST_BLOCK,
    families_of,
    register_room,
)
from klc.compiler.schedule.layout.layouts import Layout, Spread
from klc.compiler.schedule.layout.narrow_extremes import narrow_extremes
from klc.compiler.schedule.layout.reuse import keep_rows
from klc.compiler.schedule.loops import is_ordered, reductions, touches
from klc.compiler.schedule.widths import WARP
from klc.lang.elements import Elem
from klc.lang.ir.ops import Allocate, Atomic, Check, Forall
from klc.lang.ir.poly import product
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Buffer

_LARGEST_CLUSTER = 8
_SHARED_BLOCK = 128
"""The size of a block whose groups are no larger than a warp."""
_REGISTERS = 65536
"""Of a multiprocessor."""
_LEAST_REGISTERS = 64
_WORKING_REGISTERS, _ROOMY_REGISTERS = 16, 28
"""What a thread needs beside its tiles, and what it would like."""
_FEW_GROUPS = 64
"""So few groups cannot fill the device unless each is as large as it can be."""


def gpu_layout(grid: Forall, context: Context) -> tuple[Forall, Layout]:
    """The grid with its rows kept in tiles, and its layout."""
    may_cluster = _may_cluster(grid, context)
    most = LARGEST_BLOCK // 2 * _LARGEST_CLUSTER if may_cluster else LARGEST_BLOCK
    longest = most * register_room(may_cluster) // Elem.F32.size
    kept = keep_rows(
        narrow_extremes(grid.body),
        lambda length: context.assumptions.at_most(length, longest),
        lambda load, loop: True,
    )
    grid = replace(grid, body=kept)
    families = families_of(grid, most, context)
    combines = any(reductions(loop) or is_ordered(loop) for loop in find(kept, Forall))
    for family in families:
        family.align(grid, by_address=not combines)
    is_few = context.assumptions.at_most(product(grid.extents), _FEW_GROUPS)
    threads = max((family.threads_wanted(is_few) for family in families), default=1)
    spreads: dict[Forall, Spread] = {}
    registers: dict[Buffer, Spread] = {}
    for family in families:
        spread = family.spread(threads)
        spreads.update(dict.fromkeys(family.loops, spread))
        if spread.steps is not None:
            registers.update(dict.fromkeys(family.tiles, spread))
    block = CLUSTER_BLOCK if registers and may_cluster else LARGEST_BLOCK
    cluster = min(max(threads // block, 1), _LARGEST_CLUSTER)
    is_alone = threads > WARP or product(grid.extents) == 1
    groups = 1 if is_alone else _SHARED_BLOCK // threads
    layout = Layout(spreads, threads, cluster, groups, registers)
    if held := sum(family.registers_held(spreads[family.loops[0]]) for family in families):
        # Small blocks lose little to a few more registers, and then do not spill.
        is_roomy = cluster > 1 and layout.block_threads == CLUSTER_BLOCK
        each = max(_LEAST_REGISTERS, held + (_ROOMY_REGISTERS if is_roomy else _WORKING_REGISTERS))
        layout = replace(layout, resident=max(_REGISTERS // (layout.block_threads * each), 1))
    return grid, layout


def _may_cluster(grid: Forall, context: Context) -> bool:
    """A cluster makes each exchange just once, and no block may stop before the last one."""
    loops = find(grid.body, Forall)
    inside = {op for loop in loops for op in touches(loop.body)}
    alone = [op for op in touches(grid.body) if op not in inside]
    return (
        context.target.has_clusters
        and not contains(grid.body, Allocate)
        and all(loop in grid.body for loop in loops)
        and not any(map(is_ordered, loops))
        and not (loops and contains(grid.body[: grid.body.index(loops[-1]) + 1], Check))
        and not any(isinstance(op, Atomic) or op.access.unordered for op in alone)
    )
