"""Integers as polynomials: subscripts, extents and shapes."""

from __future__ import annotations

import operator
from collections.abc import Callable

from klc.lang.check.model import limits, patterns
from klc.lang.check.model.context import Context, escaped
from klc.lang.check.model.items import Item, PaletteEntry, Scalar, ScalarOperand, is_static
from klc.lang.check.model.wording import described, source_text
from klc.lang.check.operands.conversions import is_float, is_integer, settled
from klc.lang.elements import Elem, int_range
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.values import Value, constant
from klc.lang.signature import EXTENT_LIMIT
from klc.lang.syntax import ast

GREATEST = int_range(Elem.I64)[1]
_EXPANDED_LEVELS = 4
_ON_POLYNOMIALS: dict[Opcode, Callable[[Poly, Poly], Poly]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
}


def integer(cx: Context, item: Item, what: str, at: ast.Node) -> Scalar:
    """`item`, which must be an integer scalar because it is `what`."""
    if isinstance(item, ScalarOperand) and is_integer(item.kind):
        scalar = settled(cx, item, at)
        if isinstance(item, PaletteEntry) and scalar.value.constant is None:
            scalar.value.spelling = source_text(at)
        return scalar
    is_a_float = isinstance(item, ScalarOperand) and is_float(item.kind)
    hint = f"cast it: `i64({source_text(at)})`" if is_a_float else ""
    raise cx.error("type-mismatch", f"{what} is an integer, not {described(item)}", at, hint=hint)


def as_index(cx: Context, value: Value) -> Poly:
    """An integer as an `i64`. A `u64` that is too large stays too large."""
    if value.elem is Elem.U64:
        value = cx.builder.compute(Opcode.MIN, value, constant(Elem.U64, GREATEST))
    return Poly.of(cx.builder.cast(value, Elem.I64))


def index(cx: Context, item: Item, what: str, at: ast.Node) -> Poly:
    """`item` as an `i64`. It must be an integer scalar because it is `what`."""
    return as_index(cx, integer(cx, item, what, at).value)


def unwrapped(cx: Context, value: Value, levels: int = _EXPANDED_LEVELS) -> Poly:
    """What `value` would be if its 32-bit sums and products could not wrap.

    Shapes are compared in this form, so that `x[k : k + 4]` has extent 4 for an `i32` too.
    """
    op = value.definition
    if levels and op and value.elem.size == 4 and op.opcode in _ON_POLYNOMIALS:
        a, b = (unwrapped(cx, arg, levels - 1) for arg in op.args)
        return _ON_POLYNOMIALS[op.opcode](a, b)
    return as_index(cx, value)


def exact_index(cx: Context, value: Value, at: ast.Node) -> Poly:
    """`unwrapped(value)`, with a check that nothing did wrap."""
    poly = unwrapped(cx, value)
    if poly != (actual := as_index(cx, value)):
        message = f"`{escaped(source_text(at))}` overflows `{value.elem}`"
        cx.check(cx.builder.relate(Opcode.EQ, poly, actual), message, at)
    return poly


def require_extent(cx: Context, extent: Poly, at: ast.Node) -> None:
    """Checks at run time, if need be, that `extent` is neither negative nor absurd."""
    facts = cx.builder.facts
    if not (facts.nonnegative(extent) and facts.cannot_wrap(extent)):
        is_valid = cx.builder.relate(Opcode.IN_RANGE, extent, EXTENT_LIMIT)
        cx.check(is_valid, "a tensor cannot have the extent {}", at, extent)


def extent(cx: Context, item: Item, at: ast.Node) -> Poly:
    """The length of an axis of a new tensor."""
    scalar = integer(cx, item, "an extent", at)
    poly = exact_index(cx, scalar.value, at)
    if is_static(scalar) and cx.judges_sizes and poly.constant not in range(EXTENT_LIMIT):
        raise cx.error(
            "bad-extent",
            f"a tensor cannot have the extent {poly}",
            at,
            hint="an extent is at least 0 and below 2 ** 48; write it out, as in `N // 32`",
        )
    require_extent(cx, poly, at)
    return poly


def shape(cx: Context, item: Item, at: ast.Node) -> Index:
    """The shape that one extent, or a tuple of them, gives."""
    parts = item if isinstance(item, tuple) else (item,)
    nodes = patterns.item_nodes(at, len(item)) if isinstance(item, tuple) else (at,)
    extents = tuple(extent(cx, part, node) for part, node in zip(parts, nodes, strict=True))
    require_shape(cx, extents, at)
    return extents


def require_shape(cx: Context, extents: Index, at: ast.Node) -> None:
    """Refuses a shape with too many axes or elements."""
    if len(extents) > limits.RANK:
        message = f"a tensor has at most {limits.RANK} axes, and this has {len(extents)}"
        raise cx.error("program-limit", message, at, hint="merge some of the axes")
    if (product(extents).constant or 0) > GREATEST:
        raise cx.error("bad-extent", "this shape has too many elements to count in an `i64`", at)


def of_extent(cx: Context, poly: Poly) -> Scalar:
    """An extent as the program sees it. A constant one is known at compile time."""
    return Scalar(cx.builder.index(poly), is_static=poly.constant is not None)
