"""Plane operations. Whether every lane reaches one is for `klc.lang.analysis` to say."""

from __future__ import annotations

from typing import get_args

from klc.lang.check.model.builtin import Invocation, builtin
from klc.lang.check.model.context import Context, Scope
from klc.lang.check.model.items import Item, Scalar, ScalarOperand
from klc.lang.check.operands import conversions, integers, tensors
from klc.lang.check.walk import conditions, constants, expressions
from klc.lang.elements import Elem
from klc.lang.ir.complex_arithmetic import RealsOnlyError
from klc.lang.ir.ops import PLANE, Opcode, Plane, PlaneKind
from klc.lang.ir.values import Value

_KINDS: dict[str, PlaneKind] = {f"plane_{kind}": kind for kind in get_args(PlaneKind)}
_KINDS["plane_elect"] = "lane"


def _emit(cx: Context, call: Invocation, elem: Elem, *args: Value) -> Scalar:
    loop = cx.place.plane_loop
    if loop is None and cx.place.scope is not Scope.ANY:
        hint = (
            "planes are runs of 32 iterations of an `elementwise` that is not itself in lane scope"
        )
        raise cx.error("wrong-scope", f"`{call.name}` is not in a plane here", call.node, hint=hint)
    if loop is not None and loop.simd is not None:
        raise cx.error(
            "bad-simd",
            "`simd` cannot be honoured in a loop that has plane operations",
            loop.simd,
            hint=f"leave it out: a plane is {PLANE} wide on every target",
            also=[(call.node, "a plane operation")],
        )
    result = Value(elem)
    cx.builder.emit(Plane(result, _KINDS[call.name], args, cx.site(call.node)))
    return Scalar(result)


@builtin(
    "", plane_lane="This iteration's position in its plane.", plane_elect="True in lane 0 alone."
)
def _identify(cx: Context, call: Invocation) -> Item:
    lane = _emit(cx, call, Elem.I64)
    if cx.place.plane_loop and cx.place.plane_step is not None:
        # So that one lane of each plane is seen to own `y[i // 32]`.
        lane.value.poly = cx.place.plane_step % PLANE
    if call.name == "plane_lane":
        return lane
    return Scalar(cx.builder.compute(Opcode.EQ, lane.value, cx.builder.index(0)))


@builtin(
    "condition",
    plane_all="Whether `condition` holds in every lane that is present.",
    plane_any="Whether `condition` holds in any lane.",
    plane_ballot="A `u32` whose bit `k` is `condition` in lane `k`.",
)
def _vote(cx: Context, call: Invocation) -> Item:
    vote = conditions.condition(cx, call["condition"]).value
    return _emit(cx, call, Elem.U32 if call.name == "plane_ballot" else Elem.BOOL, vote)


@builtin(
    "x",
    plane_sum="The sum of `x` over the plane.",
    plane_prod="The product of `x` over the plane.",
    plane_min="The least `x` in the plane.",
    plane_max="The greatest `x` in the plane.",
    plane_inclusive_sum="The sum of `x` up to and including this lane.",
    plane_exclusive_sum="The sum of `x` over the lanes before this one.",
    plane_inclusive_prod="The product of `x` up to and including this lane.",
    plane_exclusive_prod="The product of `x` over the lanes before this one.",
)
def _combine(cx: Context, call: Invocation) -> Item:
    def combine(element: ScalarOperand) -> ScalarOperand:
        if element.kind is Elem.BOOL:
            hint = "cast it, as in `i32(c)`, or use `plane_any`, `plane_all` or `plane_ballot`"
            raise cx.error(
                "bad-operand", f"`{call.name}` takes a number, not `bool`", call["x"], hint=hint
            )
        value = conversions.widened(cx, element, call["x"])
        if value.elem.is_complex and not call.name.endswith("sum"):
            raise RealsOnlyError
        return _emit(cx, call, value.elem, value)

    return tensors.mapped(cx, [expressions.operand(cx, call["x"])], combine, call.node)


@builtin(
    "x, lane",
    plane_broadcast="The `x` of a constant lane; lane 0's if that one is absent.",
    plane_shuffle="The `x` of lane `lane`; this lane's own if that one is absent.",
    plane_shuffle_xor="The `x` of lane `plane_lane() ^ lane`.",
    plane_shuffle_up="The `x` of lane `plane_lane() - lane`.",
    plane_shuffle_down="The `x` of lane `plane_lane() + lane`.",
)
def _exchange(cx: Context, call: Invocation) -> Item:
    source, node = expressions.operand(cx, call["x"]), call["lane"]
    if call.name == "plane_broadcast":
        number = constants.integer(cx, node, "the lane of a broadcast")
        if number not in range(PLANE):
            message = f"a plane has lanes 0 to {PLANE - 1}, and no lane {number}"
            raise cx.error("index-out-of-range", message, node)
        lane = cx.builder.index(number)
    else:
        lane = cx.builder.index(integers.index(cx, expressions.value(cx, node), "a lane", node))

    def exchange(element: ScalarOperand) -> ScalarOperand:
        value = conversions.widened(cx, element, call["x"])
        return _emit(cx, call, value.elem, value, lane)

    return tensors.mapped(cx, [source], exchange, call.node)
