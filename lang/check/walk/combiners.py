"""The user's functions as operators of reductions and scans."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from klc.lang.check.model import attributes, patterns
from klc.lang.check.model.arguments import Given
from klc.lang.check.model.builtin import Builtin
from klc.lang.check.model.context import Context, Scope
from klc.lang.check.model.items import (
    Declared,
    ElemKind,
    ExactComplex,
    Item,
    Scalar,
    Tensor,
    Untyped,
    UntypedKind,
    grouped_like,
    leaves,
    nesting,
    shape_of,
    shaped_like,
)
from klc.lang.check.model.wording import described
from klc.lang.check.operands import conversions, tensors
from klc.lang.check.operands.reductions import Contribution
from klc.lang.check.walk import calls, constants, expressions, operators, types
from klc.lang.elements import Elem, wide
from klc.lang.ir import operators as algebra
from klc.lang.ir.ops import Index, Operator
from klc.lang.ir.traverse import computes_only, defined_in, free_values
from klc.lang.ir.values import Value
from klc.lang.syntax import ast


@dataclass(frozen=True)
class Combination:
    """An operator, with the tensor or tuple of tensors that it is to combine."""

    operator: Operator
    model: Item
    shape: Index
    term: Contribution


def commutes(function: Declared) -> bool:
    """Whether the function says that it is both associative and commutative."""
    return all(attributes.find(function.node, name) for name in ("associative", "commutative"))


def applied_to(cx: Context, operator_node: ast.Expr, node: ast.Expr) -> Combination:
    """The operator and the operand of `reduce` or `scan`."""
    combiner, item = expressions.values(cx, (operator_node, node))
    sources = [expressions.as_operand(cx, leaf, node) for leaf in leaves(item)]
    shape = tensors.joint_shape(cx, [shape_of(source) for source in sources], node)
    if not shape:
        message = f"a tensor or a tuple of tensors is needed here, not {described(item)}"
        raise cx.error("type-mismatch", message, node)
    elems = [wide(conversions.default(cx, source.kind)) for source in sources]
    match combiner:
        case Builtin(name="min" | "max") if isinstance(item, Tensor):
            opcode = operators.opcode_on(operators.OPCODES[combiner.name], elems[0])
            operator = algebra.builtin(opcode, elems[0])
        case Declared():
            operator = of_function(
                cx, combiner, item, [source.kind for source in sources], operator_node
            )
        case _:
            hint = "pass `min`, `max`, or a function marked `@associative(identity = ...)`"
            raise cx.error(
                "bad-operator",
                f"{described(combiner)} is not an operator",
                operator_node,
                hint=hint,
            )

    nodes = patterns.leaf_nodes(item, node)

    def term(index: Index) -> list[Value]:
        return [
            conversions.convert(cx, tensors.element(cx, source, index, node), elem, at).value
            for source, elem, at in zip(sources, operator.elems, nodes, strict=True)
        ]

    return Combination(operator, item, shape, term)


def of_function(
    cx: Context, function: Declared, model: Item, kinds: Sequence[ElemKind], at: ast.Node
) -> Operator:
    """`function` on values that nest like `model`, whose leaves are of these kinds."""
    node = function.node
    name, trait = node.name.name, attributes.find(node, "associative")
    if trait is None:
        hint = f"put `@associative(identity = ...)` above `{name}`, if that is true of it"
        message = f"`{name}` does not say that it is associative"
        raise cx.error("bad-operator", message, at, hint=hint, also=[(node.name, "declared here")])
    sample = Given(shaped_like(model, (_sample(kind) for kind in kinds)), at)
    with cx.apart():
        frame = calls.enter(
            cx, function, {each.name.name: sample for each in node.parameters}, {}, at
        )
        with cx.within(frame):
            identity = identity_of(cx, node, trait)
    if nesting(identity) != nesting(model):
        message = f"`{name}` combines {described(identity)}, and this is {described(model)}"
        raise cx.error("bad-operator", message, at)
    neutral = tuple(leaf.value for leaf in leaves(identity) if isinstance(leaf, Scalar))
    left, right = (tuple(Value(value.elem) for value in neutral) for _ in range(2))
    given = {
        parameter.name.name: Given(shaped_like(model, map(Scalar, side)), at)
        for parameter, side in zip(node.parameters, (left, right), strict=True)
    }
    with cx.apart() as body, cx.moved(scope=Scope.LANE, plane_loop=None):
        result = calls.inline(cx, function, frame, given, at)
        declared = _type_of(identity)
        results = [
            leaf.value
            for leaf in leaves(types.conform(cx, result, declared, at))
            if isinstance(leaf, Scalar)
        ]
    if not computes_only(tuple(body)):
        hint = "it may run any number of times: keep `assert`, `print` and tensors out of it"
        raise cx.error(
            "bad-operator", f"`{name}` does more than compute with scalars", at, hint=hint
        )
    used = {*free_values(tuple(body)), *results} - {*left, *right} - defined_in(tuple(body))
    if any(value.constant is None for value in used):
        message = f"`{name}` reads a value from around it that is not a constant"
        raise cx.error("bad-operator", message, at, hint="carry the value in its operands")
    return Operator(
        function.qualified_name,
        left,
        right,
        tuple(body),
        tuple(results),
        neutral,
        commutes(function),
    )


def identity_of(cx: Context, node: ast.Function | ast.Kernel, trait: ast.Attribute) -> Item:
    """The identity, typed as both parameters are. The function's frame is the current one."""
    written = attributes.identity(cx, trait)
    plain = [
        each
        for each in node.parameters
        if not any(isinstance(leaf, ast.TensorType) for leaf in types.leaf_types(each.type))
    ]
    declared = [types.resolve(cx, each.type) for each in plain]
    if isinstance(node, ast.Function) and node.result:
        declared.append(types.resolve(cx, node.result))
    if len(plain) != 2 or len(node.parameters) != 2 or len(set(declared)) != 1:
        message = "an operator takes two values of one type, scalar or tuple, and gives that type"
        raise cx.error("bad-operator", message, node.name)
    return types.conform(cx, constants.value(cx, written, "an identity"), declared[0], written)


def _sample(kind: ElemKind) -> Item:
    """A scalar of this kind, from which to infer generics."""
    if kind is UntypedKind.COMPLEX:
        return Untyped(ExactComplex.of(0))
    if isinstance(kind, Elem):
        return Scalar(Value(kind))
    return Untyped(0 if kind is UntypedKind.INT else Fraction())


def _type_of(item: Item) -> types.ResolvedType:
    if isinstance(item, tuple):
        return grouped_like(item, map(_type_of, item))
    assert isinstance(item, Scalar)
    return types.Shaped(item.kind)
