"""Keeps in the IR the calls that mean more than their bodies show.

The body of `exp` is a polynomial and a bitcast, from which no pass could tell that it is an
exponential, nor what its derivative is.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from klc.lang.check.model.builtin import Builtin
from klc.lang.check.model.context import Context, ElaboratedFunction, Frame
from klc.lang.check.model.items import (
    Declared,
    ExactComplex,
    Item,
    Scalar,
    Tensor,
    Untyped,
    Variable,
)
from klc.lang.check.operands import tensors, views
from klc.lang.check.walk import bodies, gradients, optionals
from klc.lang.elements import Elem, real
from klc.lang.ir.complex_splitting import split_inside
from klc.lang.ir.ops import Compute, Function, GenericValue, KernelCall, QualifiedName
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import computes_only
from klc.lang.ir.values import Lazy, Value
from klc.lang.syntax import ast


def function_call(cx: Context, callee: Declared, node: ast.Function) -> Scalar | None:
    """A `Call`, or None if the function is to be inlined. Its frame is current, and bound.

    A function with a `@derivative` stays whole, and so do the library's public ones from floats to
    a float. Other results, and those of constant arguments, can matter to a shape or a proof,
    which see only what is inlined.
    """
    has_rule = callee.module.has_rule(node)
    if callee.closure or not (has_rule or (callee.module.offers(node.name.name) and node.result)):
        return None
    given = [cx.frame.header[each.name.name].item for each in node.parameters]
    args = tuple(each.value for each in given if isinstance(each, Scalar))
    if has_rule and any(arg.elem.is_complex for arg in args):
        raise gradients.unfit_for_rule(cx, node.name)
    floats = [arg for arg in args if arg.elem.is_float]
    is_fit = len(floats) == len(given) or (has_rule and len(args) == len(given))
    if not is_fit or all(arg.constant is not None for arg in floats):
        return None
    key = node, tuple(map(_generic_key, generics_of(cx.frame, node))), cx.builder.fast
    if known := cx.functions.get(key):
        # Each call will be inlined in the end, so each counts towards the limits.
        cx.count_inlined(known.calls, known.expressions)
    else:
        calls, expressions = cx.inlined_calls, cx.inlined_expressions
        known = cx.functions[key] = ElaboratedFunction(
            _elaborated(cx, callee, node, args),
            cx.inlined_calls - calls,
            cx.inlined_expressions - expressions,
        )
    if known.function is None:
        return None
    return Scalar(cx.builder.call(known.function, args, cx.site(node)))


def _generic_key(chosen: GenericValue) -> tuple[object, ...]:
    """To Python 1, 1.0 and `true` are equal, and so are 0.0 and -0.0, but not to a function."""
    return type(chosen), chosen, isinstance(chosen, float) and math.copysign(1, chosen)


def _elaborated(
    cx: Context, callee: Declared, node: ast.Function, args: Sequence[Value]
) -> Function | None:
    """The function for unknown arguments, unless it is unfit for a `Call` or has no need of one."""
    pairs = list(zip(node.parameters, args, strict=True))
    parameters = tuple(Value(arg.elem, each.name.name) for each, arg in pairs)
    with cx.apart() as written, cx.scope():
        for each, value in zip(node.parameters, parameters, strict=True):
            cx.bind(each.name, Scalar(value), "parameter")
        result = bodies.function(cx, node, {})
    body, derivative = tuple(written), gradients.derivative(cx, callee, parameters)
    if not (isinstance(result, Scalar) and result.kind.is_float and computes_only(body)):
        if derivative:
            raise gradients.unfit_for_rule(cx, node.name)
        return None
    # `sqrt`, `floor` and their like are named well enough by their opcodes.
    if not derivative and all(isinstance(op, Compute) and op.args == parameters for op in body):
        return None
    body, [value] = split_inside(body, [result.value])
    return Function(callee.qualified_name, parameters, body, value, derivative)


def record_kernel_call(
    cx: Context, callee: Declared, node: ast.Kernel, results: Sequence[Item]
) -> None:
    """Writes the `KernelCall` for a body that has just been inlined, in the current frame.

    Only a kernel that changes no argument, and gives some floats, is a function to differentiate.
    """
    holders = tuple(
        each.cell if isinstance(each, Variable) else views.memory(each)
        for each in results
        if isinstance(each, Variable | Tensor)
    )
    if any(each.mutable for each in node.parameters):
        return
    if not any(real(holder.elem).is_float for holder in holders):
        return
    args = tuple(argument(cx, optionals.passed(cx, each), each) for each in node.parameters)
    if any(each.elem.is_complex for each in (*args, *holders)):
        if cx.is_for_gradient and callee.module.has_rule(node):
            message = f"the `@gradient` of `{node.name.name}` cannot serve a kernel that calls it"
            hint = "pass complex numbers as two floats, or give the caller a `@gradient` too"
            raise cx.error("not-differentiable", message, node.name, hint=hint)
        return
    name, generics = callee.qualified_name, generics_of(cx.frame, node)
    span = cx.frame.call or node.span
    dimensions, gradient = dimensions_of(cx.frame), gradients.own_gradient(cx, node)
    cx.builder.emit(KernelCall(name, generics, args, holders, span, dimensions, gradient))


def dimensions_of(frame: Frame) -> tuple[tuple[str, Poly], ...]:
    """The extent that a call has bound to each dimension, by name."""
    return tuple(
        (name, Poly.of(binding.item.value))
        for name, binding in frame.header.items()
        if binding.role == "dimension" and isinstance(binding.item, Scalar)
    )


def argument(cx: Context, item: Item, at: ast.Node) -> Value | Lazy:
    """An argument of a kernel, as the IR names it."""
    if isinstance(item, Tensor):
        tensor = item
        item = tensors.tabulate(cx, item.shape, lambda index: views.read(cx, tensor, index, at), at)
    if isinstance(item, Scalar):
        return item.value
    assert isinstance(item, Tensor) and isinstance(item.origin, Lazy)
    return item.origin


def generics_of(frame: Frame, node: ast.Function | ast.Kernel) -> tuple[GenericValue, ...]:
    """What a call has chosen for each generic, in order."""

    def plain(item: Item) -> GenericValue:
        if isinstance(item, Scalar):
            return bool(item.value.constant)
        if isinstance(item, Declared):
            return item.qualified_name
        if isinstance(item, Builtin):
            return QualifiedName("", item.name)
        assert isinstance(item, Elem | Untyped)
        if isinstance(item, Elem):
            return item
        assert not isinstance(item.number, ExactComplex)
        return item.number

    return tuple(plain(frame.header[each.name.name].item) for each in node.generics)
