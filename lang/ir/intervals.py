"""Constant bounds of an integer value, from the operations that made it."""

from __future__ import annotations

from functools import lru_cache

from klc.lang.elements import Elem, int_range
from klc.lang.ir.ops import Opcode
from klc.lang.ir.values import Dimension, Value
from klc.lang.signature import EXTENT_LIMIT

Interval = tuple[int, int]
"""The least and the greatest value."""

_DEPTH = 6


def interval_product(left: Interval, right: Interval) -> Interval:
    corners = [a * b for a in left for b in right]
    return min(corners), max(corners)


@lru_cache(maxsize=1024)
def interval_of(value: Value, depth: int = _DEPTH) -> Interval:
    """Bounds of an integer or `bool` that hold wherever it is visible."""
    if value.constant is not None:
        return int(value.constant), int(value.constant)
    if isinstance(value, Dimension):
        return 0, EXTENT_LIMIT
    least, greatest = (0, 1) if value.elem is Elem.BOOL else int_range(value.elem)
    op = value.definition
    if op is not None and depth and not any(arg.elem.is_float for arg in op.args):
        exact = unwrapped_interval(op.opcode, [interval_of(arg, depth - 1) for arg in op.args])
        if exact and least <= exact[0] and exact[1] <= greatest and value.elem is not Elem.BOOL:
            return exact
    return least, greatest


def unwrapped_interval(opcode: Opcode, args: list[Interval]) -> Interval | None:
    """Bounds of the result if no type limited it."""
    match opcode, args:
        case Opcode.CAST, [source]:
            return source
        case Opcode.ADD, [(a, b), (c, d)]:
            return a + c, b + d
        case Opcode.SUB, [(a, b), (c, d)]:
            return a - d, b - c
        case Opcode.MUL, [left, right]:
            return interval_product(left, right)
        case Opcode.MIN, [(a, b), (c, d)]:
            return min(a, c), min(b, d)
        case Opcode.MAX, [(a, b), (c, d)]:
            return max(a, c), max(b, d)
        case Opcode.ABS, [(a, b)]:
            return max(a, -b, 0), max(-a, b)
        case Opcode.SELECT, [_, (a, b), (c, d)]:
            return min(a, c), max(b, d)
        case Opcode.AND, [(a, b), (c, d)] if a >= 0 or c >= 0:
            return 0, min(high for low, high in args if low >= 0)
        case Opcode.MOD, [_, (c, d)] if c >= 0:
            return 0, max(d - 1, 0)
        case Opcode.FLOORDIV, [(a, b), (c, d)] if c == d > 0:
            return a // c, b // c
        case Opcode.SHR, [(a, b), (c, d)] if 0 <= c == d < 64:
            return a >> c, b >> c
        case Opcode.POPCOUNT | Opcode.CLZ | Opcode.CTZ, _:
            return 0, 64
    return None
