"""Finds the tensors that a GPU thread reads through a window: a few neighbours to either side.

The taps of a filter or a pool are unaligned or strided, so each would be read an element at a
time. Together they cover a few aligned vectors, from which the thread can pick them instead.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.loops import accesses_in, away_from_edges, tiles_in
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.compiler.schedule.widths import record_accesses
from klc.lang.analysis.uniformity import varying
from klc.lang.ir.ops import Load
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Buffer


def windowed_tensors(loop: LaneLoop, grid: Grid, context: Scheduling) -> list[Buffer]:
    """Those whose rows are aligned well enough. Learns that alignment."""
    geometry, index = context.geometry, loop.indices[-1]
    written = {op.buffer for op in accesses_in(grid.body) if not isinstance(op, Load)}
    taps: dict[Buffer, list[Load]] = defaultdict(list)
    for op in map(_in_interior, find(loop.body, Load)):
        if op.buffer not in written and geometry.step(op, index) != 0:
            taps[op.buffer].append(op)
    own, records = tiles_in(grid.body), record_accesses(loop, context)

    def is_window(buffer: Buffer, loads: list[Load]) -> bool:
        size, widest = buffer.elem.size, context.target.vector_bytes
        steps = {(geometry.step(op, index) or ZERO).constant or 0 for op in loads}
        shifts = {geometry.offset(op).offset % widest for op in loads}
        return (
            len(shifts) > 1
            and steps <= set(range(size, context.policy.shuffled_stride * size + 1, size))
            and not all(op in records and op in loop.body for op in loads)
            and buffer not in own
            and geometry.packed_bytes(buffer) is not None
        )

    found = [buffer for buffer, loads in taps.items() if is_window(buffer, loads)]
    return [buffer for buffer in found if _is_aligned(taps[buffer], loop, context)]


def wraps(loop: LaneLoop) -> bool:
    """Whether some subscript goes along the lanes only in the interior, as `wrapped` makes it."""
    index = loop.indices[-1]
    return any(
        inside.mentions(index) and inside != at
        for op in find(loop.body, Load)
        for at, inside in zip(op.index, _in_interior(op).index, strict=True)
    )


def _in_interior(load: Load) -> Load:
    index = tuple(at.substitute(away_from_edges) for at in load.index)
    return load if index == load.index else replace(load, index=index)


def _is_aligned(taps: list[Load], loop: LaneLoop, context: Scheduling) -> bool:
    """Whether half a vector or more lies whole in the tensor, wherever it holds a tap."""
    geometry, assumptions, buffer = context.geometry, context.assumptions, taps[0].buffer
    widest, index = context.target.vector_bytes, loop.indices[-1]
    differing = varying(loop.body, [index]) - {index}
    if not all(differing.isdisjoint(geometry.offset(op).values()) for op in taps):
        return False
    for op in taps:
        geometry.learn_alignment(op, widest, assumptions)
    # Then a strided window's results fill whole vectors too.
    stride = (geometry.step(taps[0], index) or ZERO).constant or 0
    for value in buffer.shape[-1].values():
        assumptions.learn_divisor(value, widest * (stride & -stride) // buffer.elem.size**2)

    address = Poly.of(geometry.addresses.get(buffer, 0))
    starts = [address + geometry.offset(op).at({index: ZERO}) for op in taps]
    spans = [geometry.packed_bytes(buffer) or ZERO, *(start - start.offset for start in starts)]
    least = max(widest // 2, 2 * buffer.elem.size)
    return all(assumptions.facts.divisor(span) % least == 0 for span in spans)
