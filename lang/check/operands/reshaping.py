"""The shape that `reshape` is given: its -1, and the proof or the check that the sizes match."""

from __future__ import annotations

from klc.lang.check.model import patterns
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Item, Scalar, Untyped
from klc.lang.check.model.wording import extent_text, shape_text
from klc.lang.check.operands import integers
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.values import Dimension, Value, constant
from klc.lang.syntax import ast


def new_shape(cx: Context, old: Index, item: Item, node: ast.Node, at: ast.Node) -> Index:
    """The shape that `item` asks for, which holds as many elements as `old`."""
    parts = item if isinstance(item, tuple) else (item,)
    nodes = patterns.item_nodes(node, len(parts)) if isinstance(item, tuple) else (node,)
    open_axes = [axis for axis, part in enumerate(parts) if _is_minus_one(part)]
    if len(open_axes) > 1:
        message = "only one extent can be -1, which stands for whatever is left"
        raise cx.error("bad-extent", message, nodes[open_axes[1]])
    pairs = zip(parts, nodes, strict=True)
    extents = [integers.extent(cx, *pair) for pair in pairs if not _is_minus_one(pair[0])]
    for axis in open_axes:
        extents.insert(axis, _left_over(cx, product(old), product(extents)))
    shape = tuple(extents)
    integers.require_shape(cx, shape, node)
    _require_same_size(cx, old, shape, bool(open_axes), at)
    return shape


def _is_minus_one(item: Item) -> bool:
    if isinstance(item, Scalar):
        return item.is_static and item.kind.is_int and item.value.constant == -1
    return isinstance(item, Untyped) and isinstance(item.number, int) and item.number == -1


def _left_over(cx: Context, size: Poly, taken: Poly) -> Poly:
    for total in size, _as_required(cx, size):
        whole, rest = total.divide(taken)
        if rest == 0:
            return whole
    return Poly.of(cx.builder.relate(Opcode.FLOORDIV, size, taken))


def _as_required(cx: Context, poly: Poly) -> Poly:
    """With each dimension that is known to equal a polynomial in others replaced by that."""
    zeros = list(cx.builder.facts.zeros)
    while zeros:
        zero = zeros.pop()
        for value in zero.values():
            if isinstance(value, Dimension) and (slope := zero.slope(value)) in (1, -1):
                solution: dict[Value, Poly] = {value: Poly.of(value) - zero * slope}
                poly, zeros = poly.at(solution), [each.at(solution) for each in zeros]
                break
    return poly


def _require_same_size(
    cx: Context, old: Index, new: Index, is_inferred: bool, at: ast.Node
) -> None:
    builder, sizes = cx.builder, (product(old), product(new))
    if builder.facts.equal(*sizes):
        return
    gap = _as_required(cx, sizes[0] - sizes[1])
    is_declared = not is_inferred and all(isinstance(each, Dimension) for each in gap.values())
    if gap != 0 and (is_declared or gap.constant is not None):
        raise cx.error(
            "shape-mismatch",
            f"{shape_text(old)} has `{extent_text(sizes[0])}` elements, "
            f"and {shape_text(new)} has `{extent_text(sizes[1])}`",
            at,
            hint="they must be known to be equal: say so in the signature, or with `requires`",
        )
    # Even sizes that are required to be equal may be so only once they have wrapped.
    fit = [_is_countable(builder, shape) for shape in (old, new)]
    message = f"`reshape` cannot make {{}} elements into the shape [{', '.join(['{}'] * len(new))}]"
    cx.check(builder.all_of(*fit, builder.relate(Opcode.EQ, *sizes)), message, at, sizes[0], *new)


def _is_countable(builder: Builder, shape: Index) -> Value:
    """Whether an `i64` can count its elements. They are counted in `f64`, which cannot wrap."""
    count = constant(Elem.F64, 1)
    for extent in shape:
        count = builder.compute(Opcode.MUL, count, builder.cast(builder.index(extent), Elem.F64))
    return builder.compute(Opcode.LT, count, constant(Elem.F64, 1 << 62))
