"""`concat`, `roll`, `flip` and `eye`: lazy tensors whose elements are found by their position."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from klc.lang.check.builtins.shapes import axis_number, axis_numbers, plain_tensor
from klc.lang.check.model import patterns
from klc.lang.check.model.builtin import Invocation, builtin
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    Edge,
    Item,
    Palette,
    PaletteEntry,
    Scalar,
    ScalarOperand,
    Tensor,
    View,
)
from klc.lang.check.model.wording import described, shape_text, source_text
from klc.lang.check.operands import integers, joins, tensors, views
from klc.lang.check.walk import expressions
from klc.lang.elements import Elem
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.phrases import counted
from klc.lang.syntax import ast


@builtin("parts, axis?", concat="A tuple of tensors, joined along the first axis, or `axis`.")
def _concat(cx: Context, call: Invocation) -> Item:
    item, at = expressions.value(cx, call["parts"]), call.node
    parts = [part for part in item if isinstance(part, Tensor)] if isinstance(item, tuple) else []
    if not parts or tuple(parts) != item:
        message = f"`concat` takes a tuple of tensors, not {described(item)}"
        hint = "write `concat((a, b))`, with a scalar in square brackets"
        raise cx.error("type-mismatch", message, call["parts"], hint=hint)
    first, nodes = parts[0].shape, patterns.item_nodes(call["parts"], len(parts))
    axis = axis_number(cx, call, len(first), default=0)
    for part, node in zip(parts, nodes, strict=True):
        others = [_without(shape, axis) for shape in (first, part.shape)]
        if len(part.shape) != len(first) or not all(map(cx.builder.facts.equal, *others)):
            message = f"the parts of `concat` may differ only along axis {axis}"
            also = [(nodes[0], shape_text(first))]
            raise cx.error("shape-mismatch", message, node, shape_text(part.shape), also=also)
    shape = *first[:axis], _length(parts, axis), *first[axis + 1 :]
    integers.require_extent(cx, shape[axis], at)
    return tensors.tabulate(cx, shape, lambda index: _joined(cx, parts, axis, index, at), at)


def _without(shape: Index, axis: int) -> Index:
    return shape[:axis] + shape[axis + 1 :]


def _length(parts: Sequence[Tensor], axis: int) -> Poly:
    return sum((part.shape[axis] for part in parts), ZERO)


def _joined(
    cx: Context, parts: Sequence[Tensor], axis: int, index: Index, at: ast.Node
) -> ScalarOperand:
    """An element of the concatenation, found by bisection."""
    if len(parts) == 1:
        return views.read(cx, parts[0], index, at)
    early, late = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    boundary = _length(early, axis)
    beyond = *index[:axis], index[axis] - boundary, *index[axis + 1 :]
    sides = (
        lambda: _joined(cx, early, axis, index, at),
        lambda: _joined(cx, late, axis, beyond, at),
    )
    is_early = Scalar(cx.builder.relate(Opcode.LT, index[axis], boundary))
    result = joins.either(cx, is_early, sides, (at, at), at)
    assert isinstance(result, ScalarOperand)
    return result


@builtin("x, axis?", flip="A view of `x`, reversed along every axis, or along `axis`.")
def _flip(cx: Context, call: Invocation) -> Item:
    source, node = plain_tensor(cx, call), call.get("axis")
    shape = source.shape
    axes = axis_numbers(cx, node, len(shape)) if node else range(len(shape))

    def locate(index: Index) -> Index:
        return tuple(shape[k] - 1 - i if k in axes else i for k, i in enumerate(index))

    return replace(views.viewed(source, shape, locate), name=source_text(call.node))


@builtin(
    "x, shift, axis?",
    roll="`x` moved forward by `shift`, cyclically, along `axis` or in row-major order.",
)
def _roll(cx: Context, call: Invocation) -> Item:
    source, node = plain_tensor(cx, call), call.get("axis")
    moved = source if node else views.reshaped(cx, source, (product(source.shape),))
    axes = axis_numbers(cx, node, len(source.shape)) if node else [0]
    item = expressions.value(cx, call["shift"])
    amounts = item if isinstance(item, tuple) else (item,) * len(axes)
    if len(amounts) != len(axes):
        message = f"`roll` has {len(amounts)} shifts for {counted(len(axes), 'axis', 'axes')}"
        hint = "name an axis for each: `roll(x, (1, -1), axis = (0, 1))`"
        raise cx.error("bad-axis", message, call["shift"], hint=hint)
    shifts = {
        axis: _shift(cx, amount, moved.shape[axis], call["shift"])
        for axis, amount in zip(axes, amounts, strict=True)
    }

    def locate(index: Index) -> Index:
        return tuple(i - shifts.get(k, ZERO) for k, i in enumerate(index))

    origin = View(replace(moved, edge=Edge("wrapped")), locate, tuple(shifts))
    rolled = replace(moved, name=source_text(call.node), origin=origin, is_writable=False)
    return views.reshaped(cx, rolled, source.shape)


def _shift(cx: Context, amount: Item, extent: Poly, at: ast.Node) -> Poly:
    """Less than a turn, so that no element needs a division. A constant is left as it is."""
    steps = integers.index(cx, amount, "a shift", at)
    if steps.constant is not None and abs(steps.constant) < 1 << 32:
        return steps
    return Poly.of(cx.builder.relate(Opcode.MOD, steps, extent))


@builtin("n, m?, k?", eye="The `n` by `m` matrix with 1.0 on diagonal number `k`, and else 0.0.")
def _eye(cx: Context, call: Invocation) -> Item:
    sizes = [call[name] for name in ("n", "m") if name in call.arguments]
    extents = [integers.extent(cx, expressions.value(cx, node), node) for node in sizes]
    offset, palette = ZERO, Palette([Fraction(0), Fraction(1)])
    if node := call.get("k"):
        offset = integers.index(cx, expressions.value(cx, node), "a diagonal", node)

    def element(index: Index) -> ScalarOperand:
        is_on = cx.builder.relate(Opcode.EQ, index[1] - index[0], offset)
        return PaletteEntry(cx.builder.cast(is_on, Elem.I32), palette)

    return tensors.tabulate(cx, (extents[0], extents[-1]), element, call.node)
