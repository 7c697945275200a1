"""Sees a sum of products under `@fast` as the matrix product that it is, as a convolution's is.

Only there: a product unit fuses each multiplication with its addition, which strict code forbids.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.nests import ProductNest, product_nest
from klc.compiler.schedule.extents import count_of
from klc.lang.ir.ops import Accumulate, Compute, Forall, Op, Opcode
from klc.lang.ir.poly import Poly, unflatten
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains
from klc.lang.ir.values import Value


def implicit_product(loop: Forall, context: Scheduling) -> ProductNest | None:
    """The products of `loop`, once each such sum has one axis and is marked as `@` marks it."""
    if not any(map(_factors, loop.body)):
        return None
    marker = _FactorMarker(loop)
    marker.copy(loop)
    [marked] = marker.builder.ops
    assert isinstance(marked, Forall)
    nest = product_nest(marked, context.geometry)
    if nest is None or len(nest.columns) == 1:
        return nest
    # Columns that run on over several axes cost a division for each element of a tile.
    is_wide = context.assumptions.exceeds(
        marked.extents[nest.columns[-1]], context.policy.wide_columns
    )
    is_one_axis = context.choose("batch_columns", loop.span, SWITCH, is_wide)
    return replace(nest, columns=nest.columns[-1:]) if is_one_axis else nest


def _factors(op: Op) -> tuple[Value, Value] | None:
    if not isinstance(op, Forall) or contains(op.body, Forall):
        return None
    match op.body[-1]:
        case Accumulate(operator, values=(term,), factors=None) if operator.kind is Opcode.ADD:
            match term.definition:
                case Compute(opcode=Opcode.MUL, args=(left, right), fast=True):
                    return _unwidened(left), _unwidened(right)
    return None


def _unwidened(value: Value) -> Value:
    match value.definition:
        case Compute(opcode=Opcode.CAST, args=(source,)) if source.elem.is_float:
            return source if source.elem.size < value.elem.size else value
    return value


class _FactorMarker(Rewriter):
    def __init__(self, loop: Forall) -> None:
        super().__init__()
        self._statements = loop.body

    def visit(self, op: Op) -> None:
        if op not in self._statements or (factors := _factors(op)) is None:
            self.copy(op)
            return
        assert isinstance(op, Forall)
        *terms, update = op.body
        assert isinstance(update, Accumulate)
        shape = self.mapped(op.extents)
        with self.like(op, (count_of(self.builder, shape),)) as (depth,):
            self.bind(op.indices, unflatten(Poly.of(depth), shape))
            self.inline((*terms, replace(update, factors=factors)))
