"""Evaluates expressions.

`reference` gives what an expression names, and reads nothing. `value` reads variables and single
elements, but a view of memory stays a view: whoever keeps it past a write takes a snapshot.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import assert_never

from klc.lang.check.model import limits, patterns, precision
from klc.lang.check.model.context import Context, Frame, RefusedError
from klc.lang.check.model.items import (
    Declared,
    ExactComplex,
    Item,
    Operand,
    Record,
    Scalar,
    Tensor,
    Untyped,
    Variable,
    grouped_like,
    leaves,
    map_leaves,
    truth,
)
from klc.lang.check.model.modules import Namespace
from klc.lang.check.model.wording import described, source_text
from klc.lang.check.operands import joins, products, tensors, views
from klc.lang.check.walk import (
    calls,
    conditions,
    lists,
    members,
    names,
    operators,
    optionals,
    subscripts,
    variables,
)
from klc.lang.elements import Elem
from klc.lang.ir.ops import Block
from klc.lang.ir.traverse import definitions
from klc.lang.syntax import ast


def reference(cx: Context, node: ast.Expr) -> Item:
    """What an expression names. Variables and single elements are not read."""
    if len(cx.frames) > 1:
        cx.count_inlined(expressions=1)
    firm_uses = cx.firm_uses
    item = _evaluated(cx, node)
    if cx.frame.module.is_library:
        return item
    is_defaulted = cx.firm_uses == firm_uses
    # A mark from inside a callee is void once the call has been given a firm float.
    return precision.marked(item, is_defaulted) if is_defaulted or type(node) is ast.Call else item


def _evaluated(cx: Context, node: ast.Expr) -> Item:
    match node:
        case ast.Name():
            return names.resolve(cx, node)
        case ast.Int() | ast.Float():
            return Untyped(node.value)
        case ast.Imaginary():
            return Untyped(ExactComplex(Fraction(), node.value))
        case ast.Binary():
            left, right = operands(cx, (node.left, node.right))
            return binary(cx, node.operator, left, right, node, (node.left, node.right))
        case ast.Call():
            return calls.call(cx, node)
        case ast.Index():
            base = reference(cx, node.base)
            if isinstance(base, Tensor):
                return subscripts.subscripted(cx, base, node)
            return members.subscripted(cx, base, node)
        case ast.Unary(operator="not"):
            return conditions.negation(cx, node)
        case ast.Unary():
            apply = partial(operators.unary, cx, node.operator, at=node)
            return tensors.mapped(cx, [operand(cx, node.operand)], apply, node)
        case ast.Compare():
            return conditions.comparison(cx, node)
        case ast.IsNone():
            return optionals.test(cx, node)
        case ast.Logical():
            return conditions.logical(cx, node)
        case ast.Conditional():
            arms = node.then, node.otherwise
            sides = [partial(value, cx, arm) for arm in arms]
            return joins.either(cx, conditions.condition(cx, node.condition), sides, arms, node)
        case ast.Bool():
            return truth(node.value)
        case ast.String():
            return node.value
        case ast.Member():
            return members.member(cx, reference(cx, node.base), node)
        case ast.TupleItem():
            return members.tuple_item(cx, reference(cx, node.base), node.position, node)
        case ast.Tuple():
            return _tuple(cx, node)
        case ast.List():
            return lists.literal(cx, node)
        case ast.Comprehension():
            return lists.comprehension(cx, node)
        case ast.Range():
            hint = "slice with a colon, as in `x[a:b]`, or make a tensor with `[i for i in a..b]`"
            raise cx.error("bad-domain", "a range can only follow `in`", node, hint=hint)
        case ast.Quoted(inner):
            assert isinstance(inner, ast.Expr)
            with cx.within(frame_of_quoted(cx, node)):
                return value(cx, inner)
        case ast.Invalid():
            raise RefusedError
    assert_never(node)


def frame_of_quoted(cx: Context, node: ast.Quoted) -> Frame:
    assert isinstance(node.home, Namespace)
    return cx.frame_of(node.home)


def value(cx: Context, node: ast.Expr) -> Item:
    """The value of an expression. A view of memory stays a view."""
    start = cx.builder.bookmark()
    item = contents(cx, reference(cx, node), node)
    if not (isinstance(node, ast.Name | ast.Tuple) or cx.frame.module.is_library):
        _spell_integers(item, node, cx.builder.written_since(start))
    return item


def _spell_integers(item: Item, node: ast.Expr, written: Block) -> None:
    """Names the integers that `written` computed after `node`, for messages about extents.

    Any name that they have came from inside a callee, and means nothing here.
    """
    for leaf, part in zip(leaves(item), patterns.leaf_nodes(item, node), strict=True):
        if not (isinstance(leaf, Scalar) and leaf.kind.is_int and leaf.value.poly is None):
            continue
        if any(leaf.value in definitions(op) for op in reversed(written)):
            leaf.value.name, leaf.value.spelling = "", source_text(part)


def contents(cx: Context, item: Item, at: ast.Node) -> Item:
    """`item`, with its variables and single elements read."""
    match item:
        case Variable():
            return variables.read(cx, item, at)
        case Tensor(shape=()):
            return views.read(cx, item, (), at)
        case tuple():
            return map_leaves(lambda leaf: contents(cx, leaf, at), item)
    return item


def values(cx: Context, nodes: Sequence[ast.Expr]) -> list[Item]:
    """Evaluates from left to right, and checks them all even if one is refused."""
    items, is_refused = [], False
    for place, node in enumerate(nodes):
        try:
            item = value(cx, node)
            changes = any(isinstance(leaf, Tensor) and leaf.changes for leaf in leaves(item))
            if changes and any(_may_write(cx, later) for later in nodes[place + 1 :]):
                item = tensors.snapshot(cx, item, node)
            items.append(item)
        except RefusedError:
            is_refused = True
    if is_refused:
        raise RefusedError
    return items


def operand(cx: Context, node: ast.Expr) -> Operand:
    """The value of `node`, which must be a scalar or a tensor."""
    return as_operand(cx, value(cx, node), node)


def operands(cx: Context, nodes: Sequence[ast.Expr]) -> list[Operand]:
    return [as_operand(cx, item, node) for item, node in zip(values(cx, nodes), nodes, strict=True)]


def as_operand(cx: Context, item: Item, at: ast.Node) -> Operand:
    if isinstance(item, Operand):
        return item
    hint = ""
    if isinstance(item, Record):
        hint = f"name a field, as in `{source_text(at)}.{''.join(item.names[:1])}`"
    elif isinstance(item, tuple):
        hint = f"take it apart, as in `{source_text(at)}.0`; a tensor is written in square brackets"
    elif isinstance(item, Declared | Elem):
        hint = f"to call it, write `{source_text(at)}(...)`"
    message = f"a scalar or a tensor is needed here, not {described(item)}"
    raise cx.error("type-mismatch", message, at, hint=hint)


def binary(
    cx: Context,
    operator: str,
    left: Operand,
    right: Operand,
    at: ast.Node,
    nodes: Sequence[ast.Node] = (),
) -> Operand:
    """A binary operator on scalars or tensors. `nodes` are those of the operands."""
    if operator == "@":
        return products.matrix_product(cx, left, right, at, nodes)
    apply = partial(operators.binary, cx, operator, at=at)
    return tensors.mapped(cx, (left, right), apply, at, nodes)


def _tuple(cx: Context, node: ast.Tuple) -> Item:
    items = grouped_like(node, values(cx, node.items))
    if sum(1 for _ in leaves(items)) > limits.TUPLE_ITEMS:
        message = f"a tuple holds at most {limits.TUPLE_ITEMS} values"
        raise cx.error("program-limit", message, node, hint="use a tensor")
    return items


def _may_write(cx: Context, root: ast.Node) -> bool:
    """Whether evaluating an expression could write to a tensor."""
    return any(isinstance(node, ast.Call) and calls.may_write(cx, node) for node in ast.walk(root))
