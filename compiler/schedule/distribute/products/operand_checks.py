"""Moves the checks of a GPU's operands to loops that run before the product.

A thread that fails a check leaves, and tensor cores need all of their threads. The product is
launched even after a failure, so it takes zeros where a check would have failed.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.distribute.products.nests import Factor, ProductNest
from klc.compiler.schedule.distribute.products.views import plain_read
from klc.compiler.schedule.extents import lesser
from klc.compiler.schedule.loops import index_facts, is_in_bounds
from klc.compiler.schedule.ops import ProductUnit
from klc.compiler.schedule.slices import checks_in, depends_on, slice_for
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Block, Check, Forall, Op
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.values import Cell, constant


def has_nested_checks(factor: Factor) -> bool:
    """Code that follows may rely on such a check, and no one condition says that it passed."""
    return not all(isinstance(op, Check) for op in checks_in(factor.body))


def check_operands_first(
    nest: ProductNest, unit: ProductUnit, outermost: Forall
) -> tuple[Block, ProductNest]:
    """The loops that check, and `nest` with no check left in an operand but for nested ones."""
    if unit == "fma":
        return (), nest
    builder, facts, made = Builder(), index_facts((outermost,)), set[Op]()

    def operand(factor: Factor) -> Factor:
        if has_nested_checks(factor) or not (checks := checks_in(factor.body)):
            return factor
        if not made.issuperset(checks):
            _write_checks(builder, nest, factor, slice_for(factor.body, (), checks))
            made.update(checks)
        # Each side has the checks of both, since it may rely on them. A plain view seldom does.
        bare = replace(factor, body=slice_for(factor.body, [factor.value]))
        plain = plain_read(bare)
        return bare if plain and is_in_bounds(plain.load, facts) else _guarded(factor)

    contractions = tuple(
        replace(each, left=operand(each.left), right=operand(each.right))
        for each in nest.contractions
    )
    return tuple(builder.ops), replace(nest, contractions=contractions)


def _write_checks(builder: Builder, nest: ProductNest, factor: Factor, body: Block) -> None:
    """Along an axis that no condition depends on, the first position stands for all."""
    indices, extents = (*nest.loop.indices, factor.depth_index), (*nest.loop.extents, nest.shape[2])
    conditions = [op.condition for op in body if isinstance(op, Check)]
    needed = tuple(
        extent if depends_on(body, conditions, index) else lesser(builder, extent, 1)
        for index, extent in zip(indices, extents, strict=True)
    )
    with builder.forall(needed, nest.loop.span, label=nest.loop.label) as own:
        copier = Rewriter(builder)
        copier.bind(indices, own)
        copier.inline(body)


def _guarded(factor: Factor) -> Factor:
    copier = Rewriter()
    builder = copier.builder

    def write(ops: Block, cell: Cell) -> None:
        for at, op in enumerate(ops):
            if isinstance(op, Check):
                builder.branch(copier.mapped(op.condition), partial(write, ops[at + 1 :], cell))
                return
            copier.visit(op)
        builder.set(cell, copier.mapped(factor.value))

    result = builder.declare(constant(factor.value.elem, 0))
    write(factor.body, result)
    value = builder.get(result)
    return replace(factor, body=remove_dead_code(tuple(builder.ops), [value]), value=value)
