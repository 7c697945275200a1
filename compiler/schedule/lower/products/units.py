"""The multiplier for each unit of a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.lower.products.fma import ThreadMultiplier
from klc.compiler.schedule.lower.products.mma import WarpMultiplier
from klc.compiler.schedule.lower.products.multiplier import Multiplier
from klc.compiler.schedule.lower.products.wgmma import PromotingMultiplier, WarpgroupMultiplier
from klc.compiler.schedule.lower.vectorise import GroupScope
from klc.compiler.schedule.ops import ProductUnit, TileProduct
from klc.lang.ir.poly import Poly


def multiplier_for(
    scope: GroupScope, products: Sequence[TileProduct], layout: LoopLayout, thread: Poly
) -> Multiplier:
    kinds: dict[ProductUnit, type[Multiplier]] = {
        "fma": ThreadMultiplier,
        "mma": WarpMultiplier,
        "wgmma": WarpgroupMultiplier,
    }
    kind = PromotingMultiplier if products[0].promotes else kinds[products[0].unit]
    return kind(scope, products, layout, thread)
