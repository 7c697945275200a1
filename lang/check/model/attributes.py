"""`@fast`, `@associative`, `@commutative`, `@unroll` and `@trace`."""

from __future__ import annotations

from klc.lang.check.model import arguments
from klc.lang.check.model.arguments import Parameters
from klc.lang.check.model.context import Context, Scope
from klc.lang.check.model.wording import suggestion
from klc.lang.syntax import ast

Attributable = ast.Function | ast.Kernel | ast.Test

_PARAMETERS = {
    "fast": Parameters((), (), 0, "@fast"),
    "commutative": Parameters((), (), 0, "@commutative"),
    "associative": Parameters(("identity",), (), 1, "@associative(identity = 0)"),
    "unroll": Parameters((), (), 0, "@unroll"),
    "derivative": Parameters(("of",), (), 0, "@derivative(of = f)"),
    "gradient": Parameters(("of",), (), 0, "@gradient(of = k)"),
    "trace": Parameters(("label",), (), 1, '@trace("label")'),
}
_PLACES = {
    "fast": "a kernel, a function or a test",
    "commutative": "a function",
    "associative": "a function",
    "unroll": "a `for`",
    "derivative": "a function",
    "gradient": "a kernel",
    "trace": "a statement",
}
_OWN: dict[type, tuple[str, ...]] = {
    ast.Function: ("associative", "commutative", "derivative"),
    ast.Kernel: ("gradient",),
}


def find(node: Attributable, name: str) -> ast.Attribute | None:
    return next((each for each in node.attributes if each.name.name == name), None)


def is_fast(node: Attributable) -> bool:
    return find(node, "fast") is not None


def validate(cx: Context, node: Attributable) -> None:
    """Reports each attribute of a declaration that is unknown, misplaced or repeated."""
    allowed = "fast", *_OWN.get(type(node), ())
    for attribute in node.attributes:
        with cx.recovering():
            _arguments(cx, attribute, allowed)
            if find(node, attribute.name.name) is not attribute:
                raise cx.error(
                    "bad-attribute", f"`@{attribute.name.name}` is given twice", attribute
                )


def identity(cx: Context, trait: ast.Attribute) -> ast.Expr:
    """The expression in `@associative(identity = ...)`."""
    return _arguments(cx, trait, ("associative",))["identity"]


def require_no_arguments(cx: Context, attribute: ast.Attribute) -> None:
    _arguments(cx, attribute, (attribute.name.name,))


def subject(cx: Context, rule: ast.Attribute) -> ast.Name:
    """The name in `@derivative(of = f)` or `@gradient(of = k)`."""
    named = _arguments(cx, rule, (rule.name.name,))["of"]
    if not isinstance(named, ast.Name):
        raise cx.error("bad-attribute", "a rule is of a name that this file declares", named)
    return named


def trace_label(cx: Context, attribute: ast.Attribute) -> str:
    """The label in `@trace("label")`, or nothing after a fault."""
    with cx.recovering():
        label = _arguments(cx, attribute, ("trace",))["label"]
        if not isinstance(label, ast.String):
            raise cx.error("bad-attribute", "a label is text in double quotes", label)
        if (scope := cx.place.scope) not in (Scope.DEVICE, Scope.ANY):
            message, hint = (
                "`@trace` names a device-scope statement",
                "move it to the outermost loop",
            )
            raise cx.error("wrong-scope", message, attribute, f"this is {scope.value} scope", hint)
        return label.value
    return ""


def _arguments(
    cx: Context, attribute: ast.Attribute, allowed: tuple[str, ...]
) -> dict[str, ast.Expr]:
    name = attribute.name.name
    if name not in _PARAMETERS:
        hint = (
            suggestion(name, _PARAMETERS)
            or "there are `@fast`, `@associative`, `@commutative`, `@unroll` and `@trace`"
        )
        raise cx.error(
            "bad-attribute", f"there is no attribute `@{name}`", attribute.name, hint=hint
        )
    if name not in allowed:
        raise cx.error("bad-attribute", f"`@{name}` belongs above {_PLACES[name]}", attribute)
    return arguments.matched(cx, attribute, f"@{name}", _PARAMETERS[name])
