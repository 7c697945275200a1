"""Optional tensors. Whether one is there is a compile-time choice, so an absent one has no item."""

from __future__ import annotations

from collections.abc import Mapping

from klc.lang.check.model.arguments import Given
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Callee, Item, Scalar, Tensor, truth
from klc.lang.check.model.wording import described
from klc.lang.check.operands import integers, tensors
from klc.lang.check.walk import dimensions, expressions, names, types
from klc.lang.ir.poly import ZERO
from klc.lang.ir.values import constant
from klc.lang.syntax import ast


def is_absent(cx: Context, node: ast.Expr) -> bool:
    """Whether `node` is `None`, or the name of an absent tensor."""
    if not isinstance(node, ast.Name):
        return False
    binding = cx.frame.find(node.name)
    if binding is None:
        return node.name == "None" and not names.is_known(cx, node.name)
    return binding.role == "absent"


def test(cx: Context, node: ast.IsNone) -> Scalar:
    """`x is None` or `x is not None`."""
    if is_absent(cx, node.operand):
        return truth(not node.is_negated)
    if not isinstance(item := expressions.reference(cx, node.operand), Tensor):
        message = f"only a tensor can be `None`, and this is {described(item)}"
        hint = "give a scalar a default that changes nothing, such as 0 or 1"
        raise cx.error("type-mismatch", message, node.operand, hint=hint)
    return truth(node.is_negated)


def bind_absent(cx: Context, node: Callee, given: Mapping[str, Given]) -> None:
    """Binds the optional tensors that a call left out. A dimension that only they have is 0."""
    generics = {each.name.name for each in node.generics}
    for parameter in node.parameters:
        if parameter.is_optional and parameter.name.name not in given:
            cx.bind(parameter.name, None, "absent")
            assert isinstance(parameter.type, ast.TensorType)
            for extent in parameter.type.shape:
                for name in dimensions.unbound_names(cx, node, extent):
                    if name.name not in generics:
                        cx.bind(name, integers.of_extent(cx, ZERO), "dimension")


def passed(cx: Context, parameter: ast.Parameter) -> Item:
    """What a parameter of the current frame holds, or zeros that keep an absent one's place."""
    binding = cx.frame.header[parameter.name.name]
    if binding.role != "absent":
        return binding.item
    declared = types.resolve(cx, parameter.type)
    assert isinstance(declared, types.Shaped)
    return tensors.filled(cx, declared.shape, Scalar(constant(declared.elem, 0)), parameter)
