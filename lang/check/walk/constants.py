"""Values that must be known at compile time: `const` declarations, generics, axes and widths."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from klc.lang.check.model import limits, precision
from klc.lang.check.model.context import Context, Frame, LimitError, RefusedError, Scope
from klc.lang.check.model.items import (
    ExactComplex,
    Item,
    Palette,
    PaletteEntry,
    Scalar,
    Tensor,
    Untyped,
    fixed_shape,
    map_leaves,
    truth,
)
from klc.lang.check.model.modules import Namespace
from klc.lang.check.model.wording import described
from klc.lang.check.operands import exact, views
from klc.lang.check.operands.tensors import over, polys
from klc.lang.check.walk import expressions, types
from klc.lang.elements import Elem, Number, complex_number
from klc.lang.ir.interpreter import (
    Evaluator,
    FailedCheckError,
    StepLimitError,
    UndefinedAccessError,
    UnknownValueError,
)
from klc.lang.ir.values import Buffer, Role, constant
from klc.lang.syntax import ast


def declared(cx: Context, module: Namespace, node: ast.Const, use: ast.Node) -> Item:
    """The value of a `const` declaration, which is computed once for each machine."""
    key = node.name.name, cx.machine
    if key in module.constants:
        return module.constants[key]
    cx.forbid_recursion(node, use, "a constant cannot be defined in terms of itself")
    if node in cx.refused_constants:
        raise RefusedError
    cx.refused_constants.add(node)
    firm_uses = cx.firm_uses
    item = _computed(cx, module, node, use, keeps_digits=False)
    if node.type is None and precision.could_gain_digits(item):
        item = precision.with_digits(item, _in_f64(cx, module, node, use))
    cx.firm_uses = firm_uses
    cx.refused_constants.remove(node)
    module.constants[key] = item
    return item


def _in_f64(cx: Context, module: Namespace, node: ast.Const, use: ast.Node) -> Item:
    """Its value where floats are `f64` by default, or None if it cannot be computed so."""
    faults, warnings = len(cx.diagnostics), len(cx.warnings)
    inlined = cx.inlined_calls, cx.inlined_expressions
    try:
        return _computed(cx, module, node, use, keeps_digits=True)
    except (RefusedError, LimitError):
        return None
    finally:
        del cx.diagnostics[faults:], cx.warnings[warnings:]
        cx.inlined_calls, cx.inlined_expressions = inlined


def _computed(
    cx: Context, module: Namespace, node: ast.Const, use: ast.Node, keeps_digits: bool
) -> Item:
    frame = Frame(module, node, use, default_float=Elem.F64 if keeps_digits else Elem.F32)

    def compute() -> Item:
        if node.type is None:
            return expressions.value(cx, node.value)
        written = types.annotated(cx, node.type)
        declared_type = types.resolve(cx, written)
        frame.default_float = types.default_float(cx, [written])
        return types.conform(cx, expressions.value(cx, node.value), declared_type, node.value, True)

    with (
        cx.within(frame),
        cx.apart(),
        cx.builder.fast_math(False),
        cx.moved(scope=Scope.DEVICE, depth=0, plane_loop=None, is_reachable=True),
        cx.moved(keeps_digits=keeps_digits),
    ):
        return _known(cx, compute, node.value, "a `const`", node.name.name)


def value(cx: Context, node: ast.Expr, what: str) -> Item:
    """The value of `node`, which is `what` and so cannot wait for the run."""
    return _known(cx, lambda: expressions.value(cx, node), node, what, "")


def integer(cx: Context, node: ast.Expr, what: str) -> int:
    return as_integer(cx, value(cx, node, what), what, node)


def as_integer(cx: Context, item: Item, what: str, at: ast.Node) -> int:
    number = number_of(item)
    if type(number) is not int:
        raise cx.error("type-mismatch", f"{what} is an integer, not {described(item)}", at)
    return number


def flag(cx: Context, node: ast.Expr, what: str) -> bool:
    """The `bool` that `node` must be at compile time."""
    item = value(cx, node, what)
    if not isinstance(number := number_of(item), bool):
        raise cx.error("type-mismatch", f"{what} is `true` or `false`, not {described(item)}", node)
    return number


def number_of(item: Item) -> Number | None:
    """The nearest Python number to a scalar that is known at compile time."""
    if isinstance(item, Untyped):
        if isinstance(item.number, ExactComplex):
            return complex_number(*map(Elem.F64.constant, (item.number.re, item.number.im)))
        return item.number if isinstance(item.number, int) else Elem.F64.constant(item.number)
    return item.value.constant if isinstance(item, Scalar) else None


def of_number(number: Number) -> Untyped | Scalar:
    """A Python number as an untyped constant, or as a `bool`."""
    if isinstance(number, bool):
        return truth(number)
    return Untyped(exact.of(number))


def _known(cx: Context, compute: Callable[[], Item], at: ast.Node, what: str, name: str) -> Item:
    with cx.builder.block() as ops:
        item = compute()
        evaluator = Evaluator(limits.EVALUATION_STEPS)
        try:
            evaluator.run(ops)
            if evaluator.printed:
                hint = "it is computed when the program is compiled: take `print` out of it"
                raise cx.error("not-constant", f"{what} cannot print", at, hint=hint)
            return map_leaves(lambda leaf: _evaluated(cx, evaluator, leaf, name, at), item)
        except UnknownValueError:
            hint = "use literals, a `const`, or a `const` generic"
            message = f"{what} must be known at compile time"
            raise cx.error("not-constant", message, at, "this depends on the run", hint) from None
        except (FailedCheckError, UndefinedAccessError) as failure:
            raise cx.error("not-constant", f"this has no value: {failure}", at) from None
        except StepLimitError:
            message = f"finding this constant takes more than {limits.EVALUATION_STEPS:,} steps"
            hint = "compute it in a kernel, and pass it as an argument"
            raise cx.error("program-limit", message, at, hint=hint) from None


def _evaluated(cx: Context, evaluator: Evaluator, item: Item, name: str, at: ast.Node) -> Item:
    match item:
        case Scalar(value):
            known = constant(value.elem, evaluator.number(value))
            digits = item.digits and constant(item.digits.elem, evaluator.number(item.digits))
            return replace(item, value=known, is_static=True, digits=digits)
        case PaletteEntry(position, palette):
            return Untyped(palette.numbers[int(evaluator.number(position))])
        case Tensor(origin=None | Buffer(role=Role.TABLE)):
            return replace(item, name=name or item.name)
        case Tensor():
            return _tabulated(cx, evaluator, item, name or item.name, at)
    return item


def _tabulated(
    cx: Context, evaluator: Evaluator, tensor: Tensor, name: str, at: ast.Node
) -> Tensor:
    shape = fixed_shape(evaluator.point(tensor.shape))
    with cx.builder.block() as ops:
        indices = cx.builder.indices(shape)
        element = views.read(cx, tensor, polys(indices), at)
    found = []
    for point in evaluator.points(shape):
        evaluator.define(indices, point)
        evaluator.run(ops)
        found.append(_evaluated(cx, evaluator, element, name, at))
    if tensor.palette:
        palette = Palette(each.number for each in found if isinstance(each, Untyped))
        return Tensor(name, shape, Elem.I64, None, palette)
    contents = tuple(evaluator.number(each.value) for each in found if isinstance(each, Scalar))
    return over(cx, Buffer(name, tensor.elem, shape, Role.TABLE, at.span, contents=contents), False)
