"""Compound assignments to atomic elements, and the IR of any atomic operation."""

from __future__ import annotations

from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Scalar, Tensor, shape_of
from klc.lang.check.operands import conversions, tensors, views
from klc.lang.check.walk import expressions, operators
from klc.lang.ir.ops import Access, Atomic, AtomicKind, Index, Opcode
from klc.lang.ir.values import Value, constant
from klc.lang.syntax import ast

COMPOUND: dict[str, AtomicKind] = {"+": "add", "-": "add", "&": "and", "|": "or", "^": "xor"}


def update(cx: Context, target: Tensor, node: ast.Assign) -> None:
    """`target += value` and its kin, on each element."""
    assert node.operator is not None
    operator = node.operator
    change = tensors.kept(cx, expressions.operand(cx, node.value), node.value)
    tensors.require_stretches(cx, shape_of(change), target.shape, node.value, node.target)

    def apply(index: Index) -> None:
        each = tensors.element(cx, change, index, node.value)
        operators.require_operands(cx, operator, Scalar(constant(target.elem, 0)), each, node)
        value = conversions.convert(cx, each, target.elem, node.value).value
        value = cx.builder.compute(Opcode.NEG, value) if operator == "-" else value
        operate(cx, COMPOUND[operator], target, index, (value,), node.target)

    tensors.for_each(cx, target.shape, apply, node.target)


def operate(
    cx: Context,
    kind: AtomicKind,
    target: Tensor,
    index: Index,
    values: tuple[Value, ...],
    at: ast.Node,
) -> Value:
    """Writes one atomic operation through the views of `target`, and gives the old value."""

    def act(whole: Tensor, place: Index, access: Access) -> Value | None:
        old = Value(target.elem)
        cx.builder.emit(Atomic(old, kind, views.memory(whole), place, values, access))
        return None if kind == "store" else old

    return views.reach(cx, target, index, act, at) or constant(target.elem, 0)
