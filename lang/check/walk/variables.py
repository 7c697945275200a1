"""`let` and `var`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from klc.lang.check.model import patterns, precision
from klc.lang.check.model.context import Context, Scope
from klc.lang.check.model.items import (
    Item,
    Scalar,
    ScalarOperand,
    Tensor,
    Variable,
    grouped_like,
    leaves,
    shape_of,
)
from klc.lang.check.model.wording import described, shape_text
from klc.lang.check.operands import conversions, tensors
from klc.lang.check.walk import expressions, types
from klc.lang.elements import Elem, wide
from klc.lang.ir.ops import Index
from klc.lang.syntax import ast


def declare(cx: Context, node: ast.Let) -> None:
    """Checks a `let` or a `var`, and binds its names."""
    patterns.require_distinct(cx, patterns.names_in(node.pattern))
    item = expressions.value(cx, node.value)
    if any(leaf is None for leaf in leaves(item)):
        raise cx.error("type-mismatch", "this call gives nothing to name", node.value)
    declared = None
    if node.type is not None:
        declared = types.resolve(cx, types.annotated(cx, node.type), may_be_atomic=node.mutable)
        item = types.conform(cx, item, declared, node.value, stretches=True)
    if node.mutable:
        name = node.pattern.name if isinstance(node.pattern, ast.Name) else ""
        item = _storage(cx, node.pattern, name, item, declared, node)
    else:
        item = tensors.snapshot(cx, item, node.value)
    for pattern, part in list(patterns.matched(cx, node.pattern, item, node.value)):
        cx.bind(pattern, named(part, pattern.name), "var" if node.mutable else "let")


def named(item: Item, name: str) -> Item:
    """`item`, under the name that messages should call it by."""
    if isinstance(item, Scalar) and item.value.constant is None and not item.value.name:
        item.value.name = name
    return replace(item, name=name) if isinstance(item, Tensor) else item


def scalar(cx: Context, name: str, initial: Scalar) -> Variable:
    """A new scalar variable."""
    cell = cx.builder.declare(cx.builder.cast(initial.value, wide(initial.kind)), name)
    cx.variable_cells.add(cell)
    return Variable(cell, initial.kind, cx.place.depth)


def read(cx: Context, variable: Variable, at: ast.Node) -> Scalar:
    value = cx.builder.cast(cx.builder.get(variable.cell, cx.site(at)), variable.elem)
    return Scalar(value, is_defaulted=variable.is_defaulted)


def write(
    cx: Context, variable: Variable, element: ScalarOperand, at: ast.Node, value_node: ast.Node
) -> None:
    value = conversions.convert(cx, element, variable.elem, value_node).value
    cx.builder.set(variable.cell, cx.builder.cast(value, variable.cell.elem), cx.site(at))


def _storage(
    cx: Context,
    pattern: ast.Pattern | None,
    name: str,
    item: Item,
    declared: types.ResolvedType | None,
    node: ast.Let,
) -> Item:
    """Variables and tiles that start as the leaves of `item`."""
    if isinstance(item, tuple):
        count = len(item)
        inner: Sequence[ast.Pattern | None] = [None] * count
        if isinstance(pattern, ast.TuplePattern) and len(pattern.items) == count:
            inner = pattern.items
        parts = declared if isinstance(declared, tuple) else [None] * count
        stored = [
            _storage(cx, each, each.name if isinstance(each, ast.Name) else name, leaf, part, node)
            for each, leaf, part in zip(inner, item, parts, strict=True)
        ]
        return grouped_like(item, stored)
    if not isinstance(item, ScalarOperand | Tensor):
        message = f"a `var` holds scalars and tensors, not {described(item)}"
        raise cx.error("type-mismatch", message, node.value, hint="name it with `let`")
    elem = conversions.default(cx, item.kind)
    # Of the tensors that cannot change, only `zeros(atomic[T], ...)` is atomic.
    is_atomic = isinstance(item, Tensor) and item.is_atomic and not item.changes
    if isinstance(declared, types.Shaped):
        is_atomic = declared.elem.is_atomic
    if isinstance(item, Tensor) or is_atomic:
        return _tile(cx, name, elem, item, is_atomic, node)
    initial = conversions.convert(cx, item, elem if declared else wide(elem), node.value)
    is_defaulted = item.is_defaulted if isinstance(item, Scalar) else elem in precision.DOUBLED
    return replace(scalar(cx, name, initial), is_defaulted=is_defaulted)


def _tile(
    cx: Context,
    name: str,
    elem: Elem,
    initial: ScalarOperand | Tensor,
    is_atomic: bool,
    node: ast.Let,
) -> Tensor:
    shape, scope = shape_of(initial), cx.place.scope
    if is_atomic and scope is Scope.LANE:
        hint = "nobody shares a lane's `var`: make it plain, or declare it before the loop"
        message = "an atomic `var` belongs to device or group scope"
        raise cx.error(
            "wrong-scope", message, node.type or node, f"this is {scope.value} scope", hint
        )
    if scope is Scope.LANE and not (cx.frame.module.is_library or _is_fixed(cx, shape)):
        raise cx.error(
            "tile-shape",
            "a tile in lane scope must have the same shape in every lane",
            node.value,
            f"its shape is {shape_text(shape)}",
            "size it by dimensions and scalar parameters, or use `let`, or `parallel` for the loop",
        )
    tile = tensors.over(cx, tensors.allocate(cx, name, elem, shape, node.pattern), True, is_atomic)
    if not (isinstance(initial, Tensor) and initial.is_unset):
        tensors.store(cx, tile, initial, node.pattern, node.value)
    return tile


def _is_fixed(cx: Context, shape: Index) -> bool:
    """Whether `shape` follows from the dimensions and scalar parameters of the kernel."""
    header = [each.item for each in cx.frames[0].header.values()]
    known = {item.value for item in header if isinstance(item, Scalar)}
    pending = [value for extent in shape for value in extent.values()]
    while pending:
        value = pending.pop()
        if value.constant is None and value not in known:
            if value.definition is None:
                return False
            known.add(value)
            pending += value.definition.args
    return True
