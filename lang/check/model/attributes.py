"""Attributes such as `@fast`: where each may stand, and the arguments that it takes."""

from __future__ import annotations

from klc.lang.check.model import arguments
from klc.lang.check.model.arguments import Parameters
from klc.lang.check.model.context import Context, Scope
from klc.lang.check.model.wording import suggestion
from klc.lang.phrases import listed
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
PLACES = {
    "fast": "a kernel, a function or a test",
    "commutative": "a function",
    "associative": "a function",
    "unroll": "a `for`",
    "derivative": "a function",
    "gradient": "a kernel",
    "trace": "a statement",
    "schedule": "a statement",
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
        if is_in_device_scope(cx, attribute):
            return label.value
    return ""


def is_in_device_scope(cx: Context, attribute: ast.Attribute) -> bool:
    """Reports an attribute that is not."""
    if (scope := cx.place.scope) in (Scope.DEVICE, Scope.ANY):
        return True
    message = f"`@{attribute.name.name}` belongs above a device-scope statement"
    hint = "move it to the outermost loop"
    cx.error("wrong-scope", message, attribute, f"this is {scope.value} scope", hint)
    cx.frame.has_faults = True
    return False


def _arguments(
    cx: Context, attribute: ast.Attribute, allowed: tuple[str, ...]
) -> dict[str, ast.Expr]:
    name = attribute.name.name
    if name not in PLACES:
        hint = suggestion(name, PLACES) or f"there are {listed(f'@{each}' for each in PLACES)}"
        raise cx.error(
            "bad-attribute", f"there is no attribute `@{name}`", attribute.name, hint=hint
        )
    if name not in allowed:
        raise cx.error("bad-attribute", f"`@{name}` belongs above {PLACES[name]}", attribute)
    return arguments.matched(cx, attribute, f"@{name}", _PARAMETERS[name])
