"""Sees a sum of products under `@fast` as the matrix product that it is, as a convolution's is.

Only there: a product unit fuses each multiplication with its addition, which strict code forbids.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.lane.matrices import UNIT_BYTES
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.blocks import tensor_core_operand
from klc.compiler.schedule.distribute.products.nests import ProductNest, product_nest
from klc.compiler.schedule.distribute.transposed_copies import Transposition, read_transposed
from klc.compiler.schedule.extents import count_of
from klc.lang.analysis.effects import effects
from klc.lang.ir.ops import Accessor, Accumulate, Block, Compute, Forall, Load, Op, Opcode
from klc.lang.ir.poly import Poly, unflatten
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Value


def with_depth_in_units(loop: Forall, context: Scheduling) -> Block | None:
    """For tensor cores: copies with a sum's long axis last, as channels, and `loop` reading those.

    Along the axes of a window, an operand could only be gathered an element at a time.
    """
    sums = [(op, found) for op in loop.body if isinstance(op, Forall) and (found := _factors(op))]
    if len(sums) != 1 or len(sums[0][0].indices) < 2:
        return None
    [(inner, (left, right))] = sums
    narrow = tensor_core_operand(left.elem, right.elem, context.target)
    index, length = inner.indices[0], inner.extents[0]
    loads = [op for op in find(inner.body, Load) if any(at.mentions(index) for at in op.index)]
    written, assumptions = effects(loop.body).writes, context.assumptions

    def is_whole_axis(op: Load) -> bool:
        along = [
            pair for pair in zip(op.index, op.buffer.shape, strict=True) if pair[0].mentions(index)
        ]
        return along == [(Poly.of(index), length)] and op.buffer not in written

    if narrow is None or not all(map(is_whole_axis, loads)):
        return None
    wanted: dict[Accessor, Transposition] = {
        op: Transposition(op.buffer, op.index.index(Poly.of(index)))
        for op in loads
        if not context.geometry.is_adjacent(op, index)
    }
    in_units = assumptions.is_multiple(length, UNIT_BYTES // narrow.size)
    if not (wanted and in_units and implicit_product(loop, context)):
        return None
    if not context.choose("transpose", loop.span, SWITCH, True):
        return None
    turned = replace(
        inner, indices=(*inner.indices[1:], index), extents=(*inner.extents[1:], length)
    )
    body = tuple(turned if op is inner else op for op in loop.body)
    return read_transposed(replace(loop, body=body), wanted, lambda row, line: row, context)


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
    # If the depth runs along memory instead, they cost one for each column.
    loads = find(nest.contractions[0].right.body, Load)
    steps = (context.geometry.step(op, marked.indices[nest.columns[-1]]) for op in loads)
    is_wide &= any(step is not None and step.constant for step in steps)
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
