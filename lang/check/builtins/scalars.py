"""Built-in functions of scalars and of types, and the primitives under the library."""

from __future__ import annotations

from klc.lang.check.model.builtin import Invocation, builtin
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import (
    ExactComplex,
    Item,
    Operand,
    Scalar,
    ScalarOperand,
    Untyped,
    UntypedKind,
    is_static,
    shape_of,
    truth,
)
from klc.lang.check.model.wording import described, source_text
from klc.lang.check.operands import conversions, exact, joins, tensors
from klc.lang.check.walk import expressions, types
from klc.lang.elements import ELEMS, FLOAT_FORMATS, Elem, int_range, real, wide
from klc.lang.ir import ops
from klc.lang.ir.complex_arithmetic import RealsOnlyError, joined
from klc.lang.ir.folding import is_exact
from klc.lang.ir.ops import Block, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import defined_in
from klc.lang.ir.values import constant
from klc.lang.syntax import ast

_PRIMITIVE = "A primitive of the standard library."
_UNARY = "sqrt floor ceil trunc round abs popcount clz ctz"
_APPROXIMATE = "exp2 log2 sin cos tanh rcp rsqrt"


def element_type(cx: Context, node: ast.Expr) -> Elem:
    """The element type that an argument names."""
    if isinstance(node, ast.Name):
        return types.named_element(cx, node)
    return types.as_element(cx, expressions.value(cx, node), node)


@builtin("T", wide="The type that arithmetic on `T` works in: `f32` or `i32` for narrower ones.")
def _wide(cx: Context, call: Invocation) -> Item:
    return wide(element_type(cx, call["T"]))


@builtin("T", real="The type of the parts of a complex type. Any other type stays as it is.")
def _real(cx: Context, call: Invocation) -> Item:
    return real(element_type(cx, call["T"]))


@builtin("re, im", complex="The complex number with these parts.")
def _complex(cx: Context, call: Invocation) -> Item:
    nodes = call["re"], call["im"]

    def join(re: ScalarOperand, im: ScalarOperand) -> ScalarOperand:
        if conversions.is_complex(re.kind) or conversions.is_complex(im.kind):
            raise RealsOnlyError
        if isinstance(re, Untyped) and isinstance(im, Untyped):
            return Untyped(ExactComplex(*(ExactComplex.of(each.number).re for each in (re, im))))
        elem = wide(conversions.common(cx, [re.kind, im.kind, UntypedKind.FLOAT], call.node))
        parts = (conversions.convert(cx, each, elem, call.node).value for each in (re, im))
        return Scalar(joined(cx.builder.compute, *parts), is_static(re) and is_static(im))

    return tensors.mapped(cx, expressions.operands(cx, nodes), join, call.node, nodes)


