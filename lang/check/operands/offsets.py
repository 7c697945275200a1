"""Index tensors such as `p * 1024 + arange(1024)`, which are polynomials in their own indices.

A gather by one is no more than a strided view, so the prover can tell where it writes.
"""

from __future__ import annotations

from collections.abc import Callable

from klc.lang.analysis.feasibility import is_feasible
from klc.lang.check.model.context import Context
from klc.lang.check.model.items import Scalar, Tensor
from klc.lang.check.operands import tensors, views
from klc.lang.elements import Elem
from klc.lang.ir.ops import Block, Compute, Element, Index
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import defined_in
from klc.lang.ir.values import Value
from klc.lang.syntax import ast

Locator = Callable[[Index], Poly]
_MOST_TENSORS = 32
"""Lazy tensors that are looked through for one subscript."""


def polynomial_of(cx: Context, positions: Tensor, at: ast.Node) -> Locator | None:
    """Each element of `positions` from its index, if that takes only arithmetic."""
    if positions.kind is not Elem.I64:
        return None
    with cx.builder.block() as body:
        indices = cx.builder.indices(positions.shape)
        element = views.read(cx, positions, tensors.polys(indices), at)
    assert isinstance(element, Scalar)
    poly = _OffsetExpander(cx).expanded(tuple(body), element.value)
    if poly is None:
        return None
    return lambda index: poly.at(dict(zip(indices, index, strict=True)))


class _OffsetExpander:
    def __init__(self, cx: Context) -> None:
        self._definitions, self._room = cx.lazy_definitions, _MOST_TENSORS

    def expanded(self, body: Block, value: Value) -> Poly | None:
        """`value` without the values that `body` defines."""
        elements: dict[Value, Poly] = {}
        for op in body:
            if isinstance(op, Element) and (poly := self._element(op)) is not None:
                elements[op.result] = poly.at(elements)
            elif not isinstance(op, Compute):
                return None
        poly = Poly.of(value).at(elements)
        return poly if defined_in(body).isdisjoint(poly.values()) else None

    def _element(self, op: Element) -> Poly | None:
        self._room -= 1
        definition = self._definitions.get(op.tensor)
        if definition is None or op.result.elem is not Elem.I64 or op.access.bounds:
            return None
        poly = self.expanded(definition.body, definition.value) if self._room >= 0 else None
        return (
            None if poly is None else poly.at(dict(zip(definition.indices, op.index, strict=True)))
        )


def is_injective(cx: Context, shape: Index, locators: list[Locator]) -> bool:
    """Whether no two indices inside `shape` get the same subscripts from the `locators`."""
    facts = cx.builder.facts
    with facts.scope():
        one, other = (tensors.polys(cx.builder.indices(shape)) for _ in range(2))
        gaps = [locate(one) - locate(other) for locate in locators]
        exact = [gap for gap in gaps if facts.cannot_wrap(gap)]
        known = facts.about([*one, *other, *exact])
    return not is_feasible(exact, known, [a - b - 1 for a, b in zip(one, other, strict=True)])
