"""Which type mixed operands share, and how a scalar gets from one type to another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from klc.lang.check.model import precision
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    ElemKind,
    Exact,
    ExactComplex,
    ExactReal,
    Palette,
    Scalar,
    ScalarOperand,
    Untyped,
    UntypedKind,
    fixed_shape,
    is_static,
)
from klc.lang.check.model.wording import source_text
from klc.lang.elements import (
    FLOAT_FORMATS,
    Elem,
    Number,
    complex_number,
    complex_of,
    exact_key,
    int_range,
    real,
    wide,
)
from klc.lang.ir.ops import Access, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Buffer, Role, Value, constant
from klc.lang.syntax import ast

_WORKING_TYPES = Elem.I32, Elem.U32, Elem.I64, Elem.U64, Elem.F32, Elem.F64
_LONGEST_SELECT_CHAIN = 4


def is_float(kind: ElemKind) -> bool:
    return kind is UntypedKind.FLOAT or (isinstance(kind, Elem) and kind.is_float)


def is_complex(kind: ElemKind) -> bool:
    return kind is UntypedKind.COMPLEX or (isinstance(kind, Elem) and kind.is_complex)


def is_integer(kind: ElemKind) -> bool:
    return kind is UntypedKind.INT or (isinstance(kind, Elem) and kind.is_int)


def holds(target: Elem, source: Elem) -> bool:
    """Whether every value of `source` is one of `target`, of the same kind or from `bool`."""
    if source is target or source is Elem.BOOL:
        return True
    if target.is_complex:
        return holds(real(target), real(source))
    if source.is_int and target.is_int:
        (low, high), (least, greatest) = int_range(source), int_range(target)
        return least <= low and high <= greatest
    return source.is_float and target.is_float and source.size < target.size


def is_implicit(source: ElemKind, target: Elem) -> bool:
    """Whether a value may become a `target` with no cast."""
    if target.is_complex:
        return isinstance(source, UntypedKind) or source.is_int or holds(target, source)
    if is_complex(source):
        return False
    if isinstance(source, UntypedKind):
        return target.is_float or (target.is_int and source is UntypedKind.INT)
    return holds(target, source) or (source.is_int and target.is_float) or source is wide(target)


def default(cx: Context, kind: ElemKind) -> Elem:
    """The type of a value that has nothing to adapt to."""
    if isinstance(kind, Elem):
        return kind
    if kind is UntypedKind.COMPLEX:
        return complex_of(cx.frame.default_float)
    return Elem.I64 if kind is UntypedKind.INT else cx.frame.default_float


def common(cx: Context, kinds: Sequence[ElemKind], at: ast.Node) -> Elem:
    """The type that values of these kinds meet in. It is wide, unless they all have one type."""
    if len(set(kinds)) == 1:
        return default(cx, kinds[0])
    if any(map(is_complex, kinds)):
        parts = [real(kind) for kind in kinds if isinstance(kind, Elem)]
        return complex_of(common(cx, [*parts, UntypedKind.FLOAT], at))
    numbers = [kind for kind in kinds if isinstance(kind, Elem) and kind is not Elem.BOOL]
    wants_float = any(map(is_float, kinds))
    deciding = [elem for elem in numbers if elem.is_float == wants_float]
    if not deciding:
        return default(cx, UntypedKind.FLOAT if wants_float else UntypedKind.INT)
    for candidate in _WORKING_TYPES:
        if all(holds(candidate, elem) for elem in deciding):
            return candidate
    signed = next(elem for elem in deciding if elem.is_signed)
    raise cx.error(
        "type-mismatch",
        f"no integer type holds both `u64` and `{signed}`",
        at,
        hint="cast one side, with `u64(...)` or `i64(...)`",
    )


def working(cx: Context, elements: Sequence[ScalarOperand], at: ast.Node) -> list[Value]:
    """The operands of arithmetic, in the type that it works in."""
    elem = wide(common(cx, [element.kind for element in elements], at))
    return [convert(cx, element, elem, at).value for element in elements]


def settled(cx: Context, element: ScalarOperand, at: ast.Node) -> Scalar:
    """`element` with a type: its own, or else the default for its kind."""
    return convert(cx, element, default(cx, element.kind), at)


def widened(cx: Context, element: ScalarOperand, at: ast.Node) -> Value:
    """The value of `element` in the type that arithmetic on it works in."""
    return working(cx, [element], at)[0]


def convert(cx: Context, element: ScalarOperand, elem: Elem, at: ast.Node) -> Scalar:
    """An implicit conversion, a store's included."""
    require_implicit(cx, element.kind, elem, at)
    return _retyped(cx, element, elem, at, is_cast=False)


