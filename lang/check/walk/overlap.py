"""A `mut` argument overlaps no other argument."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence

from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Tensor, View
from klc.lang.check.operands import views
from klc.lang.check.operands.tensors import polys
from klc.lang.check.walk import parameters
from klc.lang.diagnostics import Diagnostic, Label
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import defined_in
from klc.lang.ir.values import FALSE, TRUE, Value

_HINT = "pass parts that cannot overlap, or name a copy with `let` and pass that"


def require_apart(cx: Context, parts: Sequence[parameters.ArgumentPart]) -> None:
    """Refuses a `mut` argument that overlaps another, or checks at run time that it does not."""
    for a, b in itertools.combinations(parts, 2):
        if not (a.parameter.mutable or b.parameter.mutable):
            continue
        assert isinstance(a.item, Tensor) and isinstance(b.item, Tensor)
        if views.root(a.item).origin is not views.root(b.item).origin:
            continue
        names = f"`{a.name}` and `{b.name}`"
        differs = _apart_if(cx, a.item, b.item, ("clamped", "wrapped"))
        # Programs rely on this being accepted, and it is right if no subscript wraps too far.
        if (
            differs is FALSE
            and (differs := _apart_if(cx, a.item, b.item, ("clamped",))) is not FALSE
        ):
            message = f"{names} share memory if a subscript wraps onto the other"
            labels = (Label(cx.span(b.node), ""),)
            cx.warnings.append(Diagnostic("mut-overlap", message, labels, _HINT, "warning"))
        if differs is FALSE:
            raise cx.error(
                "mut-overlap",
                f"{names} may share memory, and one of them is `mut`",
                b.node,
                hint=_HINT,
                also=[(a.node, "the other")],
            )
        cx.check(differs, f"{names} share memory, and one of them is `mut`", b.node)


def _apart_if(cx: Context, a: Tensor, b: Tensor, modes: Container[str]) -> Value:
    """A condition under which two views of one tensor have no element in common.

    Under `modes`, a subscript that is out of range may land anywhere on its axis.
    """
    builder, facts = cx.builder, cx.builder.facts
    arbitrary: set[Value] = set()
    with builder.block() as written:
        first, second = (_any_element(cx, each, modes, arbitrary) for each in (a, b))
        gaps = [x - y for x, y in zip(first, second, strict=True)]
        if any(facts.at_most(1, gap) or facts.at_most(gap, -1) or _skips_zero(gap) for gap in gaps):
            return TRUE
    local = arbitrary | defined_in(tuple(written))
    fixed = [gap for gap in gaps if local.isdisjoint(gap.values())]
    result = FALSE
    for gap in fixed:
        result = builder.compute(Opcode.OR, result, builder.relate(Opcode.NE, gap, 0))
    return result


def _any_element(
    cx: Context, tensor: Tensor, modes: Container[str], arbitrary: set[Value]
) -> Index:
    """Where in memory an arbitrary element of a view lies. Its unknowns join `arbitrary`."""

    def anywhere(shape: Index) -> Index:
        arbitrary.update(indices := cx.builder.indices(shape))
        return polys(indices)

    index = anywhere(tensor.shape)
    while isinstance(view := tensor.origin, View):
        tensor, index = view.parent, view.locate(index)
        if tensor.edge and tensor.edge.mode in modes:
            unproved, elsewhere = views.unproved_axes(cx, view, index), anywhere(tensor.shape)
            index = tuple(elsewhere[k] if k in unproved else i for k, i in enumerate(index))
    return index


def _skips_zero(gap: Poly) -> bool:
    """Whether `gap` steps over 0, as between `x[::2]` and `x[1::2]`."""
    stride = math.gcd(*(factor for monomial, factor in gap.terms.items() if monomial))
    return stride > 1 and gap.terms.get((), 0) % stride != 0
