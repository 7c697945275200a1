"""Finds the matrix products in a parallel loop, and sorts its axes by which operand they index."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from klc.compiler.passes.dead_code import remove_dead_code
from klc.compiler.schedule.geometry import Geometry
from klc.compiler.schedule.loops import is_ordered, is_pinned
from klc.compiler.schedule.slices import checks_in, slice_for
from klc.lang.analysis.effects import effects
from klc.lang.analysis.uniformity import varying
from klc.lang.elements import Elem
from klc.lang.ir.ops import Accumulate, Block, Check, Forall, Index, Op, Store
from klc.lang.ir.poly import ONE, Poly, product
from klc.lang.ir.traverse import defined_in, find, operands, state, walk
from klc.lang.ir.values import Cell, Value

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Factor:
    """One side of a product, as a function of the outer loop's indices and of `depth_index`."""

    body: Block
    value: Value
    depth_index: Value

    @property
    def is_computed(self) -> bool:
        """Whether its value comes from arithmetic, and not straight from memory."""
        return self.value.definition is not None


@dataclass(frozen=True)
class Contraction:
    """The loop over the depth of one product."""

    loop: Forall
    update: Accumulate
    left: Factor
    right: Factor

    @property
    def elems(self) -> tuple[Elem, Elem]:
        return self.left.value.elem, self.right.value.elem

    @property
    def is_fast(self) -> bool:
        """Whether narrow factors were widened under `@fast`. Their product may always fuse."""
        term = self.update.values[0].definition
        return term is not None and all(arg.definition and arg.definition.fast for arg in term.args)


@dataclass(frozen=True)
class ProductNest:
    """A loop whose body holds products of one depth. The rest of the body is their *epilogue*."""

    loop: Forall
    contractions: tuple[Contraction, ...]
    rows: Axes
    """The axes that only the left operands depend on."""
    columns: Axes
    """Those that only the right operands do."""
    repeats: Poly = ONE
    """The iterations of a loop around it, which share its grid."""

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
    def factors(self) -> list[Factor]:
        return [side for each in self.contractions for side in (each.left, each.right)]

    @property
    def is_fast(self) -> bool:
        return all(each.is_fast for each in self.contractions)

    @property
    def epilogue(self) -> Block:
        """What uses the totals, without the loops that make them."""
        loops = {each.loop for each in self.contractions}
        return tuple(op for op in self.loop.body if op not in loops)

    @property
    def transposed(self) -> ProductNest:
        """The same, with the two sides changed about."""
        swapped = (replace(each, left=each.right, right=each.left) for each in self.contractions)
        return replace(self, contractions=tuple(swapped), rows=self.columns, columns=self.rows)

    def extents(self, axes: Axes) -> Index:
        return tuple(self.loop.extents[axis] for axis in axes)


def product_nest(loop: Forall, geometry: Geometry) -> ProductNest | None:
    """The first product of `loop`, with those that can share a loop over their depth."""
    nests = list(product_nests(loop, geometry))
    alike = tuple(nest.contractions[0] for nest in nests if _kind(nest) == _kind(nests[0]))
    return replace(nests[0], contractions=alike) if nests else None


def product_nests(loop: Forall, geometry: Geometry) -> Iterator[ProductNest]:
    """A nest for each product of `loop`. The columns are the side that its stores run on."""
    if is_pinned(loop) or is_ordered(loop) or not any(map(_product_update, loop.body)):
        return
    by_axis = [varying(loop.body, [index]) for index in loop.indices]

    def axes_of(value: Value) -> set[int]:
        return {axis for axis, dependent in enumerate(by_axis) if value in dependent}

    nest: ProductNest | None = None
    for each in contractions_in(loop):
        first, second = axes_of(each.left.value), axes_of(each.right.value)
        rows, columns = tuple(sorted(first - second)), tuple(sorted(second - first))
        is_reversed = rows == nest.columns if nest else _stores_run_along(loop, rows, geometry)
        if is_reversed:
            each, rows, columns = replace(each, left=each.right, right=each.left), columns, rows
        # Filling a tile checks each row against one column, and each column against one row.
        checked = (axes_of(op.condition) for op in find(each.left.body, Check))
        if rows and columns and not any(axes & {*rows} and axes & {*columns} for axes in checked):
            nest = ProductNest(loop, (each,), rows, columns)
            yield nest


def contractions_in(loop: Forall) -> Iterator[Contraction]:
    """Those directly in `loop`, with their factors in the order that the source has them."""
    for at, inner in enumerate(loop.body):
        if not (isinstance(inner, Forall) and (update := _product_update(inner))):
            continue
        if sides := _factors(loop, at, update):
            yield Contraction(inner, update, *sides)


def _stores_run_along(loop: Forall, axes: Axes, geometry: Geometry) -> bool:
    stores = find(loop.body, Store)
    return any(geometry.is_adjacent(op, loop.indices[axis]) for op in stores for axis in axes[-1:])


def _kind(nest: ProductNest) -> object:
    """Equal for products that can share a loop over their depth."""
    return nest.rows, nest.columns, nest.shape, nest.contractions[0].elems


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
    # The operands cannot tell whether an earlier result has been stored.
    read = effects(outer.body).reads
    earlier = (op for op in outer.body[:at] if not isinstance(op, Store) or op.buffer in read)
    before = *earlier, *inner.body[:-1]
    if not only_reads(remove_dead_code(before, update.factors)):
        return None
    # A check inside the code of one operand is no business of the other's.
    inside = set(slice_for(before, update.factors))
    checks = [op for op in checks_in(before) if op not in inside]
    left, right = (
        Factor(
            remove_dead_code(slice_for(before, [value], checks), [value]), value, inner.indices[0]
        )
        for value in update.factors
    )
    return left, right


def only_reads(block: Block) -> bool:
    """Whether it may be run any number of times: it at most reads, and checks."""
    own = {each for op in walk(block) if op.effect.declares for each in state(op)}
    return all(
        not (op.effect.communicates or op.effect.is_atomic)
        and (not op.effect.writes or own.issuperset(state(op)))
        and all(each in own for each in state(op) if isinstance(each, Cell))
        for op in walk(block)
    )
