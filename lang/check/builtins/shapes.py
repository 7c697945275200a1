"""Built-in functions that make, rearrange and query tensors."""

from __future__ import annotations

from dataclasses import replace

from klc.lang.check.builtins.scalars import element_type
from klc.lang.check.model.builtin import Invocation, builtin
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Item, Scalar, ScalarOperand, Tensor, shape_of
from klc.lang.check.model.wording import described, source_text
from klc.lang.check.operands import integers, reshaping, tensors, views
from klc.lang.check.walk import constants, expressions, names, types
from klc.lang.elements import plain
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.values import constant
from klc.lang.phrases import counted
from klc.lang.syntax import ast


def tensor_argument(cx: Context, call: Invocation) -> Tensor:
    """The argument `x`."""
    item = expressions.value(cx, call["x"])
    if not isinstance(item, Tensor):
        raise cx.error(
            "type-mismatch", f"`{call.name}` takes a tensor, not {described(item)}", call["x"]
        )
    return item


def plain_tensor(cx: Context, call: Invocation) -> Tensor:
    """The argument `x`, under no access mode."""
    tensor = tensor_argument(cx, call)
    views.require_no_mode(cx, tensor, f"{call.name}(...)", call["x"])
    return tensor


def axis_number(cx: Context, call: Invocation, rank: int, default: int) -> int:
    """The argument `axis`, where it names just one."""
    axes = axis_numbers(cx, node, rank) if (node := call.get("axis")) else [default % rank]
    if len(axes) != 1:
        raise cx.error("bad-axis", f"`{call.name}` works along one axis", call["axis"])
    return axes[0]


def axis_numbers(cx: Context, node: ast.Expr, rank: int) -> list[int]:
    """One constant axis or a tuple of them. A negative one counts from the last."""
    item = constants.value(cx, node, "an axis")
    parts = item if isinstance(item, tuple) else (item,)
    numbers = [constants.as_integer(cx, part, "an axis", node) for part in parts]
    for number in numbers:
        if not -rank <= number < rank:
            message = f"there is no axis {number} in a tensor with {counted(rank, 'axis', 'axes')}"
            raise cx.error("bad-axis", message, node, hint="axes count from 0")
    axes = [number % rank for number in numbers]
    if len(set(axes)) < len(axes):
        raise cx.error("bad-axis", "an axis is named twice", node)
    return axes


def _shape(cx: Context, call: Invocation) -> Index:
    return integers.shape(cx, expressions.value(cx, call["shape"]), call["shape"])


def _renamed(cx: Context, view: Tensor, source: Tensor, call: Invocation) -> Tensor:
    views.require_no_mode(cx, source, f"{call.name}(...)", call["x"])
    return replace(view, name=source_text(call.node))


@builtin("T, shape", zeros="A tensor of zeros. With `atomic[T]`, a `var` of it is atomic.")
def _zeros(cx: Context, call: Invocation) -> Item:
    match call["T"]:
        case ast.Index(ast.Name("atomic"), [ast.Name() as inner]) if not names.is_known(
            cx, "atomic"
        ):
            elem = types.element(cx, ast.AtomicType(inner, span=call["T"].span), may_be_atomic=True)
        case written:
            elem = element_type(cx, written)
    zeros = tensors.filled(cx, _shape(cx, call), Scalar(constant(plain(elem), 0)), call.node)
    return replace(zeros, is_atomic=elem.is_atomic) if isinstance(zeros, Tensor) else zeros


@builtin("T, shape", _unset="For the library: a `var` of it is written before it is read.")
def _unset(cx: Context, call: Invocation) -> Item:
    zeros = _zeros(cx, call)
    return replace(zeros, is_unset=True) if isinstance(zeros, Tensor) else zeros


@builtin("n", arange="The `i64` tensor `[0, 1, ..., n - 1]`.")
def _arange(cx: Context, call: Invocation) -> Item:
    shape = (integers.extent(cx, expressions.value(cx, call["n"]), call["n"]),)
    return tensors.tabulate(cx, shape, lambda index: Scalar(cx.builder.index(index[0])), call.node)


@builtin("x, shape", broadcast="A scalar or a tensor, repeated to fill `shape`.")
def _broadcast(cx: Context, call: Invocation) -> Item:
    source, shape = expressions.operand(cx, call["x"]), _shape(cx, call)
    tensors.require_stretches(cx, shape_of(source), shape, call["x"], call["shape"])
    if isinstance(source, ScalarOperand):
        return tensors.filled(cx, shape, source, call.node)
    return _renamed(cx, replace(views.stretched(source, shape), is_writable=False), source, call)


@builtin("x", transpose="`x` with its axes in reverse order.")
def _transpose(cx: Context, call: Invocation) -> Item:
    source = tensor_argument(cx, call)
    return _renamed(cx, views.permuted(source, range(len(source.shape))[::-1]), source, call)


@builtin("x, axes", permute="`x` with its axes in the order given.")
def _permute(cx: Context, call: Invocation) -> Item:
    source = tensor_argument(cx, call)
    order = axis_numbers(cx, call["axes"], len(source.shape))
    if len(order) != len(source.shape):
        message = f"each of the {len(source.shape)} axes must be named once"
        raise cx.error("bad-axis", message, call["axes"])
    return _renamed(cx, views.permuted(source, order), source, call)


@builtin(
    "x, shape",
    reshape="The elements of `x`, in row-major order, at another shape. One extent may be -1.",
)
def _reshape(cx: Context, call: Invocation) -> Item:
    source, node = tensor_argument(cx, call), call["shape"]
    shape = reshaping.new_shape(cx, source.shape, expressions.value(cx, node), node, call.node)
    return _renamed(cx, views.reshaped(cx, source, shape), source, call)


@builtin("...", in_bounds="`in_bounds(x, i, j)`: whether `x[i, j]` is in range.")
def _in_bounds(cx: Context, call: Invocation) -> Item:
    nodes = list(call.arguments.values())
    given = expressions.operands(cx, nodes)
    source, subscripts = given[0] if given else None, given[1:]
    if not isinstance(source, Tensor) or not 0 < len(subscripts) <= len(source.shape):
        message = "`in_bounds` takes a tensor, and then a subscript for each axis"
        raise cx.error("bad-arguments", message, call.node)

    def inside(*elements: ScalarOperand) -> ScalarOperand:
        values = [
            integers.integer(cx, each, "a subscript", node).value
            for each, node in zip(elements, nodes[1:], strict=True)
        ]
        pairs = zip((integers.as_index(cx, value) for value in values), source.shape, strict=False)
        return Scalar(
            cx.builder.all_of(*(cx.builder.relate(Opcode.IN_RANGE, *pair) for pair in pairs))
        )

    return tensors.mapped(cx, subscripts, inside, call.node, nodes[1:])
