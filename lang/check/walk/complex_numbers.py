"""The operators on complex scalars, their parts, and the complex forms of `math`'s functions."""

from __future__ import annotations

from collections.abc import Iterable
from fractions import Fraction

from klc.lang.check.model import modules
from klc.lang.check.model.context import Context, RefusedError
from klc.lang.check.model.items import (
    Declared,
    Exact,
    ExactComplex,
    Item,
    Operand,
    Palette,
    PaletteEntry,
    Scalar,
    ScalarOperand,
    Untyped,
    is_static,
)
from klc.lang.check.operands import conversions
from klc.lang.check.walk import calls, operators
from klc.lang.elements import real
from klc.lang.ir.complex_arithmetic import joined, parts
from klc.lang.ir.values import Value, constant
from klc.lang.syntax import ast

OPERATORS = "+", "-", "*", "/", "**", "==", "!="
PARTS = "re", "im"
_LONGEST_PRODUCT = 4


def refused(cx: Context, name: str, at: ast.Node) -> RefusedError:
    """Reports an operator or a function that is for real numbers alone."""
    hint = "they have no order: take `abs(z)`, `z.re` or `z.im` first"
    return cx.error("bad-operand", f"`{name}` does not take complex numbers", at, hint=hint)


def part(cx: Context, element: ScalarOperand, is_imaginary: bool) -> ScalarOperand:
    """`.re` or `.im`. A real number has them too, so that generic code can take both kinds."""

    def of_exact(number: Exact) -> Exact:
        pair = (number.re, number.im) if isinstance(number, ExactComplex) else (number, Fraction())
        return pair[is_imaginary]

    def of_value(value: Value) -> Value:
        return parts(cx.builder.compute, value)[is_imaginary]

    if isinstance(element, Untyped):
        return Untyped(of_exact(element.number))
    if isinstance(element, PaletteEntry):
        return PaletteEntry(element.position, Palette(map(of_exact, element.palette.numbers)))
    value = of_value(element.value)
    digits = of_value(element.digits) if element.digits else None
    return Scalar(value, element.is_static, element.is_defaulted, digits)


def with_part(
    cx: Context, is_imaginary: bool, at: ast.Node, whole: ScalarOperand, new: ScalarOperand
) -> Scalar:
    """`whole`, with `new` for one of its parts."""
    assert isinstance(whole, Scalar)
    both = list(parts(cx.builder.compute, whole.value))
    both[is_imaginary] = conversions.convert(cx, new, real(whole.kind), at).value
    return Scalar(joined(cx.builder.compute, *both))


def binary(
    cx: Context, operator: str, left: ScalarOperand, right: ScalarOperand, at: ast.Node
) -> Value:
    """One of the `OPERATORS`, with a complex number on at least one side."""
    compute, elem = cx.builder.compute, conversions.common(cx, [left.kind, right.kind], at)
    if operator == "*" and not conversions.is_complex(left.kind):
        left, right = right, left
    a = conversions.convert(cx, left, elem, at).value
    if operator in ("*", "/") and not conversions.is_complex(right.kind):
        # A real factor has no imaginary 0 that would turn an infinite part into NaN.
        opcode, factor = operators.OPCODES[operator], conversions.convert(cx, right, real(elem), at)
        return joined(compute, *(compute(opcode, each, factor.value) for each in parts(compute, a)))
    b = conversions.convert(cx, right, elem, at).value
    if operator == "**":
        return _power(cx, a, b, is_static(right), at)
    if operator == "/":
        return _call(cx, "divide", at, a, b)
    return compute(operators.OPCODES[operator], a, b)


def overloaded(callee: Declared, arguments: Iterable[Item]) -> Declared:
    """The complex form of a function of `math`, if it has one and an argument is complex."""
    kinds = (each.kind for each in arguments if isinstance(each, Operand))
    if not (callee.module.is_library and any(map(conversions.is_complex, kinds))):
        return callee
    name = callee.qualified_name
    return (name.module == "math" and _function(name.name)) or callee


def _function(name: str) -> Declared | None:
    module = modules.library("_complex")
    assert module is not None
    node = module.definitions.get(f"complex_{name}")
    return Declared(module, node) if isinstance(node, ast.Function) else None


def _call(cx: Context, name: str, at: ast.Node, *values: Value) -> Value:
    function = _function(name)
    assert function is not None
    result = calls.call_with(cx, function, list(map(Scalar, values)), at)
    assert isinstance(result, Scalar)
    return result.value


def _power(cx: Context, base: Value, exponent: Value, is_fixed: bool, at: ast.Node) -> Value:
    power = exponent.constant if is_fixed else None
    if power is not None and power in range(_LONGEST_PRODUCT + 1):
        return operators.product_of(cx, base, int(power.real))
    if power == -1:
        return _call(cx, "divide", at, constant(base.elem, 1), base)
    return _call(cx, "sqrt", at, base) if power == 0.5 else _call(cx, "pow", at, base, exponent)
