"""`[1, 2, 3]` and `[x[j] * j for j in N]`."""

from __future__ import annotations

from collections.abc import Sequence

from klc.lang.check.model import patterns
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    Exact,
    Item,
    Operand,
    Palette,
    Scalar,
    ScalarOperand,
    Tensor,
    Untyped,
    Variable,
    leaves,
    shape_of,
)
from klc.lang.check.model.wording import shape_text, source_text
from klc.lang.check.operands import conversions, integers, joins, tensors
from klc.lang.check.walk import domains, expressions
from klc.lang.elements import Elem, Number
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Role
from klc.lang.syntax import ast


def literal(cx: Context, node: ast.List) -> Operand:
    """The tensor that a list gives: untyped constants, a constant table, or else a lazy tensor."""
    parts = expressions.operands(cx, node.items)
    inner = shape_of(parts[0]) if parts else ()
    for part, part_node in zip(parts, node.items, strict=True):
        own = shape_of(part)
        if not tensors.same_shape(cx, own, inner):
            raise cx.error(
                "shape-mismatch",
                "the items of a list differ in shape",
                part_node,
                shape_text(own),
                also=[(node.items[0], shape_text(inner))],
            )
    shape = Poly.of(len(parts)), *inner
    integers.require_shape(cx, shape, node)
    rows = [_untyped_numbers(part) for part in parts]
    if all(row is not None for row in rows):
        palette = Palette(number for row in rows for number in row or ())
        return Tensor(source_text(node), shape, Elem.I64, None, palette)
    elem = conversions.common(cx, [part.kind for part in parts], node)
    if not inner:
        pairs = zip(parts, node.items, strict=True)
        parts = [tensors.retyped(cx, part, elem, at) for part, at in pairs]
    contents = [_typed_numbers(part, elem) for part in parts]
    if all(row is not None for row in contents):
        numbers = tuple(number for row in contents for number in row or ())
        table = Buffer(source_text(node), elem, shape, Role.TABLE, cx.site(node), contents=numbers)
        return tensors.over(cx, table, is_writable=False)
    return tensors.tabulate(cx, shape, lambda index: _stacked(cx, parts, 0, index, node), node)


def _untyped_numbers(part: Operand) -> Sequence[Exact] | None:
    if isinstance(part, Tensor) and part.origin is None and part.palette:
        return part.palette.numbers
    return [part.number] if isinstance(part, Untyped) else None


def _typed_numbers(part: Operand, elem: Elem) -> Sequence[Number] | None:
    match part:
        case Tensor(origin=Buffer(role=Role.TABLE) as table) if table.elem is elem:
            return table.contents
        case Scalar(value) if value.constant is not None:
            return [value.constant]
    return None


def _stacked(
    cx: Context, parts: Sequence[Operand], first: int, index: Index, at: ast.Node
) -> ScalarOperand:
    """An element of the list whose items from `first` on are `parts`, found by bisection."""
    if len(parts) == 1:
        return tensors.element(cx, parts[0], index[1:], at)
    half = len(parts) // 2
    is_early = Scalar(cx.builder.relate(Opcode.LT, index[0], first + half))
    sides = (
        lambda: _stacked(cx, parts[:half], first, index, at),
        lambda: _stacked(cx, parts[half:], first + half, index, at),
    )
    result = joins.either(cx, is_early, sides, (at, at), at)
    assert isinstance(result, ScalarOperand)
    return result


def comprehension(cx: Context, node: ast.Comprehension) -> Item:
    """The lazy tensor that a comprehension gives, or the tuple of them."""
    axes = domains.of_comprehension(cx, node.domain)
    parts = patterns.per_axis(cx, node.pattern, len(axes), node.domain)
    shape = tuple(axis.count for axis in axes)
    integers.require_shape(cx, shape, node)
    # Variables are read here, so that the tensor keeps its value when they change.
    for used in ast.walk(node.element):
        if isinstance(used, ast.Name) and (binding := cx.frame.find(used.name)):
            for leaf in leaves(binding.item):
                if isinstance(leaf, Variable):
                    cx.builder.get(leaf.cell, cx.site(used))

    def element(index: Index) -> Item:
        with cx.scope():
            domains.bind_indices(cx, parts, axes, index)
            return expressions.value(cx, node.element)

    return tensors.generate(cx, shape, element, node, patterns.index_names(parts))
