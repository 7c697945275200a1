"""Measures tiles whose shape follows data, so that their scratch follows what a call really has.

Otherwise each gets room for the largest that it could be, and the scores of one sequence among
many take the square of all their lengths together.
"""

from __future__ import annotations

from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.slices import backward_slice
from klc.compiler.schedule.loops import tiles_in
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Accumulate, Forall, Opcode
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.values import Buffer, Value, constant


def measure_tiles(builder: Builder, loop: Forall, context: Scheduling) -> Value | None:
    """Writes a loop that finds the longest of the extents that the call alone does not give."""
    assumptions, slots = context.assumptions, context.assumptions.guards.inputs
    tiles = [tile for tile in tiles_in(loop.body) if len(tile.shape) > 1]

    def uneven(tile: Buffer) -> list[Poly]:
        return [extent for extent in tile.shape if any(v not in slots for v in extent.values())]

    unbounded = [t for t in tiles if any(map(assumptions.follows_data, uneven(t)))]
    extents = list(dict.fromkeys(extent for tile in tiles for extent in uneven(tile)))
    if not unbounded or (finder := backward_slice(loop, extents)) is None:
        return None
    largest = sum(map(Poly.of, context.kernel.dimensions), ZERO)

    def worst_size(tile: Buffer) -> Poly:
        return product(largest if n in uneven(tile) else n for n in tile.shape) * tile.elem.size

    limit = context.policy.unmeasured_bytes
    is_huge = any(assumptions.exceeds(worst_size(tile), limit) for tile in unbounded)
    if not context.choose("measure_tiles", loop.span, SWITCH, is_huge, regroups=False):
        return None

    longest, copier = builder.declare(constant(Elem.I64, 0), "longest"), Rewriter(builder)
    with builder.forall(loop.extents, loop.span, label=loop.label) as indices:
        copier.bind(loop.indices, indices)
        for extent in copier.evaluate(finder, tuple(extents)):
            terms = (builder.index(extent),)
            builder.emit(Accumulate(builtin(Opcode.MAX, Elem.I64), (longest,), terms, loop.span))
    return builder.get(longest)
