"""Calls: casts, built-in functions, and declared functions and kernels, which are inlined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from klc.lang.check.model import arguments, attributes, limits
from klc.lang.check.model.arguments import Given, Parameters
from klc.lang.check.model.builtin import Builtin, Invocation
from klc.lang.check.model.context import Context, Frame, Scope
from klc.lang.check.model.items import Callee, Declared, Item, Scalar, Tensor, shape_of
from klc.lang.check.model.wording import described, source_text
from klc.lang.check.operands import tensors
from klc.lang.check.walk import (
    bodies,
    complex_numbers,
    expressions,
    generics,
    names,
    optionals,
    parameters,
    types,
    whole_calls,
)
from klc.lang.elements import Elem
from klc.lang.ir.complex_arithmetic import RealsOnlyError
from klc.lang.ir.ops import Index
from klc.lang.ir.values import Value
from klc.lang.syntax import ast


def call(cx: Context, node: ast.Call) -> Item:
    """The result of any call."""
    callee = expressions.reference(cx, node.callee)
    if isinstance(callee, Declared):
        return _call_declared(cx, callee, node)
    if not isinstance(callee, Builtin | Elem):
        hint = "subscripts go in square brackets" if isinstance(callee, Tensor) else ""
        binding = cx.frame.find(node.callee.name) if isinstance(node.callee, ast.Name) else None
        also = [(binding.name, "declared here")] if binding else []
        message = f"`{source_text(node.callee)}` is {described(callee)}, not a function"
        raise cx.error("type-mismatch", message, node.callee, hint=hint, also=also)
    if node.generics:
        raise cx.error("bad-generic", f"{described(callee)} has no generics", node.generics[0])
    if isinstance(callee, Elem):
        expected = Parameters(["x"], (), 1, f"{callee}(x)")
        source = arguments.matched(cx, node, str(callee), expected)["x"]
        return tensors.retyped(cx, expressions.operand(cx, source), callee, node, is_cast=True)
    expected = callee.parameters_for(node)
    invocation = Invocation(callee.name, node, arguments.matched(cx, node, callee.name, expected))
    try:
        return callee.run(cx, invocation)
    except RealsOnlyError:
        raise complex_numbers.refused(cx, callee.name, node) from None


def library_call(cx: Context, name: str, values: Sequence[Value], at: ast.Node) -> Value:
    """Calls a function of `math` that does the work of an operator."""
    result = call_with(cx, names.library_function(cx, name), list(map(Scalar, values)), at)
    assert isinstance(result, Scalar)
    return result.value


def call_with(cx: Context, function: Declared, items: Sequence[Item], at: ast.Node) -> Item:
    """A call that the checker makes itself, with every argument, and mapping over none."""
    pairs = zip(function.node.parameters, items, strict=True)
    given = {parameter.name.name: Given(item, at) for parameter, item in pairs}
    firm_uses = cx.firm_uses
    result = inline(cx, function, enter(cx, function, given, {}, at), given, at)
    cx.firm_uses = firm_uses
    return result


def may_write(cx: Context, node: ast.Call) -> bool:
    """Whether the callee could change a tensor. Nothing is evaluated or reported."""
    match names.peek(cx, node.callee):
        case Declared(node=declaration):
            return any(parameter.mutable for parameter in declaration.parameters)
        case Builtin(writes=writes):
            return writes
    return False


def _call_declared(cx: Context, callee: Declared, node: ast.Call) -> Item:
    declaration = callee.node
    name, declared = declaration.name.name, declaration.parameters
    if isinstance(declaration, ast.Kernel) and cx.place.scope not in (Scope.DEVICE, Scope.ANY):
        raise cx.error(
            "wrong-scope",
            f"`{name}` is a kernel, which only device scope can call",
            node,
            f"this is {cx.place.scope.value} scope",
            "call it outside the loop, or make it a `fn`",
        )
    written = [each.name.name for each in declared]
    optional = [each.name.name for each in declared if each.default]
    expected = Parameters(written, optional, len(written), f"{name}({', '.join(written)})")
    nodes = arguments.matched(cx, node, name, expected)
    for key in (each.name.name for each in declared if each.is_optional):
        if key in nodes and optionals.is_absent(cx, nodes[key]):
            del nodes[key]
    items = expressions.values(cx, list(nodes.values()))
    given = {key: Given(item, at) for (key, at), item in zip(nodes.items(), items, strict=True)}
    named = generics.named(cx, declaration, node.generics)
    firm_uses = cx.firm_uses
    result = _applied(cx, complex_numbers.overloaded(callee, items), given, named, node)
    if _follows_arguments(declaration):
        cx.firm_uses = firm_uses
    return result


def _follows_arguments(node: Callee) -> bool:
    """Whether its result has no type but what its type generics give it."""
    own = {each.name.name for each in node.generics if isinstance(each, ast.TypeParameter)}
    if not (isinstance(node, ast.Function) and node.result):
        return False
    return all(generics.element_name(leaf, True) in own for leaf in types.leaf_types(node.result))


def _applied(
    cx: Context,
    callee: Declared,
    given: Mapping[str, Given],
    named: Mapping[str, Given],
    node: ast.Call,
) -> Item:
    """The result of the call, which is made for each element of the tensors that it maps over."""
    declaration, frame = callee.node, enter(cx, callee, given, named, node)
    parts = parameters.parts_of(cx, frame, declaration, given)
    mapped = (
        [] if isinstance(declaration, ast.Kernel) else [part for part in parts if part.is_mapped]
    )
    if not mapped:
        return inline(cx, callee, frame, given, node)

    def at_index(index: Index) -> Item:
        picked = [
            replace(part, item=tensors.element(cx, part.item, index, part.node))
            if part.is_mapped
            else part
            for part in parts
        ]
        return inline(cx, callee, frame, parameters.regrouped(given, picked), node)

    shapes, places = [shape_of(part.item) for part in mapped], [part.node for part in mapped]
    return tensors.generate(cx, tensors.joint_shape(cx, shapes, node, places), at_index, node)


def enter(
    cx: Context,
    callee: Declared,
    given: Mapping[str, Given],
    named: Mapping[str, Given],
    at: ast.Node,
) -> Frame:
    """A frame for one call, in which the callee's types are known."""
    node, span = callee.node, cx.span(at)
    passed = (each.item for each in (*given.values(), *named.values()))
    functions = tuple((each.node, each.closure) for each in passed if isinstance(each, Declared))
    hint = "there is no recursion, since every call is inlined: write a loop"
    cx.forbid_recursion(node, at, hint, functions)
    if len(cx.frames) > limits.CALL_DEPTH:
        raise cx.limit(f"calls here go more than {limits.CALL_DEPTH} deep", "every call is inlined")
    is_library_function = callee.module.is_library and isinstance(node, ast.Function)
    frame = Frame(
        callee.module, node, at, span, (cx.frame.blamed or span) if is_library_function else None
    )
    frame.closure, frame.functions = callee.closure, functions
    generics.choose(cx, frame, node, given, named, at)
    with cx.within(frame):
        frame.default_float = types.default_float(cx, parameters.signature_types(node))
    return frame


def inline(
    cx: Context, callee: Declared, frame: Frame, given: Mapping[str, Given], at: ast.Node
) -> Item:
    """The result of a call whose frame `enter` has made. Writes its body, or a `Call`."""
    builder, node = cx.builder, callee.node
    cx.count_inlined(calls=1)
    batches = parameters.bind(cx, frame, node, given, at)
    with builder.fast_math(builder.fast or attributes.is_fast(node)):
        if isinstance(node, ast.Kernel):
            return bodies.called_kernel(cx, frame, callee, node, batches, at)
        with cx.within(frame):
            return whole_calls.function_call(cx, callee, node) or bodies.function(cx, node, batches)
