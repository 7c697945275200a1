"""`sum` and its kin, and `reduce`."""

from __future__ import annotations

from collections.abc import Sequence

from klc.lang.check.builtins.shapes import axis_numbers
from klc.lang.check.model.builtin import Invocation, builtin
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    ElemKind,
    Item,
    Scalar,
    Tensor,
    UntypedKind,
    map_leaves,
    shape_of,
    shaped_like,
)
from klc.lang.check.operands import conversions, tensors, views
from klc.lang.check.operands.reductions import reduced
from klc.lang.check.walk import combiners, constants, expressions, operators
from klc.lang.elements import Elem, wide
from klc.lang.ir import operators as algebra
from klc.lang.ir.ops import Extremum, Index, Opcode
from klc.lang.ir.poly import ONE, flatten, product
from klc.lang.ir.values import Value

_OPCODES = {
    "sum": Opcode.ADD,
    "mean": Opcode.ADD,
    "prod": Opcode.MUL,
    "min": Opcode.MIN,
    "max": Opcode.MAX,
    "any": Opcode.OR,
    "all": Opcode.AND,
}


def total_type(cx: Context, kind: ElemKind) -> Elem:
    """The type of a sum or a product."""
    elem = conversions.default(cx, kind)
    if elem.is_float or elem.is_complex:
        return wide(elem)
    return Elem.U64 if elem in (Elem.U32, Elem.U64) else Elem.I64


def _axes(cx: Context, call: Invocation, shape: Index) -> list[int]:
    node = call.get("axis")
    return list(range(len(shape))) if node is None else sorted(axis_numbers(cx, node, len(shape)))


def _shaped(cx: Context, call: Invocation, result: Item, shape: Index, axes: Sequence[int]) -> Item:
    """With `keepdims`, the reduced axes stay, with an extent of 1."""
    if not ((node := call.get("keepdims")) and constants.flag(cx, node, "`keepdims`")):
        return result
    kept = tuple(ONE if axis in axes else extent for axis, extent in enumerate(shape))

    def locate(index: Index) -> Index:
        return tuple(i for axis, i in enumerate(index) if axis not in axes)

    def restored(total: Item) -> Item:
        if isinstance(total, Scalar):
            return tensors.filled(cx, kept, total, call.node)
        assert isinstance(total, Tensor)
        return views.viewed(total, kept, locate)

    return map_leaves(restored, result)


def _accumulator_type(cx: Context, name: str, kind: ElemKind) -> Elem:
    if name in ("any", "all"):
        return Elem.BOOL
    if name in ("min", "max"):
        return wide(conversions.default(cx, kind))
    if name == "mean" and conversions.default(cx, kind) in (Elem.I64, Elem.U64):
        # Their sum could wrap, where their mean is in range.
        return Elem.F64
    return total_type(cx, kind)


@builtin(
    "x, *, axis?, keepdims?",
    sum="The sum, over everything or along `axis`. Integers are added in 64 bits.",
    prod="The product, over everything or along `axis`.",
    mean="The mean, over everything or along `axis`. Integers give the default float.",
    any="Whether any element is true, over everything or along `axis`.",
    all="Whether every element is true, over everything or along `axis`.",
)
def _fold(cx: Context, call: Invocation) -> Item:
    source, at = expressions.operand(cx, call["x"]), call.node
    shape = shape_of(source)
    axes, elem = _axes(cx, call, shape), _accumulator_type(cx, call.name, source.kind)
    operator = algebra.builtin(operators.opcode_on(_OPCODES[call.name], elem), elem)
    change = conversions.cast if elem is Elem.BOOL else conversions.convert

    def term(index: Index) -> list[Value]:
        return [change(cx, tensors.element(cx, source, index, call["x"]), elem, call["x"]).value]

    def finish(totals: Sequence[Value]) -> Item:
        if call.name != "mean":
            return Scalar(totals[0])
        builder, count = cx.builder, cx.builder.index(product(shape[axis] for axis in axes))
        if elem.is_complex:
            return operators.binary(cx, "/", Scalar(totals[0]), Scalar(count), at)
        result = total_type(
            cx, source.kind if conversions.is_float(source.kind) else UntypedKind.FLOAT
        )
        working = elem if elem.is_float else result
        mean = builder.compute(
            Opcode.DIV, builder.cast(totals[0], working), builder.cast(count, working)
        )
        return Scalar(builder.cast(mean, result))

    return _shaped(cx, call, reduced(cx, operator, shape, axes, term, finish, at), shape, axes)


@builtin(
    "x, y?, ..., *, axis?, keepdims?",
    min="The least of two or more values; or the least element of `x`, or along its `axis`.",
    max="The greatest of two or more values; or the greatest element of `x`, or along its `axis`.",
)
def _extreme(cx: Context, call: Invocation) -> Item:
    if call.get("y") is None:
        return _fold(cx, call)
    if option := call.get("axis") or call.get("keepdims"):
        message = f"`{call.name}` takes either a second value or an axis"
        raise cx.error("bad-arguments", message, option)
    nodes = call["x"], call["y"], *call.rest
    best, *others = expressions.operands(cx, nodes)
    for other, node in zip(others, nodes[1:], strict=True):
        best = expressions.binary(cx, call.name, best, other, call.node, (nodes[0], node))
    return best


@builtin(
    "x, *, axis?, keepdims?",
    argmin="The position of the first least element or NaN; -1 if there is no element.",
    argmax="The position of the first greatest element or NaN; -1 if there is no element.",
)
def _position(cx: Context, call: Invocation) -> Item:
    source = expressions.operand(cx, call["x"])
    shape = shape_of(source)
    axes, elem = _axes(cx, call, shape), wide(conversions.default(cx, source.kind))
    elem = Elem.I32 if elem is Elem.BOOL else elem
    operator = algebra.extremum(Extremum(call.name), elem)

    def term(index: Index) -> list[Value]:
        position = cx.builder.index(flatten((index[k] for k in axes), (shape[k] for k in axes)))
        value = tensors.element_as(cx, source, index, elem, call["x"])
        return [value, cx.builder.cast(position, Elem.U64)]

    def finish(best: Sequence[Value]) -> Item:
        return Scalar(cx.builder.cast(best[1], Elem.I64))

    positions = reduced(cx, operator, shape, axes, term, finish, call.node)
    return _shaped(cx, call, positions, shape, axes)


@builtin(
    "op, x, *, axis?, keepdims?",
    reduce="Combines the elements of `x`, a tensor or a tuple of them, with `op`.",
)
def _reduce(cx: Context, call: Invocation) -> Item:
    combination = combiners.applied_to(cx, call["op"], call["x"])
    shape = combination.shape
    axes = _axes(cx, call, shape)

    def finish(totals: Sequence[Value]) -> Item:
        return shaped_like(combination.model, map(Scalar, totals))

    totals = reduced(cx, combination.operator, shape, axes, combination.term, finish, call.node)
    return _shaped(cx, call, totals, shape, axes)
