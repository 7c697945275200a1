"""How an operand of a product lies in memory, and whether it can be copied just as it is."""

from __future__ import annotations

from collections.abc import Hashable

from klc.compiler.lane.matrices import MATRIX_INSTRUCTIONS, UNIT_BYTES
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.blocks import Blocking
from klc.compiler.schedule.distribute.products.nests import Factor, ProductNest
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Compute, Index, Load
from klc.lang.ir.poly import ZERO, Poly, product, unflatten
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import defined_in, find
from klc.lang.ir.values import Value

_ALONG, _DOWN = Value(Elem.I64), Value(Elem.I64)
"""Stand for any position along the side, and any along the depth."""


class OperandView:
    """A factor as a matrix for each batch, over a *side* (rows or columns) and the depth."""

    def __init__(
        self,
        factor: Factor,
        nest: ProductNest,
        is_left: bool,
        blocking: Blocking,
        context: Scheduling,
    ) -> None:
        self.factor, self.is_left, self.elem = factor, is_left, blocking.operand
        self._nest, self._context = nest, context
        self.axes = nest.rows if is_left else nest.columns
        self.shape = product(nest.extents(self.axes)), nest.shape[2]
        self.load = _plain_load(factor)
        self.reads_along_depth = self._runs_along_depth()
        """Whether its memory is better read along the depth than along the side."""
        self.is_depth_last = self.reads_along_depth
        """Whether its tile has the depth as its last axis."""
        if not context.target.is_gpu and not is_left:
            self.is_depth_last = False  # Vectors lie along the columns.
        elif blocking.unit != "fma" and not MATRIX_INSTRUCTIONS[self.elem].can_transpose:
            self.is_depth_last = True

    @property
    def identity(self) -> Hashable:
        """Equal for views on one side that are known to hold the same elements."""
        if self.load is None:
            return self.factor
        return self.is_left, self.load.buffer, self._offset(self.load)

    def element(self, builder: Builder, batch: Index, position: Poly, depth: Poly) -> Value:
        """Writes the code for one element, in the type that is multiplied."""
        copier, bindings = Rewriter(builder), self._bindings(batch, position, depth)
        copier.bind(bindings, bindings.values())
        return builder.cast(copier.evaluate(self.factor.body, self.factor.value), self.elem)

    def is_copyable(self) -> bool:
        """Whether the rows of its tile are aligned runs of memory, already of the right type."""
        context, load = self._context, self.load
        if load is None or load.result.elem is not self.elem:
            return False
        offset, last = self._offset(load), _DOWN if self.is_depth_last else _ALONG
        if offset.slope(last) != self.elem.size:
            return False
        context.geometry.learn_alignment(load, UNIT_BYTES, context.assumptions)
        start = offset.at({last: ZERO}) + Poly.of(context.geometry.addresses.get(load.buffer, 0))
        return context.assumptions.facts.divisor(start) % UNIT_BYTES == 0

    def _bindings(self, batch: Index, position: Poly, depth: Poly) -> dict[Value, Poly]:
        """The other side's axes matter only to checks, which hold for one index if for any."""
        nest = self._nest
        known = dict(zip(nest.batch, batch, strict=True))
        known.update(zip(self.axes, unflatten(position, nest.extents(self.axes)), strict=True))
        bindings = {index: known.get(axis, ZERO) for axis, index in enumerate(nest.loop.indices)}
        return bindings | {self.factor.depth_index: depth}

    def _offset(self, load: Load) -> Poly:
        batch = tuple(Poly.of(self._nest.loop.indices[axis]) for axis in self._nest.batch)
        bindings = self._bindings(batch, Poly.of(_ALONG), Poly.of(_DOWN))
        return self._context.geometry.offset(load).at(bindings)

    def _runs_along_depth(self) -> bool:
        across, loads = self._nest.loop.indices[self.axes[-1]], find(self.factor.body, Load)
        if any(self._offset(op).slope(_DOWN) == op.buffer.elem.size for op in loads):
            return True
        return not any(self._context.geometry.is_adjacent(op, across) for op in loads)


def _plain_load(factor: Factor) -> Load | None:
    """The load that is all of `factor`, if its subscripts follow directly from the indices."""
    loads = [op for op in factor.body if not isinstance(op, Compute)]
    if len(loads) != 1 or not isinstance(load := loads[0], Load) or load.result is not factor.value:
        return None
    used = (value for subscript in load.index for value in subscript.values())
    return load if defined_in(factor.body).isdisjoint(used) else None


def oriented(side: Poly, depth: Poly, is_depth_last: bool) -> tuple[Poly, Poly]:
    return (side, depth) if is_depth_last else (depth, side)