def cast(cx: Context, element: ScalarOperand, elem: Elem, at: ast.Node) -> Scalar:
    """An explicit conversion, which may round, wrap or saturate."""
    require_castable(cx, element.kind, elem, at)
    return _retyped(cx, element, elem, at, is_cast=True)


def require_castable(cx: Context, source: ElemKind, target: Elem, at: ast.Node) -> None:
    if is_complex(source) and not target.is_complex and target is not Elem.BOOL:
        message = f"a complex number does not become `{target}`"
        raise cx.error("type-mismatch", message, at, hint="take `z.re`, `z.im` or `abs(z)`")


def require_implicit(cx: Context, source: ElemKind, target: Elem, at: ast.Node) -> None:
    """Refuses a conversion that needs a cast."""
    if is_implicit(source, target):
        return
    require_castable(cx, source, target, at)
    found = f"`{source}`" if isinstance(source, Elem) else f"a constant {source.value}"
    text = source_text(at) if isinstance(at, ast.Expr) else "..."
    hint = f"if that is meant, cast it: `{target}({text})`"
    if target is Elem.BOOL:
        hint = (
            "write `true` or `false`"
            if isinstance(source, UntypedKind)
            else f"compare: `{text} != 0`"
        )
    elif is_float(source) and target.is_int:
        hint += "; a `var` that should hold floats must start as one, such as `0.0`"
    message = f"{found} does not become `{target}` without a cast"
    raise cx.error("needs-cast", message, at, f"`{target}` is needed here", hint)


def table(cx: Context, palette: Palette, elem: Elem, at: ast.Node, is_cast: bool = False) -> Buffer:
    """The palette's numbers as a tensor with one axis."""
    if (elem, is_cast) not in palette.tables:
        numbers = tuple(_number(cx, number, elem, at, is_cast) for number in palette.numbers)
        shape = fixed_shape([len(numbers)])
        buffer = Buffer("table", elem, shape, Role.TABLE, cx.site(at), contents=numbers)
        palette.tables[elem, is_cast] = buffer
    return palette.tables[elem, is_cast]


def _retyped(
    cx: Context, element: ScalarOperand, elem: Elem, at: ast.Node, is_cast: bool
) -> Scalar:
    builder = cx.builder
    if isinstance(element, Scalar):
        value = precision.widest(cx, element, elem, at)
        return Scalar(builder.cast(value, elem), is_static(element))
    if isinstance(element, Untyped):
        return Scalar(constant(elem, _number(cx, element.number, elem, at, is_cast)), True)
    numbers, position = table(cx, element.palette, elem, at, is_cast), element.position
    if (
        len(numbers.contents) > _LONGEST_SELECT_CHAIN
        and len(set(map(exact_key, numbers.contents))) > 1
    ):
        index = (Poly.of(builder.cast(position, Elem.I64)),)
        return Scalar(builder.load(numbers, index, Access(cx.site(at))))
    # An empty list has no element to read, so any value will do.
    value, *others = [constant(elem, n) for n in numbers.contents[:_LONGEST_SELECT_CHAIN] or [0]]
    for place, other in enumerate(others, 1):
        is_here = builder.compute(Opcode.EQ, position, constant(position.elem, place))
        value = builder.select(is_here, other, value)
    return Scalar(value)


def _number(cx: Context, number: Exact, elem: Elem, at: ast.Node, is_cast: bool) -> Number:
    if elem.is_complex or isinstance(number, ExactComplex):
        whole = ExactComplex.of(number)
        parts = [_number(cx, part, real(elem), at, is_cast) for part in (whole.re, whole.im)]
        return complex_number(*parts) if elem.is_complex else any(parts)
    result = elem.constant(number)
    if is_cast or _fits(number, result, elem):
        return result
    if elem.is_int:
        low, high = int_range(elem)
        label = f"`{elem}` holds {low} to {high}"
    else:
        label = f"`{elem}` stops at {FLOAT_FORMATS[str(elem)].largest:.6g}"
    shown = f" {number}" if isinstance(number, int) and abs(number) < 1 << 128 else ""
    hint = f"use a wider type, or cast with `{elem}(...)` if that is meant"
    raise cx.error("constant-range", f"the constant{shown} does not fit `{elem}`", at, label, hint)


def _fits(number: ExactReal, result: Number, elem: Elem) -> bool:
    if elem.is_int or isinstance(number, float):
        return result == number or number != number
    form = FLOAT_FORMATS[str(elem)]
    half_step = 2.0 ** (math.frexp(form.largest)[1] - form.precision - 1)
    return math.isfinite(result) and (
        not form.saturates or abs(Fraction(number)) < form.largest + half_step
    )
