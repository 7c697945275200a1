"""`sort`, `argsort` and `topk`. The algorithms are in the library, in `_sorting.kl`.

`sort` moves the elements by their bits, which has no gradient. Where one is wanted it finds their
positions and gathers them, as `topk` always does.
"""

from __future__ import annotations

from collections.abc import Callable

from klc.lang.check.builtins.shapes import axis_number, plain_tensor
from klc.lang.check.model import modules
from klc.lang.check.model.builtin import Invocation, builtin
from klc.lang.check.model.context import Context, Scope
from klc.lang.check.model.items import Declared, Item, Scalar, ScalarOperand, Tensor, truth
from klc.lang.check.operands import conversions, integers, joins, tensors, views
from klc.lang.check.walk import calls, constants, expressions
from klc.lang.elements import Elem, wide
from klc.lang.ir.complex_arithmetic import RealsOnlyError
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import Poly, product
from klc.lang.syntax import ast

_LONGEST_NETWORK = 32
_GATHERED = Elem.BOOL, Elem.F8E4M3, Elem.F8E5M2
"""A cast cannot turn all of their keys back into elements."""
_SHORT_ROW = 16
"""In device scope, each lane sorts a row whose length is a constant up to this."""
_MOST_ROUNDS = 128
"""Of a tournament, which takes one for each element that `topk` gives."""


@builtin(
    "x, *, axis?, descending?",
    sort="`x` in order along the last axis, or `axis`. It is stable, and NaN is the greatest.",
    argsort="The positions that the elements of `sort(x)` had along that axis.",
)
def _sort(cx: Context, call: Invocation) -> Item:
    source, node = plain_tensor(cx, call), call.get("descending")
    axis = axis_number(cx, call, len(source.shape), default=-1)
    descending = node is not None and constants.flag(cx, node, "`descending`")
    elem = conversions.default(cx, source.kind)
    if call.name == "sort" and elem not in _GATHERED and not cx.is_for_gradient:
        is_short = source.shape[axis].constant in range(1, _SHORT_ROW + 1)
        name = "sorted_in_lanes" if is_short and cx.place.scope is Scope.DEVICE else "sorted_rows"
        return _by_rows(
            cx,
            tensors.retyped_tensor(cx, source, elem, call.node),
            axis,
            lambda rows: _call(cx, name, call.node, rows, truth(descending)),
        )
    order = _order(cx, source, axis, None, descending, call.node)
    return order if call.name == "argsort" else _gathered(cx, source, axis, order, call.node)


@builtin(
    "x, k, *, axis?",
    topk="The `k` greatest along the last axis, or `axis`, greatest first; and their positions.",
)
def _topk(cx: Context, call: Invocation) -> Item:
    source, node = plain_tensor(cx, call), call["k"]
    axis = axis_number(cx, call, len(source.shape), default=-1)
    count, length = integers.extent(cx, expressions.value(cx, node), node), source.shape[axis]
    message = "`topk` cannot take {} of {} elements"
    if (length - count).constant is not None and (length - count).offset < 0 and cx.judges_sizes:
        raise cx.error("bad-extent", message.format(count, length), node)
    cx.check(cx.builder.relate(Opcode.LE, count, length), message, node, count, length)
    order = _order(cx, source, axis, count, True, call.node)
    return _gathered(cx, source, axis, order, call.node), order


def _order(
    cx: Context, source: Tensor, axis: int, count: Poly | None, descending: bool, at: ast.Node
) -> Tensor:
    """Where along `axis` the elements of each sorted line are: all, or the first `count`."""
    elem = wide(conversions.default(cx, source.kind))

    def of_rows(rows: Tensor) -> Item:
        def key(index: Index) -> Item:
            each = views.read(cx, rows, index, at)
            number = conversions.convert(cx, each, Elem.I32 if elem is Elem.BOOL else elem, at)
            return _call(cx, "sorting_key", at, number, truth(descending))

        keys = tensors.generate(cx, rows.shape, key, at)
        if count is None:
            return _call(cx, "order_of_rows", at, keys)
        wanted = Scalar(cx.builder.index(count))
        is_few = cx.builder.relate(Opcode.LE, count, _MOST_ROUNDS)
        sides = (
            lambda: _call(cx, "first_few", at, keys, wanted),
            lambda: _call(cx, "first_by_sorting", at, keys, wanted),
        )
        if cx.place.scope is Scope.LANE:
            return sides[1]()
        return joins.either(cx, Scalar(is_few, count.constant is not None), sides, (at, at), at)

    return _by_rows(cx, source, axis, of_rows)


def _by_rows(cx: Context, source: Tensor, axis: int, work: Callable[[Tensor], Item]) -> Tensor:
    """Does `work` on the matrix of the lines along `axis`, and puts the axes back."""
    if conversions.is_complex(source.kind):
        raise RealsOnlyError
    axes = [*(k for k in range(len(source.shape)) if k != axis), axis]
    lines = views.permuted(source, axes)
    *batch, length = lines.shape
    rows = views.reshaped(cx, lines, (product(batch), length))
    # What is too much for a lane's registers makes the scheduler give the iteration to a group.
    is_short = rows.shape[0] == 1 and length.constant in range(_LONGEST_NETWORK + 1)
    is_alone = cx.place.scope is Scope.DEVICE or (cx.place.scope is Scope.LANE and is_short)
    with cx.moved(scope=cx.place.scope if is_alone else Scope.GROUP):
        done = work(rows)
    assert isinstance(done, Tensor)
    places = [axes.index(k) for k in range(len(axes))]
    return views.permuted(views.reshaped(cx, done, (*batch, done.shape[1])), places)


def _call(cx: Context, name: str, at: ast.Node, *arguments: Item) -> Item:
    module = modules.library("_sorting")
    assert module is not None
    node = module.definitions[name]
    assert isinstance(node, ast.Function)
    return calls.call_with(cx, Declared(module, node), arguments, at)


def _gathered(cx: Context, source: Tensor, axis: int, order: Tensor, at: ast.Node) -> Item:
    def element(index: Index) -> ScalarOperand:
        position = conversions.settled(cx, views.read(cx, order, index, at), at)
        place = *index[:axis], Poly.of(position.value), *index[axis + 1 :]
        return views.read(cx, source, place, at)

    return tensors.tabulate(cx, order.shape, element, at)