@builtin(
    "T",
    size_of="The size of a type in bytes.",
    simd_width="How many elements of a type fill one of the target's vectors.",
)
def _size(cx: Context, call: Invocation) -> Item:
    size = element_type(cx, call["T"]).size
    return Untyped(size if call.name == "size_of" else max(cx.machine.vector_bytes // size, 1))


@builtin(
    "T", min_of="The least finite value of a type.", max_of="The greatest finite value of a type."
)
def _bound(cx: Context, call: Invocation) -> Item:
    elem, is_greatest = element_type(cx, call["T"]), call.name == "max_of"
    if elem.is_complex:
        raise RealsOnlyError
    if elem.is_float:
        largest = FLOAT_FORMATS[str(elem)].largest
        return Untyped(exact.of(largest if is_greatest else -largest))
    if elem.is_int:
        least, greatest = int_range(elem)
        return Untyped(greatest if is_greatest else least)
    return truth(is_greatest)


@builtin("a, b", cdiv="`a` divided by `b` and rounded up, for integers. By zero, 0.")
def _cdiv(cx: Context, call: Invocation) -> Item:
    nodes, at, builder = (call["a"], call["b"]), call.node, cx.builder
    given = expressions.operands(cx, nodes)
    for each, node in zip(given, nodes, strict=True):
        if not conversions.is_integer(each.kind):
            message, hint = f"`cdiv` takes integers, not {described(each)}", "write `ceil(a / b)`"
            raise cx.error("type-mismatch", message, node, hint=hint)

    def divide(a: ScalarOperand, b: ScalarOperand) -> ScalarOperand:
        if isinstance(a, Untyped) and isinstance(b, Untyped):
            return Untyped(exact.negated(exact.apply("//", exact.negated(a.number), b.number)))
        x, y = conversions.working(cx, (a, b), at)
        if x.elem is Elem.I64 and builder.facts.nonnegative(divisor := Poly.of(y)):
            # In this form it matches an extent that is written `(N + 31) // 32`.
            raised = Poly.of(x) + divisor - 1
            if is_exact(raised, builder.facts):
                quotient = builder.relate(Opcode.FLOORDIV, raised, divisor)
                return Scalar(quotient, is_static(a) and is_static(b))
        is_inexact = builder.compute(
            Opcode.NE, builder.compute(Opcode.MOD, x, y), constant(x.elem, 0)
        )
        floor = builder.compute(Opcode.FLOORDIV, x, y)
        quotient = builder.compute(Opcode.ADD, floor, builder.cast(is_inexact, x.elem))
        return Scalar(quotient, is_static(a) and is_static(b))

    return tensors.mapped(cx, given, divide, at, nodes)


@builtin("T, x", bitcast="The value of type `T` that has the bits of `x`.")
def _bitcast(cx: Context, call: Invocation) -> Item:
    target, source = element_type(cx, call["T"]), expressions.operand(cx, call["x"])

    def reinterpret(element: ScalarOperand) -> ScalarOperand:
        typed = conversions.convert(cx, element, _bits_source(cx, element, target), call["x"])
        if typed.kind.size != target.size or Elem.BOOL in (typed.kind, target):
            raise cx.error(
                "type-mismatch",
                f"the bits of `{typed.kind}` cannot be read as `{target}`",
                call.node,
                hint="both must be numbers of the same size; to convert the value, cast it",
            )
        value = cx.builder.compute(Opcode.BITCAST, typed.value, elem=target)
        if value.definition:
            value.site = cx.site(call.node)
        return Scalar(value, is_static(element) and value.constant is not None)

    return tensors.mapped(cx, [source], reinterpret, call.node)


def _bits_source(cx: Context, element: ScalarOperand, target: Elem) -> Elem:
    """The type whose bits a `bitcast` reads. An untyped constant takes the target's size."""
    if isinstance(element, Scalar):
        return element.kind
    numbers = [element.number] if isinstance(element, Untyped) else element.palette.numbers
    letter = "f"
    if element.kind is UntypedKind.INT:
        letter = "i" if any(isinstance(n, int) and n < 0 for n in numbers) else "u"
    return ELEMS.get(f"{letter}{8 * target.size}") or cx.frame.default_float


@builtin("a, b, c", fma="`a * b + c`, rounded once.", _fma=_PRIMITIVE)
@builtin("a, b", _copysign=_PRIMITIVE, _min=_PRIMITIVE, _max=_PRIMITIVE)
@builtin("a", **{f"_{name}": _PRIMITIVE for name in _UNARY.split()})
@builtin("a", **{f"_approx_{name}": _PRIMITIVE for name in _APPROXIMATE.split()})
def _primitive(cx: Context, call: Invocation) -> Item:
    opcode, nodes = Opcode(call.name.lstrip("_")), [call[name] for name in sorted(call.arguments)]

    def compute(*elements: ScalarOperand) -> ScalarOperand:
        kinds = [each.kind for each in elements]
        if opcode is Opcode.FMA:
            kinds.append(UntypedKind.FLOAT)
        elem = wide(conversions.common(cx, kinds, call.node))
        values = [conversions.convert(cx, each, elem, call.node).value for each in elements]
        return Scalar(cx.builder.compute(opcode, *values))

    return tensors.mapped(cx, expressions.operands(cx, nodes), compute, call.node, nodes)


@builtin("condition, a, b", where="`a` where `condition` holds, else `b`. Only that side is read.")
def _where(cx: Context, call: Invocation) -> Item:
    condition, nodes = expressions.operand(cx, call["condition"]), (call["a"], call["b"])
    if condition.kind is not Elem.BOOL:
        hint = f"compare it: `{source_text(call['condition'])} != 0`"
        message = f"a condition holds `bool`, and this is {described(condition)}"
        raise cx.error("type-mismatch", message, call["condition"], hint=hint)
    if isinstance(condition, Scalar):
        sides = [lambda node=node: expressions.operand(cx, node) for node in nodes]
        chosen = joins.either(cx, Scalar(condition.value), sides, nodes, call.node)
        result = expressions.as_operand(cx, chosen, call.node)
    else:
        candidates, preludes = zip(*(_side(cx, node) for node in nodes), strict=True)
        shapes = [shape_of(each) for each in (condition, *candidates)]
        shape = tensors.joint_shape(cx, shapes, call.node, (call["condition"], *nodes))
        result = joins.picked(cx, condition, candidates, preludes, shape, call.node)
    if isinstance(result.kind, UntypedKind):
        return result
    return tensors.retyped(cx, result, wide(result.kind), call.node)


def _side(cx: Context, node: ast.Expr) -> tuple[Operand, Block]:
    """One side of a `where`, and the part of its work that must wait until it is picked."""
    with cx.builder.block() as written:
        side = expressions.operand(cx, node)
    block = tuple(written)
    may_fail = any(isinstance(op, ops.Load | ops.Element) and op.access.bounds for op in block)
    in_shape = [value for extent in shape_of(side) for value in extent.values()]
    if may_fail and joins.is_movable(block) and defined_in(block).isdisjoint(in_shape):
        return side, block
    cx.builder.splice(block)
    return side, ()
