"""Stores a GPU's operand first, aligned and in the type that is multiplied, where that is cheaper.

A tile that threads must compute or gather is made again for each block of the other operand.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from klc.compiler.lane.matrices import UNIT_BYTES
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import allocate
from klc.compiler.schedule.distribute.products.blocks import Blocking
from klc.compiler.schedule.distribute.products.nests import Factor, ProductNest
from klc.compiler.schedule.distribute.products.operand_checks import has_nested_checks
from klc.compiler.schedule.distribute.products.views import OperandView, oriented
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Block, Load, Store
from klc.lang.ir.poly import Poly, flatten
from klc.lang.ir.values import Value


def pack_operands(
    nest: ProductNest, blocking: Blocking, context: Scheduling
) -> tuple[Block, ProductNest]:
    """The loops that store operands, and `nest` with those read from where they were stored."""
    if not context.target.is_gpu:
        return (), nest
    builder, packed = Builder(), dict[Hashable, Factor]()

    def operand(factor: Factor, is_left: bool) -> Factor:
        view = OperandView(factor, nest, is_left, blocking, context)
        if view.identity not in packed:
            packed[view.identity] = factor
            if not view.is_copyable() and _is_chosen(view, nest, blocking, context):
                packed[view.identity] = _pack(builder, view, nest)
                context.note(nest.loop.span, "an operand is stored first, so that it can be copied")
        return packed[view.identity]

    contractions = tuple(
        replace(each, left=operand(each.left, True), right=operand(each.right, False))
        for each in nest.contractions
    )
    return tuple(builder.ops), replace(nest, contractions=contractions)


def _is_chosen(
    view: OperandView, nest: ProductNest, blocking: Blocking, context: Scheduling
) -> bool:
    if has_nested_checks(view.factor) and blocking.unit != "fma":
        return True
    rows, columns, _ = nest.shape
    other, block = (columns, blocking.columns) if view.is_left else (rows, blocking.rows)
    is_reused = context.assumptions.exceeds(other, context.policy.unpacked_blocks * block)
    return context.choose("pack", nest.loop.span, SWITCH, is_reused, regroups=False)


def _pack(builder: Builder, view: OperandView, nest: ProductNest) -> Factor:
    span, batch, unit = nest.loop.span, nest.extents(nest.batch), UNIT_BYTES // view.elem.size
    rows, length = oriented(*view.shape, view.is_depth_last)
    shape = (*batch, rows, length.ceil_div(unit) * unit)
    buffer = allocate(builder, "packed", view.elem, shape, span)
    with builder.forall((*batch, rows, length), span, label=nest.loop.label) as indices:
        *leading, row, column = index = tuple(map(Poly.of, indices))
        value = view.element(builder, tuple(leading), *oriented(row, column, view.is_depth_last))
        builder.emit(Store(buffer, index, value, Access(span)))

    own = [Poly.of(index) for index in nest.loop.indices]
    position = flatten((own[axis] for axis in view.axes), nest.extents(view.axes))
    last = oriented(position, Poly.of(view.factor.depth_index), view.is_depth_last)
    load = Load(
        Value(view.elem), buffer, (*(own[axis] for axis in nest.batch), *last), Access(span)
    )
    return Factor((load,), load.result, view.factor.depth_index)
