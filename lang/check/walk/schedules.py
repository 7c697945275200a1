"""Reads `@schedule`. Whatever is wrong inside its parentheses is only a warning."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from klc.lang.advice import Advice, Option, Setting, ignored
from klc.lang.check.model import attributes
from klc.lang.check.model.context import Context, Frame, RefusedError
from klc.lang.check.model.items import Scalar
from klc.lang.check.walk import conditions, constants, formulas, names
from klc.lang.diagnostics import Diagnostic
from klc.lang.elements import Elem
from klc.lang.formula import Formula
from klc.lang.ir.ops import Opcode
from klc.lang.ir.values import Value
from klc.lang.syntax import ast

_OPERATORS = {
    Opcode.ADD: "+",
    Opcode.SUB: "-",
    Opcode.MUL: "*",
    Opcode.FLOORDIV: "//",
    Opcode.MOD: "%",
    Opcode.MIN: "min",
    Opcode.MAX: "max",
}


def record(cx: Context, node: ast.Attributed) -> None:
    """Adds the attribute of `node` to the advice of this elaboration."""
    if not attributes.is_in_device_scope(cx, node.attribute):
        return
    if not cx.place.is_reachable or any(isinstance(f.declaration, ast.Const) for f in cx.frames):
        return
    faults: list[Diagnostic] = []
    settings: dict[str, Setting] = {}
    when: Formula = True
    given: list[str] = []
    for argument in node.attribute.arguments:
        with _as_warnings(cx, faults):
            name = _name(cx, argument, given)
            given.append(name)
            if name == "when":
                when = False  # If it cannot be read, the line never applies.
                when = _condition(cx, argument.value)
            else:
                settings[name] = Setting(name, _option(cx, argument.value), cx.span(argument))
    target = settings.pop("target", None)
    if "target" in given and target is None:
        when = False
    places = cx.span(node.attribute), cx.span(ast.without_attributes(node))
    cx.advice.append(Advice(*places, target, when, tuple(settings.values()), tuple(faults)))


def adopt(cx: Context, advice: Iterable[Advice], values: Mapping[str, Value]) -> None:
    """Takes over the advice of a kernel that is spliced in, with `values` for its names."""
    for each in advice:
        cx.advice.append(replace(each, when=_in_callers_terms(cx, each.when, values) or False))


@contextmanager
def _as_warnings(cx: Context, faults: list[Diagnostic]) -> Iterator[None]:
    before, had_faults = len(cx.diagnostics), cx.frame.has_faults
    with cx.recovering():
        yield
    faults += (ignored(each.span, each.message, each.hint) for each in cx.diagnostics[before:])
    del cx.diagnostics[before:]
    cx.frame.has_faults = had_faults


def _name(cx: Context, argument: ast.Argument, given: list[str]) -> str:
    if argument.name is None:
        hint = "write `name = value`, with a name that `klc inspect` prints"
        raise cx.error("bad-attribute", "this value has no name", argument, hint=hint)
    if argument.name.name in given:
        raise cx.error("bad-attribute", f"`{argument.name.name}` is given twice", argument)
    return argument.name.name


def _option(cx: Context, node: ast.Expr) -> Option:
    if isinstance(node, ast.String):
        return node.value
    if isinstance(node, ast.Name) and not names.is_known(cx, node.name):
        message, hint = f"`{node.name}` is not defined", f'write a word as `"{node.name}"`'
        raise cx.error("unknown-name", message, node, hint=hint)
    number = constants.number_of(constants.value(cx, node, "a choice"))
    if not isinstance(number, int):
        message = "a choice is a whole number, `true`, `false` or a word in double quotes"
        raise cx.error("type-mismatch", message, node)
    return number


def _condition(cx: Context, node: ast.Expr) -> Formula:
    with cx.builder.block():
        conditions.condition(cx, node)
    values = {
        name: value
        for name in (each.name for each in ast.walk(node) if isinstance(each, ast.Name))
        if (value := _unknown_scalar(cx.frame, name))
    }
    try:
        written = formulas.formula(cx, node, values, ())
    except RefusedError:
        cx.diagnostics.pop()
    else:
        if (found := _in_callers_terms(cx, written, values)) is not None:
            return found
    hint = "as in `requires`, use dimensions, integer parameters and constants"
    raise cx.error("not-constant", "the caller cannot work this out", node, hint=hint)


def _unknown_scalar(frame: Frame, name: str) -> Value | None:
    binding = frame.find(name)
    item = binding.item if binding else None
    return item.value if isinstance(item, Scalar) and item.value.constant is None else None


def _in_callers_terms(cx: Context, formula: Formula, values: Mapping[str, Value]) -> Formula | None:
    """`formula` over the outermost kernel's integers and flags, if they decide it."""
    root = cx.frames[0].header
    inputs = {
        each.item.value: name
        for name, each in root.items()
        if each.role in ("dimension", "parameter") and isinstance(each.item, Scalar)
    }

    def convert(part: Formula | Value) -> Formula | None:
        match part:
            case str():
                return convert(values[part]) if part in values else None
            case (operator, left, right):
                return applied(operator, left, right)
            case Value(constant=None, elem=elem) if part in inputs:
                is_whole = (elem.is_int and elem is not Elem.U64) or elem is Elem.BOOL
                return inputs[part] if is_whole else None
            case Value(constant=None, definition=op) if op and part.elem is Elem.I64:
                if op.opcode is Opcode.CAST:
                    return convert(op.args[0])
                return applied(_OPERATORS[op.opcode], *op.args) if op.opcode in _OPERATORS else None
        number = part.constant if isinstance(part, Value) else part
        return number if isinstance(number, int) and abs(number) < 1 << 63 else None

    def applied(operator: str, *sides: Formula | Value) -> Formula | None:
        left, right = map(convert, sides)
        return None if left is None or right is None else (operator, left, right)

    return convert(formula)
