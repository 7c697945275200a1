"""The loops around a product of tiles: one that gives its totals their start, and its epilogue."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.distribute.products.nests import ProductNest, only_reads
from klc.compiler.schedule.slices import checks_in, slice_for
from klc.lang.elements import Elem
from klc.lang.ir.ops import (
    Access,
    Accumulate,
    Block,
    Compute,
    Declare,
    Forall,
    Get,
    Index,
    Op,
    Opcode,
    Store,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import operands, state, walk
from klc.lang.ir.values import Buffer, Value


class Seed(NamedTuple):
    """What the epilogue first adds to a product, which the totals can as well start from."""

    addition: Compute
    body: Block
    value: Value


def seed_of(nest: ProductNest) -> Seed | None:
    """Only where the order of additions is free."""
    [contraction], body = nest.contractions, nest.loop.body
    [cell], [zero] = contraction.update.cells, contraction.update.operator.identity
    match [op for op in walk(nest.epilogue) if cell in state(op)]:
        case [Declare() as start, Get(result=total)] if start.initial is zero:
            users = [op for op in walk(body) if total in operands(op)]
        case _:
            return None
    match users:
        case [Compute(opcode=Opcode.ADD) as addition] if addition in body and (
            addition.fast or total.elem is Elem.I32
        ):
            value = addition.args[addition.args[0] is total]
            earlier = body[: body.index(addition)]
            checks = (op for op in checks_in(earlier) if op is not contraction.loop)
            before = slice_for(earlier, [value], checks)
            is_apart = contraction.loop not in before and only_reads(before)
            return Seed(addition, before, value) if is_apart else None
    return None


def first_totals(nest: ProductNest, totals: Buffer, seed: Seed | None) -> Forall:
    [zero] = nest.contractions[0].update.operator.identity

    def write(copier: Rewriter, index: Index) -> None:
        value = copier.evaluate(seed.body, seed.value) if seed else zero
        copier.builder.emit(Store(totals, index, value, Access(nest.loop.span)))

    return _over_totals(nest, Rewriter(), write, nest.shape[:2] if seed else totals.shape)


def moved_totals(nest: ProductNest, totals: Buffer, tile: Buffer) -> Forall:
    def write(copier: Rewriter, index: Index) -> None:
        builder, access = copier.builder, Access(nest.loop.span)
        builder.emit(Store(tile, index, builder.load(totals, index, access), access))

    return _over_totals(nest, Rewriter(), write, nest.shape[:2])


def epilogue(totals: Mapping[ProductNest, Buffer], seed: Seed | None) -> Forall:
    """The one loop of all these nests, with each product read from its tile."""
    nest = next(iter(totals))
    copier = _TotalsReader(totals, seed)
    return _over_totals(nest, copier, lambda *_: copier.inline(nest.loop.body), nest.shape[:2])


def add_total(copier: Rewriter, update: Accumulate, total: Value) -> None:
    """Stands for the loop around `update`. A total is never -0, so adding it to 0 does nothing."""
    builder, [cell] = copier.builder, copier.mapped(update.cells)
    if builder.get(cell).constant == 0:
        builder.set(cell, total)
    else:
        builder.emit(Accumulate(update.operator, (cell,), (total,), update.span))


def _over_totals(
    nest: ProductNest, copier: Rewriter, write: Callable[[Rewriter, Index], None], shape: Index
) -> Forall:
    """A loop whose axes are the rows and then the columns."""
    with copier.builder.forall(shape, nest.loop.span) as indices:
        copier.bind((nest.loop.indices[axis] for axis in nest.rows + nest.columns), indices)
        write(copier, tuple(map(Poly.of, indices)))
    [loop] = copier.builder.ops
    assert isinstance(loop, Forall)
    return replace(loop, body=remove_dead_code(loop.body))


class _TotalsReader(Rewriter):
    def __init__(self, totals: Mapping[ProductNest, Buffer], seed: Seed | None) -> None:
        super().__init__()
        self._totals, self._seed = totals, seed

    def visit(self, op: Op) -> None:
        for nest, tile in self._totals.items():
            [contraction] = nest.contractions
            if op is not contraction.loop and not (self._seed and op is self._seed.addition):
                continue
            index = tuple(Poly.of(nest.loop.indices[axis]) for axis in nest.rows + nest.columns)
            total = self.builder.load(tile, self.mapped(index), Access(nest.loop.span))
            if isinstance(op, Compute):
                self.replacements[op.result] = total
            else:
                add_total(self, contraction.update, total)
            return
        self.copy(op)
