"""Extents and `requires` conditions as formulas, which a caller evaluates without the compiler."""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce

from klc.lang.check.model.builtin import Builtin
from klc.lang.check.model.context import Context, RefusedError
from klc.lang.check.walk import constants, names, operators
from klc.lang.formula import Formula
from klc.lang.syntax import ast

_KEPT = "+", "-", "*", "//", "%", "&"
_GREATEST_POWER = 8
_ALLOWED = (
    "use dimensions, scalar parameters and constants, with `+ - * // % &`, `min`, `max`, `cdiv`, "
    "comparisons, `and`, `or` and `not`"
)


def formula(
    cx: Context, node: ast.Expr, variables: Collection[str], opaque: Collection[str]
) -> Formula:
    """A call gives numbers to the `variables`. The signature's other names are `opaque`."""

    def convert(part: ast.Expr) -> Formula:
        mentioned = {each.name for each in ast.walk(part) if isinstance(each, ast.Name)}
        if mentioned.isdisjoint(variables) and mentioned.isdisjoint(opaque):
            number = constants.number_of(constants.value(cx, part, "this part of a signature"))
            if number is not None:
                return number
        match part:
            case ast.Name(name) if name in variables:
                return name
            case ast.Unary("+", operand):
                return convert(operand)
            case ast.Unary("-", operand):
                return "-", 0, convert(operand)
            case ast.Unary("not", operand):
                return "==", convert(operand), False
            case ast.Logical(operator, left, right):
                return operator, convert(left), convert(right)
            case ast.Binary(symbol, left, right):
                if (found := _binary(symbol, convert(left), convert(right))) is not None:
                    return found
            case ast.Compare(symbols, operands):
                sides = list(map(convert, operands))
                tests: list[Formula] = [
                    (operators.MIRRORED[each], b, a) if each in operators.MIRRORED else (each, a, b)
                    for each, a, b in zip(symbols, sides, sides[1:], strict=False)
                ]
                return reduce(lambda a, b: ("and", a, b), tests)
            case ast.Call(callee, (), [_, _, *_] as given) if not any(a.name for a in given):
                values = [each.value for each in given]
                match names.peek(cx, callee), values:
                    case Builtin(name="min" | "max" as extreme), _:
                        return reduce(lambda a, b: (extreme, a, b), map(convert, values))
                    case Builtin(name="cdiv"), [left, right]:
                        return "-", 0, ("//", ("-", 0, convert(left)), convert(right))
            case ast.Invalid():
                raise RefusedError
        raise cx.error(
            "bad-signature",
            "the caller cannot work this out before the kernel runs",
            part,
            hint=_ALLOWED,
        )

    return convert(node)


def _binary(operator: str, left: Formula, right: Formula) -> Formula | None:
    if operator in _KEPT:
        return operator, left, right
    if operator in ("<<", ">>") and type(right) is int and 0 <= right < 63:
        return "*" if operator == "<<" else "//", left, 1 << right
    if (
        operator == "**"
        and type(right) is int
        and 0 < right <= _GREATEST_POWER
        and isinstance(left, str)
    ):
        factors: list[Formula] = [left] * right
        return reduce(lambda a, b: ("*", a, b), factors)
    return None
