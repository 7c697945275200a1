"""What products by multiply-adds share on every target."""

from __future__ import annotations

from klc.compiler.schedule.ops import TileProduct
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Value


def multiply_add(builder: Builder, left: Value, right: Value, total: Value) -> Value:
    if total.elem.is_float:
        return builder.compute(Opcode.FMA, left, right, total)
    return builder.compute(Opcode.ADD, builder.compute(Opcode.MUL, left, right), total)


def operand_index(op: TileProduct, side: int, position: Poly, depth: Poly) -> tuple[Poly, Poly]:
    """Into the left tile for `side` 0, and the right for 1. `position` is a row or a column."""
    return (position, depth) if op.depth_axes[side] else (depth, position)
