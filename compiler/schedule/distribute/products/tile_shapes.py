"""Chooses the unit and the tiles for the products in one group's body.

Each product is a single block of totals. On a GPU all share the group's warps, and each warp takes
whole rows, so that what follows a product along a row needs no other warp.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from klc.compiler.abi.targets import WARP, WARPGROUP
from klc.compiler.lane.matrices import DEPTH_BYTES, FRAGMENT_ROWS, PANEL_BYTES
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.blocks import (
    Blocking,
    cpu_patch,
    tensor_core_operand,
)
from klc.compiler.schedule.distribute.products.nests import ProductNest
from klc.compiler.schedule.extents import powers_of_two
from klc.compiler.schedule.ops import ProductUnit, padded_bound, side_bound
from klc.lang.source import Span

_WARPGROUP_ROWS = FRAGMENT_ROWS * WARPGROUP // WARP


def first_blocking(nest: ProductNest, context: Scheduling) -> Blocking | None:
    """With the whole depth if that is modest. None if the totals are too large for one block."""
    rows, columns = (side_bound(extent, context.assumptions) for extent in nest.shape[:2])
    depth = padded_bound(nest.shape[2], context.assumptions)
    if rows is None or columns is None:
        return None
    [contraction] = nest.contractions
    narrow = tensor_core_operand(*contraction.elems, context.target)
    operand = narrow or contraction.update.operator.elems[0]
    depth = max(depth or PANEL_BYTES // operand.size, DEPTH_BYTES // operand.size)
    blocking = Blocking("mma" if narrow else "fma", operand, rows, columns, depth, (0, 0))
    return blocking if context.target.is_gpu else _for_cpu(blocking, nest, context)


def _for_cpu(blocking: Blocking, nest: ProductNest, context: Scheduling) -> Blocking:
    height, width = cpu_patch(blocking.operand, context)
    rows, columns, depth = (context.assumptions.facts.interval(n)[1] for n in nest.shape)
    # A lower patch may cover the rows with less to spare.
    height = min(range(height, height // 2, -1), key=lambda each: -rows % each)
    rows, columns = max(rows + -rows % height, height), max(columns + -columns % width, width)
    depth = max(min(depth, context.policy.cpu_depth_bytes // blocking.operand.size), 1)
    return replace(blocking, rows=rows, columns=columns, depth=depth, patch=(height, width))


def fitted_to_gpu(
    blockings: list[Blocking],
    shared_bytes: Callable[[list[Blocking]], int],
    waits_safely: bool,
    span: Span,
    context: Scheduling,
) -> list[Blocking] | None:
    """Shallow enough for shared memory, and with units and patches. None if that cannot be.

    `waits_safely` is false if a thread could fail while its warpgroup waits for it.
    """
    target, policy = context.target, context.policy
    while shared_bytes(blockings) > target.dynamic_shared_bytes - policy.product_spare_bytes:
        deep = [each for each in blockings if each.depth * each.operand.size > DEPTH_BYTES]
        if not deep:
            return None
        largest = max(deep, key=_operand_bytes)
        halved = replace(largest, depth=largest.depth // 2)
        blockings = [halved if each == largest else each for each in blockings]

    rows = {each.rows for each in blockings}
    units: list[ProductUnit] = ["mma"]
    fits_warpgroups = rows in ({_WARPGROUP_ROWS}, {2 * _WARPGROUP_ROWS})
    fits_warpgroups &= all(map(_fills_panels, blockings))
    if target.has_warpgroups and waits_safely and fits_warpgroups:
        units.append("wgmma")
    if context.choose("unit", span, units, units[-1]) == "wgmma":
        return [
            replace(each, unit="wgmma", patch=(_WARPGROUP_ROWS, each.columns)) for each in blockings
        ]
    most = min(min(rows) // FRAGMENT_ROWS, policy.block_threads // WARP)
    totals = max(each.rows * each.columns * max(each.operand.size, 4) for each in blockings)
    legal = [n for n in powers_of_two(1, most) if totals <= n * WARP * policy.total_bytes]
    if not legal:
        return None
    # A warp with more rows reads the right operand less often.
    columns = sum(each.columns for each in set(blockings)) * max(blockings[0].operand.size // 2, 1)
    is_narrow = most == policy.block_threads // WARP and columns <= policy.narrow_tile
    warps = context.choose("warps", span, legal, max(most // 2 if is_narrow else most, legal[0]))
    return [replace(each, patch=(each.rows // warps, each.columns)) for each in blockings]


def _operand_bytes(blocking: Blocking) -> int:
    return (blocking.rows + blocking.columns) * blocking.depth * blocking.operand.size


def _fills_panels(blocking: Blocking) -> bool:
    shortest = min(blocking.columns, blocking.depth) * blocking.operand.size
    return blocking.unit == "mma" and blocking.operand.size < 8 and shortest >= PANEL_BYTES
