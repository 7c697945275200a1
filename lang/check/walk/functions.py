"""Functions as values: those declared in a body, and those passed as parameters or generics."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from klc.lang.check.model import attributes, expansion
from klc.lang.check.model.builtin import Builtin
from klc.lang.check.model.context import Binding, Context, Frame, RefusedError
from klc.lang.check.model.items import Closure, Declared, Item, Tensor, map_leaves
from klc.lang.check.model.wording import described, source_text
from klc.lang.check.walk import expressions, headers
from klc.lang.elements import Elem
from klc.lang.source import Span
from klc.lang.syntax import ast

_TARGET = "the function passed"
"""No program can spell this name."""


def declare(cx: Context, written: ast.Function) -> None:
    """A `fn` in a body."""
    module = cx.frame.module
    node = expansion.of_header(module, written, cx.frame.find)
    if rule := attributes.find(node, "derivative"):
        raise cx.error("bad-attribute", "a rule and its function go at the top of a file", rule)
    own = {each.name.name for each in (*node.generics, *node.parameters)}
    surroundings = _surroundings(cx.frame, own)
    function = Declared(module, node, Closure(surroundings, cx.frame.default_float))
    # So that a call of itself is refused as recursion.
    if node.name.name not in own:
        surroundings[node.name.name] = Binding(function, node.name, "let")
    with cx.within(frame := Frame(module, node, closure=function.closure)):
        headers.validate(cx, node)
    if frame.has_faults:
        raise RefusedError
    cx.bind(node.name, function, "let")


def require_callable(cx: Context, item: Item, name: str, at: ast.Node) -> Item:
    """`item`, which is given for the function `name`. A type stands for its cast."""
    if isinstance(item, Declared | Builtin | Elem):
        return item
    hint = f"pass it without a call: `{source_text(at.callee)}`" if isinstance(at, ast.Call) else ""
    message = f"`{name}` is a function, and this is {described(item)}"
    raise cx.error("type-mismatch", message, at, hint=hint)


def as_declared(cx: Context, parameter: ast.Parameter, item: Item, at: ast.Node) -> Item:
    """The argument of a function parameter, in the callee's frame.

    Where the parameter has types, it is a function with those types, which calls the argument.
    """
    written = parameter.type
    assert isinstance(written, ast.FunctionType)
    require_callable(cx, item, parameter.name.name, at)
    if written.parameters is None:
        return item
    # An argument that does not fit the parameter's types is at fault, so the call stands there.
    span, target = at.span, ast.Name(_TARGET, span=at.span)
    arguments = (ast.Argument(None, name, span=span) for name in _names(written, span))
    call = ast.Call(target, (), tuple(arguments), span=span)
    step = ast.Return(call, span=span) if written.result else ast.CallStatement(call, span=span)
    return _with_types(cx, parameter, step, {_TARGET: Binding(item, target, "let")})


def bind_unknown(cx: Context, parameter: ast.Parameter) -> None:
    """Binds a function parameter, to check a function apart from its callers."""
    written = parameter.type
    assert isinstance(written, ast.FunctionType)
    if written.parameters is None:
        cx.bind(parameter.name, None, "refused")
        return
    # A body that never ends has any result type.
    span = written.span
    endless = ast.While(ast.Bool(True, span=span), ast.Block((), span=span), span=span)
    cx.bind(parameter.name, _with_types(cx, parameter, endless, {}), "parameter")


def spelled(cx: Context, text: str, at: ast.Node) -> Item:
    """The function that a caller names from outside, as `relu` or `nn.silu`."""
    first, *members = (ast.Name(word, span=at.span) for word in text.split("."))
    node: ast.Expr = first
    for member in members:
        node = ast.Member(node, member, span=at.span)
    with cx.within(cx.frame_of(cx.frame.module)):
        return expressions.reference(cx, node)


def _names(written: ast.FunctionType, span: Span) -> list[ast.Name]:
    places = range(1, len(written.parameters or ()) + 1)
    return [ast.Name(f"argument {place}", span=span) for place in places]


def _with_types(
    cx: Context, parameter: ast.Parameter, step: ast.Stmt, extra: dict[str, Binding]
) -> Declared:
    written, frame = parameter.type, cx.frame
    assert isinstance(written, ast.FunctionType)
    pairs = zip(_names(written, written.span), written.parameters or (), strict=True)
    parameters = tuple(ast.Parameter(*pair, False, None, span=pair[1].span) for pair in pairs)
    body = ast.Block((step,), span=replace(parameter.span, start=parameter.span.end))
    node = ast.Function(parameter.name, (), parameters, written.result, body, span=parameter.span)
    closure = Closure(_surroundings(frame, ()) | extra, frame.default_float)
    return Declared(frame.module, node, closure)


def _surroundings(frame: Frame, hidden: Collection[str]) -> dict[str, Binding]:
    """The names that a function declared here can see. It writes none, and reads no variable."""

    def seen(binding: Binding) -> Binding:
        if binding.role in ("var", "result"):
            return replace(binding, item=None, role="outer variable")
        return replace(binding, item=map_leaves(read_only, binding.item))

    def read_only(item: Item) -> Item:
        return replace(item, is_writable=False) if isinstance(item, Tensor) else item

    scopes = [frame.closure.bindings if frame.closure else {}, *frame.scopes]
    return {
        name: seen(each) for scope in scopes for name, each in scope.items() if name not in hidden
    }
