"""Comparisons, `and`, `or` and `not`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice

from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    Item,
    Operand,
    Scalar,
    ScalarOperand,
    Tensor,
    struct_of,
    truth,
)
from klc.lang.check.model.wording import described, source_text
from klc.lang.check.operands import joins
from klc.lang.check.walk import expressions
from klc.lang.elements import Elem
from klc.lang.ir.ops import Compute, Opcode
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import walk_inlined
from klc.lang.ir.values import Value
from klc.lang.syntax import ast

_MOST_SPECULATED = 16
"""A right side of up to this many pure operations is simply computed, so that it can be learnt."""


def condition(cx: Context, node: ast.Expr, tensor_hint: str = "") -> Scalar:
    """The value of `node`, which must be one `bool`."""
    return as_condition(cx, expressions.value(cx, node), node, tensor_hint)


def condition_or_unknown(cx: Context, node: ast.Expr) -> Scalar:
    """After a fault, a stand-in that lets the branches be checked."""
    with cx.recovering():
        return condition(cx, node)
    return Scalar(Value(Elem.BOOL))


def as_condition(cx: Context, item: Item, at: ast.Node, tensor_hint: str = "") -> Scalar:
    if isinstance(item, Scalar) and item.kind is Elem.BOOL:
        return item
    hint = ""
    if isinstance(item, Tensor):
        hint = tensor_hint or "reduce it with `all` or `any`, or choose with `where(c, a, b)`"
    elif isinstance(item, ScalarOperand):
        hint = f"compare it: `{source_text(at)} != 0`"
    message = f"a condition is one `bool`, not {described(item)}"
    raise cx.error("type-mismatch", message, at, hint=hint)


def negation(cx: Context, node: ast.Unary) -> Scalar:
    return _inverse(cx, condition(cx, node.operand, "on tensors write `~`"))


def _inverse(cx: Context, operand: Scalar) -> Scalar:
    return Scalar(cx.builder.compute(Opcode.NOT, operand.value), operand.is_static)


def logical(cx: Context, node: ast.Logical) -> Scalar:
    is_and = node.operator == "and"
    hint = f"on tensors write `(a) {'&' if is_and else '|'} (b)`"
    left = condition(cx, node.left, hint)
    return short_circuit(cx, left, lambda: condition(cx, node.right, hint), is_and, node.left)


def short_circuit(
    cx: Context, left: Scalar, right: Callable[[], Scalar], is_and: bool, at: ast.Node
) -> Scalar:
    """`left and right()`, or `left or right()`. The right side has effects only if it is needed."""
    builder = cx.builder
    if left.is_static:
        return right() if left.value.constant == is_and else left
    is_needed = builder.decided(left.value).constant != (not is_and)
    with builder.block() as ops, cx.moved(is_reachable=cx.place.is_reachable and is_needed):
        if left.value.constant is None:
            builder.learn(left.value, is_and)
        answer = right().value
    work = list(islice(walk_inlined(tuple(ops)), _MOST_SPECULATED + 1))
    if len(work) <= _MOST_SPECULATED and all(isinstance(op, Compute) for op in work):
        answer = Rewriter(builder).evaluate(tuple(ops), answer)
        return Scalar(builder.compute(Opcode.AND if is_and else Opcode.OR, left.value, answer))

    def second() -> Scalar:
        builder.splice(ops)
        return Scalar(answer)

    sides = (second, lambda: truth(False)) if is_and else (lambda: truth(True), second)
    result = joins.either(cx, left, sides, (at, at), at)
    assert isinstance(result, Scalar)
    return result


def comparison(cx: Context, node: ast.Compare) -> Operand:
    left, right = expressions.values(cx, node.operands[:2])
    return _chain(cx, node, 0, left, right)


def _chain(cx: Context, node: ast.Compare, place: int, left: Item, right: Item) -> Operand:
    """The comparisons of a chain from `place` on, given the operands of that one."""
    first = _compare(cx, node, place, left, right)
    if place + 1 == len(node.operators):
        return first

    def rest() -> Scalar:
        following = expressions.value(cx, node.operands[place + 2])
        return as_condition(cx, _chain(cx, node, place + 1, right, following), node, hint)

    hint = "a chain takes scalars: on tensors write `(a < b) & (b < c)`"
    return short_circuit(cx, as_condition(cx, first, node, hint), rest, True, node)


def _compare(cx: Context, node: ast.Compare, place: int, left: Item, right: Item) -> Operand:
    operator, nodes = node.operators[place], node.operands[place : place + 2]
    if operator in ("==", "!=") and isinstance(left, Elem) and isinstance(right, Elem):
        return truth((left is right) == (operator == "=="))
    if operator in ("==", "!=") and isinstance(left, tuple) and isinstance(right, tuple):
        same = _same_tuples(cx, left, right, node)
        return same if operator == "==" else _inverse(cx, same)
    a, b = expressions.as_operand(cx, left, nodes[0]), expressions.as_operand(cx, right, nodes[1])
    return expressions.binary(cx, operator, a, b, node, nodes)


def _same_tuples(
    cx: Context, left: tuple[Item, ...], right: tuple[Item, ...], node: ast.Compare
) -> Scalar:
    if len(left) != len(right) or struct_of(left) is not struct_of(right):
        raise cx.error("type-mismatch", f"{described(left)} cannot equal {described(right)}", node)
    parts = []
    for pair in zip(left, right, strict=True):
        a, b = (expressions.as_operand(cx, item, node) for item in pair)
        parts.append(as_condition(cx, expressions.binary(cx, "==", a, b, node), node))
    same = cx.builder.all_of(*(part.value for part in parts))
    return Scalar(same, all(part.is_static for part in parts))
