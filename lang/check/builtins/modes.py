"""Access modes. Those that concern the edges wait for a subscript; the others wrap every access."""

from __future__ import annotations

from dataclasses import replace
from typing import get_args

from klc.lang.check.builtins.shapes import tensor_argument
from klc.lang.check.model.builtin import Invocation, builtin
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    Edge,
    Item,
    Palette,
    ScalarOperand,
    Tensor,
    Untyped,
    UntypedKind,
    View,
)
from klc.lang.check.model.wording import described
from klc.lang.check.operands import conversions, tensors
from klc.lang.check.walk import expressions
from klc.lang.ir.ops import CacheHint
from klc.lang.ir.values import constant
from klc.lang.phrases import listed


@builtin(
    "x, fill?", padded="Out of range, reads give `fill` (0 by default) and writes are dropped."
)
def _padded(cx: Context, call: Invocation) -> Item:
    tensor, node = tensor_argument(cx, call), call.get("fill")
    fill = Untyped(0) if node is None else expressions.value(cx, node)
    if not isinstance(fill, ScalarOperand):
        raise cx.error(
            "type-mismatch", f"the fill is a scalar, not {described(fill)}", call["fill"]
        )
    if tensor.palette and isinstance(fill, Untyped):
        position = constant(tensor.elem, len(tensor.palette.numbers))
        tensor = replace(_marked(tensor), palette=Palette([*tensor.palette.numbers, fill.number]))
        return _with_edge(cx, tensor, Edge("padded", position), call)
    if tensor.palette:
        elem = conversions.common(cx, [tensor.kind, fill.kind], call.node)
        tensor = tensors.retyped_tensor(cx, tensor, elem, call["x"])
    value = constant(tensor.elem, 0)
    # Every type has a zero, `bool` included.
    if node and not (
        isinstance(fill, Untyped) and fill.kind is UntypedKind.INT and fill.number == 0
    ):
        value = conversions.convert(cx, fill, tensor.elem, node).value
    return _with_edge(cx, tensor, Edge("padded", value), call)


@builtin(
    "x",
    clamped="Out of range, reads give the nearest element.",
    wrapped="Out of range, reads go round to the other end: the tensor is periodic.",
)
def _redirected(cx: Context, call: Invocation) -> Item:
    edge = Edge("clamped" if call.name == "clamped" else "wrapped")
    return _with_edge(cx, replace(tensor_argument(cx, call), is_writable=False), edge, call)


@builtin("x", unchecked="No bounds check: an access out of range is undefined.")
def _unchecked(cx: Context, call: Invocation) -> Item:
    tensor = tensor_argument(cx, call)
    return tensor if tensor.edge else replace(tensor, edge=Edge("unchecked"))


@builtin("x", unordered="Lifts the ownership rule: of colliding writes, one wins.")
def _unordered(cx: Context, call: Invocation) -> Item:
    return _marked(tensor_argument(cx, call), unordered=True)


@builtin("x, hint", cache='A hint on reuse: `"streaming"`, `"keep"` or `"global"`.')
def _cache(cx: Context, call: Invocation) -> Item:
    tensor, written = tensor_argument(cx, call), expressions.value(cx, call["hint"])
    for hint in get_args(CacheHint):
        if written == hint:
            return _marked(tensor, cache=hint)
    choices = listed((f'"{hint}"' for hint in get_args(CacheHint)), "or")
    raise cx.error("bad-mode", "this is not a cache hint", call["hint"], hint=f"write {choices}")


def _marked(tensor: Tensor, unordered: bool = False, cache: CacheHint | None = None) -> Tensor:
    return replace(
        tensor, origin=View(tensor, lambda index: index, unordered=unordered, cache=cache)
    )


def _with_edge(cx: Context, tensor: Tensor, edge: Edge, call: Invocation) -> Tensor:
    if tensor.edge and tensor.edge.mode != "unchecked":
        message = f"`{edge.mode}` and `{tensor.edge.mode}` both say what lies out of range"
        hint = "keep one; to treat the axes differently, subscript in between"
        raise cx.error("bad-mode", message, call.node, hint=hint)
    return replace(tensor, edge=edge)
