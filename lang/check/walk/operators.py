"""The operators, on scalars. Untyped operands give an untyped result for as long as they can."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from klc.lang.check.model import limits, precision
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    Exact,
    Palette,
    PaletteEntry,
    Scalar,
    ScalarOperand,
    Untyped,
    is_static,
)
from klc.lang.check.model.wording import described, source_text
from klc.lang.check.operands import exact
from klc.lang.check.operands.conversions import cast, is_complex, is_float, widened, working
from klc.lang.check.walk import calls, complex_numbers
from klc.lang.elements import Elem
from klc.lang.ir.ops import Opcode
from klc.lang.ir.values import Value, constant
from klc.lang.syntax import ast

OPCODES = {
    "+": Opcode.ADD,
    "-": Opcode.SUB,
    "*": Opcode.MUL,
    "/": Opcode.DIV,
    "//": Opcode.FLOORDIV,
    "%": Opcode.MOD,
    "&": Opcode.AND,
    "|": Opcode.OR,
    "^": Opcode.XOR,
    "<<": Opcode.SHL,
    ">>": Opcode.SHR,
    "min": Opcode.MIN,
    "max": Opcode.MAX,
    "==": Opcode.EQ,
    "!=": Opcode.NE,
    "<": Opcode.LT,
    "<=": Opcode.LE,
}
BITWISE = ("&", "|", "^")
_SHIFTS = ("<<", ">>")
MIRRORED = {">": "<", ">=": "<="}
_ON_BOOLS = {Opcode.MIN: Opcode.AND, Opcode.MAX: Opcode.OR}
_FLOAT_HELPERS = {"//": "_float_floordiv", "%": "_float_mod"}
_LONGEST_PRODUCT = 64
_LONGEST_FLOAT_PRODUCT = 4
"""A longer one would lose more than `pow` does."""
_ROOT_POWERS = (-4, -3, -2.5, -2, -1.5, -0.5, 1.5, 2.5)
"""A root, products and a division give these with no more error than `pow` is allowed."""


def unary(cx: Context, operator: str, operand: ScalarOperand, at: ast.Node) -> ScalarOperand:
    """`-`, `+` or `~`."""
    if operator == "~" and is_complex(operand.kind):
        raise complex_numbers.refused(cx, operator, at)
    if operator == "~" and is_float(operand.kind):
        raise cx.error("bad-operand", "`~` takes integers and `bool`, not floats", at)
    if operator != "~" and operand.kind is Elem.BOOL:
        hint = "write `not` or `~` to invert it, or cast it to a number"
        raise cx.error("bad-operand", f"`{operator}` takes a number, not `bool`", at, hint=hint)
    if not isinstance(operand, Scalar):
        return _mapped(partial(exact.unary, operator), operand)
    value = widened(cx, operand, at)
    if operator != "+":
        value = cx.builder.compute(Opcode.NEG if operator == "-" else Opcode.NOT, value)
    digits = _digits(partial(unary, cx, operator, at=at), value, operand)
    return Scalar(value, operand.is_static, digits=digits)


def binary(
    cx: Context, operator: str, left: ScalarOperand, right: ScalarOperand, at: ast.Node
) -> ScalarOperand:
    """A comparison, `min`, `max`, or any binary operator but `@`."""
    require_operands(cx, operator, left, right, at)
    has_complex = is_complex(left.kind) or is_complex(right.kind)
    is_exact = not (has_complex and operator == "**")
    if is_exact and (folded := _untyped(cx, operator, left, right, at)) is not None:
        return cast(cx, folded, Elem.BOOL, at) if operator in exact.COMPARISONS else folded
    if has_complex:
        value = complex_numbers.binary(cx, operator, left, right, at)
    elif operator in _SHIFTS:
        value = _shift(cx, operator, left, right, at)
    else:
        a, b = working(cx, (left, right), at)
        value = _typed(cx, operator, a, b, is_static(right), at)
    is_known = is_static(left) and is_static(right) and value.constant is not None
    digits = _digits(partial(binary, cx, operator, at=at), value, left, right)
    return Scalar(value, is_known, digits=digits)


def _digits(
    apply: Callable[..., ScalarOperand], result: Value, *operands: ScalarOperand
) -> Value | None:
    """The result in `f64`, if its floats come from constants that have those digits."""
    full = precision.full_operands(*operands) if result.elem in precision.DOUBLED else None
    again = full and apply(*full)
    return again.value if isinstance(again, Scalar) else None


def opcode_on(opcode: Opcode, elem: Elem) -> Opcode:
    """`opcode`, or the one that does its work on `bool`."""
    return _ON_BOOLS.get(opcode, opcode) if elem is Elem.BOOL else opcode


def require_operands(
    cx: Context, operator: str, left: ScalarOperand, right: ScalarOperand, at: ast.Node
) -> None:
    """Refuses operands of a kind that `operator` does not take."""
    if is_complex(left.kind) or is_complex(right.kind):
        if operator not in complex_numbers.OPERATORS:
            raise complex_numbers.refused(cx, operator, at)
        return
    has_float = is_float(left.kind) or is_float(right.kind)
    if has_float and operator in BITWISE + _SHIFTS:
        hint = "for a power write `**`" if operator == "^" else ""
        if operator in ("&", "|"):
            hint = (
                f"`{operator}` binds tighter than a comparison: write `(a < b) {operator} (c < d)`"
            )
        found = described(left if is_float(left.kind) else right)
        raise cx.error("bad-operand", f"`{operator}` takes integers, not {found}", at, hint=hint)
    takes_bools = operator in (*BITWISE, *exact.COMPARISONS, "min", "max")
    if left.kind is right.kind is Elem.BOOL and not takes_bools:
        hint = "cast one side, as in `i32(a)`, or combine conditions with `&` and `|`"
        raise cx.error("bad-operand", f"`{operator}` needs a number on one side", at, hint=hint)
    if operator == "/" and not has_float:
        a, b = map(source_text, (at.left, at.right)) if isinstance(at, ast.Binary) else "ab"
        raise cx.error(
            "integer-division",
            "`/` does not divide two integers",
            at,
            hint=f"write `//` to round down, or make one side a float: `f32({a}) / {b}`",
        )


def _mapped(
    change: Callable[[Exact], Exact], operand: Untyped | PaletteEntry
) -> Untyped | PaletteEntry:
    if isinstance(operand, Untyped):
        return Untyped(change(operand.number))
    return PaletteEntry(operand.position, Palette(map(change, operand.palette.numbers)))


def _untyped(
    cx: Context, operator: str, left: ScalarOperand, right: ScalarOperand, at: ast.Node
) -> Untyped | PaletteEntry | None:
    try:
        match left, right:
            case Untyped() | PaletteEntry(), Untyped(number):
                return _mapped(lambda each: exact.apply(operator, each, number), left)
            case Untyped(number), PaletteEntry():
                return _mapped(lambda each: exact.apply(operator, number, each), right)
            case PaletteEntry(position, a), PaletteEntry(other, b) if position is other:
                pairs = zip(a.numbers, b.numbers, strict=False)
                return PaletteEntry(
                    position, Palette(exact.apply(operator, *pair) for pair in pairs)
                )
    except OverflowError:
        raise cx.error(
            "program-limit",
            f"this constant needs more than {limits.CONSTANT_BITS} bits",
            at,
            hint="give an operand a type, as in `f64(2)`, to compute in that type",
        ) from None
    return None


def _typed(cx: Context, operator: str, a: Value, b: Value, is_fixed: bool, at: ast.Node) -> Value:
    builder = cx.builder
    if operator == "**":
        return _power(cx, a, b, is_fixed, at)
    if a.elem.is_float and operator in _FLOAT_HELPERS:
        return calls.library_call(cx, _FLOAT_HELPERS[operator], (a, b), at)
    if operator in MIRRORED:
        operator, a, b = MIRRORED[operator], b, a
    if a.elem is Elem.BOOL and operator in ("<", "<="):
        a, b = builder.cast(a, Elem.I32), builder.cast(b, Elem.I32)
    return builder.compute(opcode_on(OPCODES[operator], a.elem), a, b)


def _shift(
    cx: Context, operator: str, left: ScalarOperand, right: ScalarOperand, at: ast.Node
) -> Value:
    builder = cx.builder
    value = widened(cx, left, at)
    if value.elem is Elem.BOOL:
        value = builder.cast(value, Elem.I64)
    if isinstance(right, Untyped) and isinstance(right.number, int):
        right = Untyped(min(max(right.number, -1), 64))
    count = widened(cx, right, at)
    if count.elem.size > value.elem.size:
        # Narrowing must not turn a count that is out of range into one that is inside.
        count = builder.compute(Opcode.MIN, builder.cast(count, Elem.U64), constant(Elem.U64, 64))
    return builder.compute(OPCODES[operator], value, builder.cast(count, value.elem))


def product_of(cx: Context, base: Value, count: int) -> Value:
    """`base ** count`, by squaring."""
    result = constant(base.elem, 1) if count == 0 else base
    for bit in f"{count:b}"[1:]:
        result = cx.builder.compute(Opcode.MUL, result, result)
        result = cx.builder.compute(Opcode.MUL, result, base) if bit == "1" else result
    return result


def _power(cx: Context, base: Value, exponent: Value, is_fixed: bool, at: ast.Node) -> Value:
    compute, elem = cx.builder.compute, base.elem
    power = exponent.constant if is_fixed else None
    longest = _LONGEST_FLOAT_PRODUCT if elem.is_float and not cx.builder.fast else _LONGEST_PRODUCT
    if power is not None and power in range(longest + 1):
        return product_of(cx, base, int(power))
    if elem.is_float and power == -1:
        return compute(Opcode.DIV, constant(elem, 1), base)
    if power == 0.5:
        return compute(Opcode.SQRT, base)
    if elem.is_float and power in _ROOT_POWERS:
        return calls.library_call(cx, "_root_power", (base, exponent), at)
    return calls.library_call(cx, "pow" if elem.is_float else "_int_pow", (base, exponent), at)
