"""Finds the tiles of a CPU's group that a product can use as they are, with no copy.

On a GPU the same copies cost nothing, as they go from register to register.
"""

from __future__ import annotations

from klc.compiler.schedule.distribute.products.nests import ProductNest
from klc.compiler.schedule.distribute.products.totals import Seed, epilogue
from klc.compiler.schedule.distribute.products.views import OperandView
from klc.compiler.schedule.loops import index_facts, tiles_in
from klc.lang.analysis.effects import effects
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import For, Forall, Load, Store, While
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import defined_in, find, walk
from klc.lang.ir.values import Buffer, Value


def tile_of_totals(
    nest: ProductNest, totals: Buffer, seed: Seed | None, group: Forall
) -> Buffer | None:
    """One that can stand for `totals`, because the epilogue would only copy them to it."""
    loop, [contraction] = epilogue({nest: totals}, seed), nest.contractions
    match loop.body:
        case [Load(result=total, index=index) as load, Store(buffer=tile) as store] if (
            load.buffer is totals
            and store.value is total
            and store.index == index == tuple(map(Poly.of, loop.indices))
            and not store.access.bounds
            and _can_stand_for(tile, totals, group)
            and tile not in effects(contraction.loop.body).reads
            and _is_read_only_within(tile, nest, group)
        ):
            return tile
    return None


def tile_of_left(view: OperandView, left: Buffer, group: Forall) -> Buffer | None:
    """One that can stand for `left`, which would be filled with a copy of it."""
    builder, index = Builder(), (Poly.of(Value(Elem.I64)), Poly.of(Value(Elem.I64)))
    element = view.element(builder, (), *index)
    match builder.ops:
        case [Load(buffer=tile) as load] if (
            view.is_depth_last
            and load.result is element
            and load.index == index
            and not load.access.bounds
            and _can_stand_for(tile, left, group)
        ):
            return tile
    return None


def _can_stand_for(tile: Buffer, other: Buffer, group: Forall) -> bool:
    return tile in tiles_in(group.body) and (tile.elem, tile.shape) == (other.elem, other.shape)


def _is_read_only_within(tile: Buffer, nest: ProductNest, group: Forall) -> bool:
    """A product writes whole patches, so it spoils what lies past its rows and columns."""
    extents, facts = nest.shape[:2], index_facts((group,))
    varying = {
        value
        for loop in walk(group.body)
        if isinstance(loop, For | While) and tile not in tiles_in((loop,))
        for value in defined_in((loop,))
    }
    return all(varying.isdisjoint(extent.values()) for extent in extents) and all(
        extent == side or facts.at_most(subscript + 1, extent)
        for load in find(group.body, Load)
        if load.buffer is tile
        for subscript, extent, side in zip(load.index, extents, tile.shape, strict=True)
    )
