"""`atomic_add` and the other atomic operations that have names."""

from __future__ import annotations

from typing import get_args

from klc.lang.check.model.builtin import Invocation, writing_builtin
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Item, Scalar, Tensor, shape_of
from klc.lang.check.model.wording import described
from klc.lang.check.operands import tensors
from klc.lang.check.walk import atomic_updates, expressions
from klc.lang.ir.ops import AtomicKind

_KINDS: dict[str, AtomicKind] = {f"atomic_{kind}": kind for kind in get_args(AtomicKind)}


@writing_builtin("element", atomic_load="Reads an atomic element.")
@writing_builtin(
    "element, value",
    atomic_add="Adds to an atomic element, and gives its old value.",
    atomic_min="Lowers an atomic element to `value`, and gives its old value.",
    atomic_max="Raises an atomic element to `value`, and gives its old value.",
    atomic_swap="Replaces an atomic element, and gives its old value.",
    atomic_store="Writes an atomic element.",
)
@writing_builtin(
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
        values.append(tensors.element_as(cx, item, (), target.elem, node))
    old = atomic_updates.operate(cx, _KINDS[call.name], target, (), tuple(values), call["element"])
    return None if call.name == "atomic_store" else Scalar(old)
