"""Assignment to variables, elements and views. Every read comes before every write."""

from __future__ import annotations

from functools import partial

from klc.lang.check.model import patterns
from klc.lang.check.model.context import Context, RefusedError, Scope
from klc.lang.check.model.items import (
    Item,
    Operand,
    ScalarOperand,
    Tensor,
    Variable,
    leaves,
    shape_of,
    struct_of,
)
from klc.lang.check.model.wording import described, source_text
from klc.lang.check.operands import conversions, tensors, views
from klc.lang.check.walk import (
    accumulations,
    atomic_updates,
    complex_numbers,
    expressions,
    members,
    names,
    variables,
)
from klc.lang.syntax import ast

_FOR_READING = "clamped", "wrapped", "broadcast"


def assign(cx: Context, node: ast.Assign) -> None:
    """Writes an assignment: as an atomic update, as a reduction, or else as stores."""
    try:
        target, part = _target_and_part(cx, node.target)
    except RefusedError:
        expressions.value(cx, node.value)
        raise
    if part is not None:
        _store(cx, target, _with_new_part(cx, target, part, node), node)
        return
    is_shared = cx.place.scope is not Scope.DEVICE or (
        isinstance(target, Tensor) and target.scatters
    )
    if (
        isinstance(target, Tensor)
        and target.is_atomic
        and is_shared
        and node.operator in atomic_updates.COMPOUND
    ):
        atomic_updates.update(cx, target, node)
        return
    if accumulations.accumulate(cx, target, node):
        return
    _store(cx, target, _new_value(cx, target, node), node)


def _new_value(cx: Context, target: Item, node: ast.Assign) -> Item:
    item = expressions.value(cx, node.value)
    if node.operator is None:
        return item
    old = expressions.as_operand(cx, expressions.contents(cx, target, node.target), node.target)
    change = expressions.as_operand(cx, item, node.value)
    return expressions.binary(cx, node.operator, old, change, node, (node.target, node.value))


def _with_new_part(cx: Context, whole: Item, part: ast.Member, node: ast.Assign) -> Operand:
    """What the complex numbers of `whole` become by an assignment to their `.re` or `.im`."""
    old = expressions.as_operand(cx, expressions.contents(cx, whole, part.base), part.base)
    item = _new_value(cx, members.member(cx, old, part), node)
    new = expressions.as_operand(cx, item, node.value)
    tensors.require_stretches(cx, shape_of(new), shape_of(old), node.value, part)
    replaced = partial(complex_numbers.with_part, cx, part.name.name == "im", node.value)
    return tensors.mapped(cx, [old, new], replaced, node)


def _store(cx: Context, target: Item, item: Item, node: ast.Assign) -> None:
    if any(isinstance(leaf, Tensor) and _may_collide(leaf) for leaf in leaves(target)):
        raise _collision(cx, node)
    _write(cx, target, tensors.snapshot(cx, item, node.value), node.target, node.value)


def _may_collide(target: Tensor) -> bool:
    return target.scatters and not views.is_unordered(target)


def _collision(cx: Context, node: ast.Assign) -> RefusedError:
    is_update = node.operator is not None or any(
        ast.are_alike(each, node.target) for each in ast.walk(node.value)
    )
    return cx.error(
        "data-race",
        "two of these subscripts could be equal, and their writes would collide",
        node.target,
        hint="make the elements atomic, and add into them with `+=`"
        if is_update
        else "write through `unordered(...)` if any one may win, or add into atomic elements",
    )


def _target_and_part(cx: Context, node: ast.Expr) -> tuple[Item, ast.Member | None]:
    """A part of a complex number is assigned by writing the whole."""
    if not (isinstance(node, ast.Member) and node.name.name in complex_numbers.PARTS):
        return _target(cx, node), None
    whole = _target(cx, node.base)
    if not isinstance(whole, Variable | Tensor):
        return members.member(cx, whole, node), None
    if conversions.is_complex(whole.elem if isinstance(whole, Variable) else whole.kind):
        return whole, node
    raise cx.error("read-only", f"`{source_text(node.base)}` is not complex", node)


def _target(cx: Context, node: ast.Expr) -> Item:
    if isinstance(node, ast.Tuple):
        return tuple(_target(cx, item) for item in node.items)
    if isinstance(node, ast.Name) and node.name == "_":
        return None
    if isinstance(node, ast.Name) and not names.is_known(cx, node.name):
        names.refuse_undeclared_target(cx, node)
    target = expressions.reference(cx, node)
    if not all(map(is_writable, leaves(target))):
        raise read_only(cx, node)
    return target


def is_writable(item: Item) -> bool:
    return isinstance(item, Variable) or (isinstance(item, Tensor) and item.is_writable)


def read_only(cx: Context, node: ast.Expr) -> RefusedError:
    """Explains why `node` cannot be written."""
    if isinstance(node, ast.Member) and node.name.name in complex_numbers.PARTS:
        hint = "assign each part by itself, or the whole number, as in `z = complex(re, im)`"
        return cx.error("read-only", f"`{source_text(node)}` cannot be written", node, hint=hint)
    base = node
    while isinstance(base, ast.Index | ast.TupleItem | ast.Member) or (
        isinstance(base, ast.Call) and base.arguments
    ):
        if isinstance(base, ast.Call) and base.callee.span.text in _FOR_READING:
            message = f"`{base.callee.span.text}` is for reading only"
            return cx.error(
                "read-only", message, node, hint="`padded` drops writes that are out of range"
            )
        base = base.arguments[0].value if isinstance(base, ast.Call) else base.base
    binding = cx.frame.find(base.name) if isinstance(base, ast.Name) else None
    if binding is None or all(map(is_writable, leaves(binding.item))):
        hint = "only a `var`, a result, a `mut` parameter, or a view of one can be written"
        return cx.error("read-only", f"`{source_text(node)}` cannot be written", node, hint=hint)
    name = binding.name.name
    what, hint = f"a {binding.role}", f"copy it first: `var my_{name} = {name}`"
    if binding.role == "let":
        what, hint = "declared with `let`", f"declare it with `var {name}`"
        if isinstance(binding.item, Tensor):
            hint += ", which is a copy; to change the tensor that it came from, subscript that"
    elif binding.role == "index":
        what = "a loop's index"
    elif binding.role == "parameter" and isinstance(binding.item, Tensor):
        what, hint = "an input", f"declare it as `mut {name}`, or write to a result"
    message = f"`{name}` is {what}, so it cannot be written"
    return cx.error("read-only", message, node, hint=hint, also=[(binding.name, "declared here")])


def _write(cx: Context, target: Item, item: Item, at: ast.Node, value_node: ast.Node) -> None:
    if target is None:
        return
    if isinstance(target, tuple):
        if struct_of(target) is not struct_of(item) and not isinstance(at, ast.Tuple):
            message = f"{described(item)} cannot be assigned to {described(target)}"
            raise cx.error("type-mismatch", message, value_node)
        parts = patterns.unpacked(cx, item, len(target), at, value_node)
        ats, nodes = (patterns.item_nodes(n, len(parts)) for n in (at, value_node))
        for each in zip(target, parts, ats, nodes, strict=True):
            _write(cx, *each)
        return
    value: Operand = expressions.as_operand(cx, item, value_node)
    tensors.require_stretches(cx, shape_of(value), shape_of(target), value_node, at)
    if isinstance(target, Variable):
        only: ScalarOperand = tensors.element(cx, value, (), value_node)
        variables.write(cx, target, only, at, value_node)
        return
    assert isinstance(target, Tensor)
    tensors.store(cx, target, value, at, value_node)
