"""Makes a block's two warpgroups start their products in turn.

Left alone they keep in step, so that both want the tensor cores at once, and then both leave them
idle. In turn, one multiplies while the other works on its totals.
"""

from __future__ import annotations

from klc.compiler.lane.engine import Baton
from klc.compiler.lane.matrices import AwaitProducts, StartProduct
from klc.lang.ir.ops import Block, Op
from klc.lang.ir.traverse import blocks, with_blocks
from klc.lang.ir.values import Value


def with_baton(block: Block, warpgroup: Value) -> Block:
    """`block` with the baton held from each first start of a product to the next wait for one."""
    ops: list[Op] = []
    is_held = False
    for op in block:
        if isinstance(op, AwaitProducts if is_held else StartProduct):
            ops.append(Baton("pass" if is_held else "take", warpgroup))
            is_held = not is_held
        ops.append(with_blocks(op, [with_baton(each, warpgroup) for each in blocks(op)]))
    assert not is_held, "a product is awaited in the block that starts it"
    return tuple(ops)
