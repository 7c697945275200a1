"""Atomic operations, by name and as compound assignments."""

from __future__ import annotations

from typing import get_args

from klc.lang.check import arithmetic, conversions, expressions, tensors, views
from klc.lang.check.builtins import Invocation, builtin
from klc.lang.check.context import Context
from klc.lang.check.items import Item, Scalar, Tensor, shape_of
from klc.lang.check.wording import described
from klc.lang.ir.ops import Access, Atomic, AtomicKind, Index, Opcode
from klc.lang.ir.values import Value, constant
from klc.lang.syntax import ast

COMPOUND: dict[str, AtomicKind] = {"+": "add", "-": "add", "&": "and", "|": "or", "^": "xor"}
_KINDS: dict[str, AtomicKind] = {f"atomic_{kind}": kind for kind in get_args(AtomicKind)}


def update(cx: Context, target: Tensor, node: ast.Assign) -> None:
    """`target += value` and its kin, on each element."""
    assert node.operator is not None
    operator = node.operator
    change = tensors.kept(cx, expressions.operand(cx, node.value), node.value)
    tensors.require_stretches(cx, shape_of(change), target.shape, node.value, node.target)

    def apply(index: Index) -> None:
        each = tensors.element(cx, change, index, node.value)
        arithmetic.require_operands(cx, operator, Scalar(constant(target.elem, 0)), each, node)
        value = conversions.convert(cx, each, target.elem, node.value).value
        value = cx.builder.compute(Opcode.NEG, value) if operator == "-" else value
        _operate(cx, COMPOUND[operator], target, index, (value,), node.target)

    tensors.for_each(cx, target.shape, apply, node.target)


@builtin("element", atomic_load="Reads an atomic element.")
@builtin(
    "element, value",
    atomic_add="Adds to an atomic element, and gives its old value.",
    atomic_min="Lowers an atomic element to `value`, and gives its old value.",
    atomic_max="Raises an atomic element to `value`, and gives its old value.",
    atomic_swap="Replaces an atomic element, and gives its old value.",
    atomic_store="Writes an atomic element.",
)
@builtin(
    "element, expected, value",
    atomic_cas="Writes `value` if the element has the bits of `expected`, and gives its old value.",
)
def _atomic(cx: Context, call: Invocation) -> Item:
    target = expressions.reference(cx, call["element"])
    if not (
        isinstance(target, Tensor) and target.is_atomic and target.is_writable and not target.shape
    ):
        is_whole = isinstance(target, Tensor) and target.is_atomic and target.shape
        raise cx.error(
            "bad-atomic",
            f"`{call.name}` takes one atomic element",
            call["element"],
            f"this is {described(target)}",
            "subscript it"
            if is_whole
            else "declare the tensor as `atomic[T][...]`, and subscript it here",
        )
    values = []
    for node in (call[name] for name in ("expected", "value") if name in call.arguments):
        item = expressions.operand(cx, node)
        tensors.require_stretches(cx, shape_of(item), (), node)
        values.append(
            conversions.convert(cx, tensors.element(cx, item, (), node), target.elem, node).value
        )
    old = _operate(cx, _KINDS[call.name], target, (), tuple(values), call["element"])
    return None if call.name == "atomic_store" else Scalar(old)


def _operate(
    cx: Context,
    kind: AtomicKind,
    target: Tensor,
    index: Index,
    values: tuple[Value, ...],
    at: ast.Node,
) -> Value:
    def act(whole: Tensor, place: Index, access: Access) -> Value | None:
        old = Value(target.elem)
        cx.builder.emit(Atomic(old, kind, views.memory(whole), place, values, access))
        return None if kind == "store" else old

    return views.reach(cx, target, index, act, at) or constant(target.elem, 0)
