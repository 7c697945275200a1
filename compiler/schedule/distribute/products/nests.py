"""Finds the matrix products in a parallel loop, and sorts its axes by which operand they index."""

from __future__ import annotations

from dataclasses import dataclass

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.geometry import Geometry
from klc.compiler.schedule.loops import is_ordered, is_pinned
from klc.lang.analysis.uniformity import varying
from klc.lang.elements import Elem
from klc.lang.ir.ops import Accumulate, Block, Check, Forall, Index, Op, Store
from klc.lang.ir.poly import Poly, product
from klc.lang.ir.traverse import defined_in, find, operands, state, walk
from klc.lang.ir.values import Cell, Value

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Factor:
    """One side of a product, as a function of the outer loop's indices and of `depth_index`."""

    body: Block
    value: Value
    depth_index: Value


@dataclass(frozen=True)
class Contraction:
    """The loop over the depth of one product."""

    loop: Forall
    update: Accumulate
    left: Factor
    right: Factor


@dataclass(frozen=True)
class ProductNest:
    """A loop whose body holds products of one depth. The rest of the body is their *epilogue*."""

    loop: Forall
    contractions: tuple[Contraction, ...]
    rows: Axes
    """The axes that only the left operands depend on."""
    columns: Axes
    """Those that only the right operands do."""

    @property
    def batch(self) -> Axes:
        axes = range(len(self.loop.indices))
        return tuple(axis for axis in axes if axis not in self.rows + self.columns)

    @property
    def shape(self) -> tuple[Poly, Poly, Poly]:
        """Its rows, columns and depth."""
        [depth] = self.contractions[0].loop.extents
        return product(self.extents(self.rows)), product(self.extents(self.columns)), depth

    @property
    def epilogue(self) -> Block:
        """What uses the totals, without the loops that make them."""
        loops = {each.loop for each in self.contractions}
        return tuple(op for op in self.loop.body if op not in loops)

    def extents(self, axes: Axes) -> Index:
        return tuple(self.loop.extents[axis] for axis in axes)


def product_nest(loop: Forall, geometry: Geometry) -> ProductNest | None:
    """The products of `loop`, if it has any. The columns are the side that its stores run on."""
    if is_pinned(loop) or is_ordered(loop) or not any(map(_product_update, loop.body)):
        return None
    by_axis = [varying(loop.body, [index]) for index in loop.indices]

    def axes_of(value: Value) -> set[int]:
        return {axis for axis, dependent in enumerate(by_axis) if value in dependent}

    nest: ProductNest | None = None
    for at, inner in enumerate(loop.body):
        if not (isinstance(inner, Forall) and (update := _product_update(inner))):
            continue
        sides = _factors(loop, at, update)
        if sides is None:
            continue
        first, second = (axes_of(side.value) for side in sides)
        rows, columns = tuple(sorted(first - second)), tuple(sorted(second - first))
        if (rows == nest.columns) if nest else _stores_run_along(loop, rows, geometry):
            sides, rows, columns = sides[::-1], columns, rows
        # Filling a tile checks each row against one column, and each column against one row.
        checked = (axes_of(op.condition) for op in find(sides[0].body, Check))
        if not (rows and columns) or any(each & {*rows} and each & {*columns} for each in checked):
            continue
        found = ProductNest(loop, (Contraction(inner, update, *sides),), rows, columns)
        if nest is None:
            nest = found
        elif _kind(found) == _kind(nest):
            nest = ProductNest(loop, nest.contractions + found.contractions, rows, columns)
    return nest


def _stores_run_along(loop: Forall, axes: Axes, geometry: Geometry) -> bool:
    stores = find(loop.body, Store)
    return any(geometry.is_adjacent(op, loop.indices[axis]) for op in stores for axis in axes[-1:])


def _kind(nest: ProductNest) -> object:
    """Equal for products that can share a loop over their depth."""
    first = nest.contractions[0]
    return nest.rows, nest.columns, nest.shape, first.left.value.elem, first.right.value.elem


def _product_update(op: Op) -> Accumulate | None:
    if isinstance(op, Forall) and len(op.indices) == 1 and isinstance(op.body[-1], Accumulate):
        update = op.body[-1]
        return update if update.factors and update.operator.elems != (Elem.BOOL,) else None
    return None


def _factors(outer: Forall, at: int, update: Accumulate) -> tuple[Factor, Factor] | None:
    """None unless the depth is the same throughout, and the operands can be computed apart."""
    inner = outer.body[at]
    assert isinstance(inner, Forall) and update.factors
    local = {*outer.indices, *defined_in(outer.body)}
    if not local.isdisjoint(operands(inner)):
        return None
    before = outer.body[:at] + inner.body[:-1]
    left, right = (
        Factor(remove_dead_code(before, [value]), value, inner.indices[0])
        for value in update.factors
    )
    return (left, right) if _only_computes(left.body) and _only_computes(right.body) else None


def _only_computes(block: Block) -> bool:
    """Whether it may be run any number of times: it at most reads, and checks."""
    own = {each for op in walk(block) if op.effect.declares for each in state(op)}
    return all(
        not (op.effect.communicates or op.effect.is_atomic)
        and (not op.effect.writes or own.issuperset(state(op)))
        and all(each in own for each in state(op) if isinstance(each, Cell))
        for op in walk(block)
    )
