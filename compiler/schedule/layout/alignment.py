"""Fits a GPU thread's vectors to rows that may not be aligned: narrower, peeled or interleaved."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from klc.compiler.abi.targets import WARP
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.layout.layouts import Peel
from klc.compiler.schedule.layout.windows import windowed_tensors
from klc.compiler.schedule.loops import combines, is_ordered, tiles_in
from klc.compiler.schedule.ops import Grid, LaneLoop
from klc.compiler.schedule.widths import (
    adjacent_accesses,
    legal_widths,
    preferred_width,
    record_accesses,
    row_accesses,
    typical_length,
)
from klc.lang.ir.ops import Accessor, Atomic, For
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import contains, defined_in, find
from klc.lang.ir.values import Buffer

_Order = Literal["blocked", "peeled", "interleaved"]


@dataclass(frozen=True)
class Vectors:
    """The shape of each thread's share of a row."""

    width: int
    neighbours: int
    """Iterations in a row that one thread takes: more than `width` if `simd` is too wide."""
    is_interleaved: bool = False
    peel: Peel | None = None
    windowed: tuple[Buffer, ...] = ()


def choose_vectors(
    loops: list[LaneLoop], held: list[Buffer], grid: Grid, context: Scheduling
) -> Vectors:
    """For loops over one extent, which may keep the tiles `held` in registers."""
    first, is_in_order = loops[0], any(map(is_ordered, loops))
    widths = min((legal_widths(loop, context) for loop in loops), key=len)
    width = min(max(preferred_width(loop, context) for loop in loops), widths[-1])
    for access in (access for loop in loops for access in row_accesses(loop, context)):
        context.geometry.learn_alignment(access, context.target.vector_bytes, context.assumptions)
    by_address = not any(map(combines, find(grid.body, LaneLoop)))
    if (
        by_address
        and first.simd is None
        and (vectors := _for_windows(loops, widths, width, grid, context))
    ):
        return vectors
    starts = _row_starts(loops, held, first.simd or width, context)
    records = [access for loop in loops for access in record_accesses(loop, context)]
    if first.simd is not None:
        width = context.choose("width", first.span, widths, width)
        return Vectors(width, width if is_in_order else first.simd)

    if not is_in_order and any(_updates_a_row(loop, context) for loop in loops):
        # Each atomic is one instruction, which is cheapest if a warp's fall in one line.
        return _chosen(loops, widths, width, "interleaved", None, context)
    if not is_in_order and (typical := typical_length(first, grid, context)):
        width = min(width, max(typical // (2 * WARP), 1))

    tiles = tiles_in(grid.body)
    in_memory = [(access, start) for access, start in starts if access.buffer not in tiles]
    if not in_memory or is_in_order:
        # Strided accesses coalesce best when neighbouring threads take neighbouring iterations.
        order: _Order = "blocked" if starts or records else "interleaved"
        return _chosen(loops, widths, width, order, None, context)

    aligned = [_aligned_lanes(*each, loops, width, by_address, context) for each in in_memory]
    lanes, widest = min(aligned), context.target.vector_bytes
    access, start = in_memory[aligned.index(lanes)]
    size = access.buffer.elem.size
    # Peeling needs a start that every loop can compute.
    may_peel = len(first.extents) == 1 and defined_in(grid.body).isdisjoint(start.values())
    peel = Peel(start, size) if may_peel else None
    if lanes == width or (lanes * size >= widest // 2 and lanes > 1):
        return _chosen(loops, widths, lanes, "blocked", peel, context)
    if held and context.assumptions.at_most(first.extents[-1], context.policy.narrow_row):
        # The last of a few wide vectors is mostly idle lanes, and costs as much as the others.
        return _chosen(loops, widths, max(lanes, 1), "blocked", peel, context)
    long = context.policy.peeled_vectors * width
    pays = (
        may_peel and width * size == widest and context.assumptions.exceeds(first.extents[0], long)
    )
    return _chosen(loops, widths, width, "peeled" if pays else "interleaved", peel, context)


def _for_windows(
    loops: list[LaneLoop], widths: list[int], width: int, grid: Grid, context: Scheduling
) -> Vectors | None:
    """Blocked vectors, if the loops read windows and all that else they access is aligned."""
    windowed = [buffer for loop in loops for buffer in windowed_tensors(loop, grid, context)]
    if not windowed or width == 1:
        return None
    whole = context.target.vector_bytes // min(buffer.elem.size for buffer in windowed)
    if not any(contains(loop.body, For) for loop in loops):
        width = min(max(width, whole), widths[-1])
    starts = _row_starts(loops, [*windowed, *tiles_in(grid.body)], width, context)
    lanes = min(
        (_aligned_lanes(*each, loops, width, True, context) for each in starts), default=width
    )
    # Half a vector for each store costs less than a load for each tap.
    pays = lanes > 1 and 2 * lanes >= min(width, whole)
    if not context.choose("windows", loops[0].span, SWITCH, pays):
        return None
    width = context.choose("width", loops[0].span, widths, max(lanes, min(width, whole)))
    return Vectors(width, width, windowed=tuple(dict.fromkeys(windowed)))


def _chosen(
    loops: list[LaneLoop],
    widths: list[int],
    width: int,
    order: _Order,
    peel: Peel | None,
    context: Scheduling,
) -> Vectors:
    """What the chooser makes of the defaults `width` and `order`."""
    span, width = loops[0].span, context.choose("width", loops[0].span, widths, width)
    if width == 1 or any(map(is_ordered, loops)):
        return Vectors(width, width)
    legal: list[_Order] = ["blocked", "interleaved"]
    if peel is not None:
        legal.append("peeled")
    order = context.choose("order", span, legal, order)
    return Vectors(width, width, order == "interleaved", peel if order == "peeled" else None)


def _updates_a_row(loop: LaneLoop, context: Scheduling) -> bool:
    return any(context.geometry.is_adjacent(op, loop.indices[-1]) for op in find(loop.body, Atomic))


def _row_starts(
    loops: list[LaneLoop], held: list[Buffer], width: int, context: Scheduling
) -> list[tuple[Accessor, Poly]]:
    """Each wide access to memory, with the offset where its row starts. Learns their alignment."""
    geometry, assumptions, starts = context.geometry, context.assumptions, []
    for loop in loops:
        for access in adjacent_accesses(loop, context):
            geometry.learn_alignment(access, context.target.vector_bytes, assumptions)
            if access.buffer not in held:
                starts.append((access, geometry.offset(access).at({loop.indices[-1]: ZERO})))
    for value in loops[0].extents[-1].values():
        assumptions.learn_divisor(value, width)
    return starts


def _aligned_lanes(
    access: Accessor,
    start: Poly,
    loops: list[LaneLoop],
    width: int,
    by_address: bool,
    context: Scheduling,
) -> int:
    """The widest vector, up to `width`, that is aligned wherever the row of `access` starts."""
    geometry, widest, size = context.geometry, context.target.vector_bytes, access.buffer.elem.size
    if by_address and access.buffer in geometry.addresses:
        start += Poly.of(geometry.addresses[access.buffer])
    if all(geometry.step(access, loop.indices[-1]) != size for loop in loops):
        start += size  # It runs backward.
    divisor = math.gcd(context.assumptions.facts.divisor(start), widest)
    return width if divisor >= min(widest, width * size) else divisor // size
