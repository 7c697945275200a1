"""`cumsum`, `cumprod` and `scan`."""

from __future__ import annotations

from dataclasses import replace

from klc.lang.check.builtins.reductions import total_type
from klc.lang.check.builtins.shapes import axis_number, tensor_argument
from klc.lang.check.model.builtin import Invocation, builtin
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Item, shaped_like
from klc.lang.check.model.wording import source_text
from klc.lang.check.operands import tensors
from klc.lang.check.walk import combiners, constants
from klc.lang.check.walk.combiners import Combination
from klc.lang.ir import operators as algebra
from klc.lang.ir.ops import Access, Index, Opcode, Prefix, Store
from klc.lang.ir.values import Value

_OPTIONS = "*, axis?, reverse?, exclusive?"


@builtin(
    f"x, {_OPTIONS}",
    cumsum="Running sums along the last axis, or `axis`.",
    cumprod="Running products along the last axis, or `axis`.",
)
def _cumulative(cx: Context, call: Invocation) -> Item:
    source = tensor_argument(cx, call)
    elem = total_type(cx, source.kind)

    def term(index: Index) -> list[Value]:
        return [tensors.element_as(cx, source, index, elem, call["x"])]

    operator = algebra.builtin(Opcode.ADD if call.name == "cumsum" else Opcode.MUL, elem)
    return _scanned(cx, call, Combination(operator, source, source.shape, term))


@builtin(
    f"op, x, {_OPTIONS}", scan="Running results of `op` over `x`, a tensor or a tuple of them."
)
def _scan(cx: Context, call: Invocation) -> Item:
    return _scanned(cx, call, combiners.applied_to(cx, call["op"], call["x"]))


def _scanned(cx: Context, call: Invocation, combination: Combination) -> Item:
    shape, operator, at = combination.shape, combination.operator, call.node
    axis = axis_number(cx, call, len(shape), default=-1)
    reverse, exclusive = (
        name in call.arguments and constants.flag(cx, call[name], f"`{name}`")
        for name in ("reverse", "exclusive")
    )
    if reverse and not operator.commutative:
        operator = replace(operator, left=operator.right, right=operator.left)
    span = cx.site(at)
    buffers = [tensors.allocate(cx, source_text(at), elem, shape, at) for elem in operator.elems]

    def line(others: Index) -> None:
        def step(along: Index) -> None:
            position = shape[axis] - 1 - along[0] if reverse else along[0]
            index = *others[:axis], position, *others[axis:]
            values = tuple(combination.term(index))
            results = tuple(map(Value, operator.elems))
            cx.builder.emit(Prefix(results, operator, values, exclusive, span))
            for buffer, result in zip(buffers, results, strict=True):
                cx.builder.emit(Store(buffer, index, result, Access(span)))

        tensors.for_each(cx, (shape[axis],), step, at)

    tensors.for_each(cx, shape[:axis] + shape[axis + 1 :], line, at)
    return shaped_like(combination.model, (tensors.over(cx, buffer, False) for buffer in buffers))
