"""Which tiles are small enough for each lane to have its own."""

from __future__ import annotations

import math

from klc.compiler.schedule.assumptions import Assumptions
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.ir.ops import Forall
from klc.lang.ir.values import Buffer

_LARGEST_BYTES = 16 * 1024
_LONGEST_OPEN_EXTENT = 8
"""The room that an extent gets if it is not a constant."""


def lane_tile_shape(tile: Buffer, assumptions: Assumptions) -> tuple[int, ...] | None:
    """Constant extents that hold `tile`, if they are small enough for one lane."""
    shape = []
    for extent in tile.shape:
        bound = extent.constant
        if bound is None and (bound := assumptions.bound(extent, [_LONGEST_OPEN_EXTENT])) is None:
            return None
        shape.append(bound)
    return tuple(shape) if math.prod(shape) * tile.elem.size <= _LARGEST_BYTES else None


def tile_too_large(tile: Buffer, loop: Forall) -> Diagnostic:
    return Diagnostic(
        "lane-tile-size",
        f"a lane can hold only tensors of constant shape, up to {_LARGEST_BYTES} bytes",
        (
            Label(tile.span, "this must be held in memory"),
            Label(loop.span, "`simd` or a plane operation gives each iteration one lane"),
        ),
        "drop `simd`, or do this work in a `parallel` body",
    )
