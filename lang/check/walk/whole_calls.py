"""Keeps in the IR the calls that mean more than their bodies show.

The body of `exp` is a polynomial and a bitcast, from which no pass could tell that it is an
exponential, nor what its derivative is.
"""

from __future__ import annotations

from collections.abc import Sequence

from klc.lang.check.model.context import Context, ElaboratedFunction, Frame
from klc.lang.check.model.items import Declared, Item, Scalar, Tensor, Untyped, Variable
from klc.lang.check.operands import tensors, views
from klc.lang.check.walk import bodies
from klc.lang.elements import Elem
from klc.lang.ir.ops import Compute, Function, GenericValue, KernelCall
from klc.lang.ir.traverse import computes_only
from klc.lang.ir.values import Lazy, Value
from klc.lang.syntax import ast


def function_call(cx: Context, callee: Declared, node: ast.Function) -> Scalar | None:
    """A `Call`, or None if the function is to be inlined. Its frame is current, and bound.

    The library's public functions from floats to a float stay whole. Other results, and those of
    constant arguments, can matter to a shape or a proof, which see only what is inlined.
    """
    if not (callee.module.offers(node.name.name) and node.result):
        return None
    given = [_bound(cx.frame, each.name) for each in node.parameters]
    args = tuple(each.value for each in given if isinstance(each, Scalar) and each.kind.is_float)
    if len(args) < len(given) or all(arg.constant is not None for arg in args):
        return None
    key = node, _generics(cx.frame, node), cx.builder.fast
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
    body = tuple(written)
    if not (isinstance(result, Scalar) and result.kind.is_float and computes_only(body)):
        return None
    # `sqrt`, `floor` and their like are named well enough by their opcodes.
    if all(isinstance(op, Compute) and op.args == parameters for op in body):
        return None
    return Function(callee.qualified_name, parameters, body, result.value)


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
    if any(each.mutable for each in node.parameters) or not any(h.elem.is_float for h in holders):
        return
    args = tuple(_argument(cx, _bound(cx.frame, each.name), each) for each in node.parameters)
    generics = _generics(cx.frame, node)
    cx.builder.emit(
        KernelCall(callee.qualified_name, generics, args, holders, cx.frame.call or node.span)
    )


def _argument(cx: Context, item: Item, at: ast.Node) -> Value | Lazy:
    if isinstance(item, Tensor):
        tensor = item
        item = tensors.tabulate(cx, item.shape, lambda index: views.read(cx, tensor, index, at), at)
    if isinstance(item, Scalar):
        return item.value
    assert isinstance(item, Tensor) and isinstance(item.origin, Lazy)
    return item.origin


def _generics(frame: Frame, node: ast.Function | ast.Kernel) -> tuple[GenericValue, ...]:
    def plain(item: Item) -> GenericValue:
        if isinstance(item, Scalar):
            return bool(item.value.constant)
        assert isinstance(item, Elem | Untyped)
        return item if isinstance(item, Elem) else item.number

    return tuple(plain(_bound(frame, each.name)) for each in node.generics)


def _bound(frame: Frame, name: ast.Name) -> Item:
    """What a name in the declaration's header stands for."""
    return frame.scopes[0][name.name].item
