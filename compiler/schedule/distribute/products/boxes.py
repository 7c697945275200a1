"""Gives each block of a convolution a box of pixels as its rows, where it would have a run of them.

Each tap of such a block is then a box of the input, which the copy engine loads, padding and all.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.lane.matrices import PANEL_BYTES
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.blocks import tensor_core_operand
from klc.compiler.schedule.distribute.products.nests import ProductNest, product_nest
from klc.compiler.schedule.distribute.products.views import plain_read
from klc.compiler.schedule.extents import powers_of_two
from klc.lang.ir.ops import Forall
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter


def with_rows_in_boxes(nest: ProductNest, context: Scheduling) -> ProductNest:
    """With each axis of its rows split in two, and the outer halves in the batch."""
    box = _box(nest, context) if _reads_windows(nest, context) else None
    if box is None or not context.choose("boxes", nest.loop.span, SWITCH, True):
        return nest
    copier, loop = Rewriter(), nest.loop
    outer = tuple(extent // box.get(axis, 1) for axis, extent in enumerate(loop.extents))
    with copier.like(loop, (*outer, *map(Poly.of, box.values()))) as indices:
        within = dict(zip(box, map(Poly.of, indices[len(outer) :]), strict=True))
        corners = (Poly.of(indices[axis]) * box.get(axis, 1) for axis in range(len(outer)))
        copier.bind(loop.indices, [at + within.get(axis, 0) for axis, at in enumerate(corners)])
        copier.inline(loop.body)
    split = copier.builder.ops[-1]
    assert isinstance(split, Forall)
    boxed = product_nest(split, context.geometry) if len(copier.builder.ops) == 1 else None
    if boxed is None or boxed.columns != nest.columns:
        return nest
    return replace(boxed, rows=tuple(range(len(outer), len(indices))))


def _reads_windows(nest: ProductNest, context: Scheduling) -> bool:
    """Whether the left operand's rows shift with the depth, and have whole panels of channels."""
    [first, *_], assumptions = nest.contractions, context.assumptions
    is_narrow = tensor_core_operand(*first.elems, context.target) is first.left.value.elem
    if not (context.target.has_warpgroups and is_narrow) or not (plain := plain_read(first.left)):
        return False
    load, rows = plain.load, [nest.loop.indices[axis] for axis in nest.rows]
    slopes = [[at.slope(row) for at in load.index if at.mentions(row)] for row in rows]
    shifts = any(
        at.mentions(first.left.depth_index) and any(map(at.mentions, rows)) for at in load.index
    )
    if len(rows) < 2 or not shifts or any(each != [1] for each in slopes):
        return False
    return assumptions.is_multiple(load.buffer.shape[-1], PANEL_BYTES // load.buffer.elem.size)


def _box(nest: ProductNest, context: Scheduling) -> dict[int, int] | None:
    """For the axes of the rows, sides that divide them and make up one block."""
    box, rest = {}, context.policy.gpu_block_side
    for axis in reversed(nest.rows):
        extent, sides = nest.loop.extents[axis], reversed(powers_of_two(2, rest))
        even = (n for n in sides if context.assumptions.bound(extent % n, [0]) is not None)
        if side := next(even, None):
            box[axis], rest = side, rest // side
    return dict(sorted(box.items())) if rest == 1 else None
