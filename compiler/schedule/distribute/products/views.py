"""How an operand of a product lies in memory, and whether it can be copied just as it is."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial, reduce
from typing import NamedTuple

from klc.compiler.lane.matrices import MATRIX_INSTRUCTIONS, UNIT_BYTES
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.products.blocks import Blocking
from klc.compiler.schedule.distribute.products.nests import Factor, ProductNest
from klc.compiler.schedule.extents import lesser
from klc.compiler.schedule.loops import index_facts, tiles_in
from klc.compiler.schedule.runs import by_runs
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import conjuncts
from klc.lang.ir.ops import (
    Block,
    Compute,
    Declare,
    For,
    Forall,
    Get,
    If,
    Index,
    Load,
    Op,
    Opcode,
    Set,
    While,
)
from klc.lang.ir.poly import ONE, ZERO, Poly, product, unflatten
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, contains, defined_in, definitions, find
from klc.lang.ir.values import Value, constant

_ALONG, _DOWN = Value(Elem.I64), Value(Elem.I64)
"""Stand for any position along the side, and any along the depth."""
_WITHIN = Value(Elem.I64)
"""Stands for any place in a unit."""

Limit = tuple[Poly, Poly]
"""A subscript, and what it must stay below."""


class PlainRead(NamedTuple):
    load: Load
    limits: tuple[Compute, ...] = ()
    """Comparisons that must hold, or the element is zero."""


class OperandView:
    """A factor as a matrix for each batch, over a *side* (rows or columns) and the depth."""

    def __init__(
        self,
        factor: Factor,
        nest: ProductNest,
        is_left: bool,
        blocking: Blocking,
        context: Scheduling,
        around: Block = (),
    ) -> None:
        """`around` is the loop of the group that `nest` stands in, if it does."""
        self._tiles, self._facts = tiles_in(around), index_facts(around)
        self.factor, self.is_left, self.elem = factor, is_left, blocking.operand
        self._nest, self._context = nest, context
        self.axes = nest.rows if is_left else nest.columns
        self.shape = product(nest.extents(self.axes)), nest.shape[2]
        self.plain = plain_read(factor)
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
        if self.plain is None or self.plain.limits:
            return self.factor
        return self.is_left, self.plain.load.buffer, self._offset(self.plain.load)

    def element(self, builder: Builder, batch: Index, position: Poly, depth: Poly) -> Value:
        """Writes the code for one element, in the type that is multiplied."""
        copier, bindings = Rewriter(builder), self._bindings(batch, position, depth)
        copier.bind(bindings, bindings.values())
        return builder.cast(copier.evaluate(self.factor.body, self.factor.value), self.elem)

    def is_copyable(self) -> bool:
        """Whether the rows of its tile are aligned runs of memory, already of the right type."""
        context, plain = self._context, self.plain
        if plain is None or plain.load.result.elem is not self.elem or self._limits() is None:
            return False
        if (load := plain.load).buffer in self._tiles:
            return False
        offset, last = self._offset(load), _DOWN if self.is_depth_last else _ALONG
        if offset.slope(last) != self.elem.size:
            return False
        context.geometry.learn_alignment(load, UNIT_BYTES, context.assumptions)
        start = offset.at({last: ZERO}) + Poly.of(context.geometry.addresses.get(load.buffer, 0))
        return context.assumptions.facts.divisor(start) % UNIT_BYTES == 0

    def is_gatherable(self) -> bool:
        """Whether each unit of its tile is an aligned run of memory, wherever that may lie."""
        context, unit = self._context, UNIT_BYTES // self.elem.size
        load, facts = _final_load(self.factor), context.assumptions.facts
        if load is None or load.result.elem is not self.elem or load.buffer in self._tiles:
            return False
        context.geometry.learn_alignment(load, UNIT_BYTES, context.assumptions)
        last, length = (_DOWN, self.shape[1]) if self.is_depth_last else (_ALONG, self.shape[0])

        def in_unit(poly: Poly) -> Poly:
            poly = poly.at(self._anywhere()).at({last: unit * Poly.of(last) + Poly.of(_WITHIN)})
            with facts.scope():
                facts.assume_index(Poly.of(_WITHIN), Poly.of(unit))
                return by_runs(poly, facts)

        others = [op for op in find(self.factor.body, Load) if op is not load]
        opaque = [op for op in find(self.factor.body, Compute) if op.result.poly is None]
        polys = [each for op in others for each in op.index]
        polys += (Poly.of(arg) for op in opaque for arg in op.args if arg.elem is Elem.I64)
        start = in_unit(context.geometry.offset(load)) - Poly.of(_WITHIN) * self.elem.size
        start += Poly.of(context.geometry.addresses.get(load.buffer, 0))
        return (
            not any(each.mentions(_WITHIN) for each in (start, *map(in_unit, polys)))
            and facts.divisor(start) % UNIT_BYTES == 0
            and facts.divisor(length) % unit == 0
        )

    def copy(self, builder: Builder, batch: Index, position: Poly, depth: Poly) -> Value:
        """Writes the load of one element of a copyable view, which must lie inside it."""
        assert self.plain is not None
        load, bindings = self.plain.load, self._bindings(batch, position, depth)
        return builder.load(load.buffer, tuple(at.at(bindings) for at in load.index), load.access)

    def ends(self, builder: Builder, batch: Index, tile: Index) -> tuple[Poly, Poly]:
        """Where a copyable view turns to zeros, along the side and the depth.

        If tiles of this shape fit it exactly, that is as far as its tensor goes, which suits the
        copy engine.
        """
        assert self.plain is not None
        load, ends = self.plain.load, []
        origin = self._bindings(batch, ZERO, ZERO)
        subscripts = list(zip(load.index, load.buffer.shape, strict=True))
        for axis, limits in enumerate(self._limits() or ()):
            edges = [limit for limit in subscripts if self._axis_of(limit[0]) == axis]
            # Past the side lie only totals that mean nothing, so it need not be cut off.
            follows_data = axis == 0 and self._context.assumptions.follows_data(self.shape[0])
            is_exact = follows_data or self.shape[axis] % tile[axis] == 0
            cuts = (limits or edges[:1]) if is_exact else limits
            found = [end - start.at(origin) for start, end in cuts]
            if not (is_exact and cuts):
                found.append(self.shape[axis])
            ends.append(reduce(partial(lesser, builder), found))
        return ends[0], ends[1]

    def _limits(self) -> tuple[list[Limit], list[Limit]] | None:
        """Those of the side and of the depth. None unless each cuts off the far end of one."""
        assert self.plain is not None
        limits: tuple[list[Limit], list[Limit]] = [], []
        local = {*self._nest.loop.indices, self.factor.depth_index}
        for test in self.plain.limits:
            subscript, end = map(Poly.of, test.args)
            start = subscript.at(dict.fromkeys(local, ZERO))
            provers = self._facts, self._context.assumptions.facts
            is_inside = any(each.nonnegative(start) for each in provers)
            cuts_start = test.opcode is Opcode.IN_RANGE and not is_inside
            axis = self._axis_of(subscript)
            if axis is None or cuts_start or not local.isdisjoint(end.values()):
                return None
            limits[axis].append((subscript, end))
        return limits

    def _axis_of(self, subscript: Poly) -> int | None:
        """0 if it follows the side step for step and ignores the depth, and 1 for the reverse."""
        moved = subscript.at(self._anywhere())
        slopes = moved.slope(_ALONG), moved.slope(_DOWN)
        return {(ONE, ZERO): 0, (ZERO, ONE): 1}.get(slopes)  # type: ignore[arg-type]

    def _anywhere(self) -> dict[Value, Poly]:
        batch = tuple(Poly.of(self._nest.loop.indices[axis]) for axis in self._nest.batch)
        return self._bindings(batch, Poly.of(_ALONG), Poly.of(_DOWN))

    def _bindings(self, batch: Index, position: Poly, depth: Poly) -> dict[Value, Poly]:
        """The other side's axes matter only to checks, which hold for one index if for any."""
        nest = self._nest
        known = dict(zip(nest.batch, batch, strict=True))
        known.update(zip(self.axes, unflatten(position, nest.extents(self.axes)), strict=True))
        bindings = {index: known.get(axis, ZERO) for axis, index in enumerate(nest.loop.indices)}
        return bindings | {self.factor.depth_index: depth}

    def _offset(self, load: Load) -> Poly:
        return self._context.geometry.offset(load).at(self._anywhere())

    def _runs_along_depth(self) -> bool:
        across, loads = self._nest.loop.indices[self.axes[-1]], find(self.factor.body, Load)
        if any(self._offset(op).slope(_DOWN) == op.buffer.elem.size for op in loads):
            return True
        return not any(self._context.geometry.is_adjacent(op, across) for op in loads)


def plain_read(factor: Factor) -> PlainRead | None:
    """The load that is all of `factor` but for padding, if the indices give its subscripts."""
    match _besides_arithmetic(factor.body):
        case [Load() as load] if load.result is factor.value:
            found = PlainRead(load)
        case [Declare() as zero, If(otherwise=()) as branch, Get() as get] if (
            get.result is factor.value and zero.initial is constant(zero.cell.elem, 0)
        ):
            match _besides_arithmetic(branch.then), _limits_in(branch.condition):
                case [Load() as load, Set() as kept], [*limits] if kept.value is load.result:
                    found = PlainRead(load, tuple(limits))
                case _:
                    return None
        case _:
            return None
    polys = (*found.load.index, *(Poly.of(arg) for test in found.limits for arg in test.args))
    used = (value for poly in polys for value in poly.values())
    return found if defined_in(factor.body).isdisjoint(used) else None


def _final_load(factor: Factor) -> Load | None:
    """The last load, if the value is what that gives, or else zero, and there is no loop."""
    loads, value = find(factor.body, Load), factor.value
    if not loads or contains(factor.body, For, Forall, While):
        return None
    while value is not loads[-1].result:
        cells = [op.cell for op in find(factor.body, Get) if op.result is value]
        zeros = [op for op in find(factor.body, Declare) if op.initial is constant(value.elem, 0)]
        sets = [op for op in find(factor.body, Set) if op.cell in cells]
        # Set in the block of its value, so that it is set whenever that is loaded.
        makers = (
            block
            for op in find(factor.body, If)
            for block in blocks(op)
            if sets[:1] and sets[0] in block
        )
        if len(sets) != 1 or not any(op.cell in cells for op in zeros):
            return None
        value = sets[0].value
        if not any(value in definitions(op) for block in makers for op in block):
            return None
    return loads[-1]


def _besides_arithmetic(block: Block) -> list[Op]:
    return [op for op in block if not isinstance(op, Compute)]


def _limits_in(condition: Value) -> list[Compute] | None:
    """The comparisons of subscripts that make up `condition`, if nothing else does."""
    limits = []
    for part, truth in conjuncts(condition, True):
        test = part.definition
        if not (truth and test and test.opcode in (Opcode.LT, Opcode.IN_RANGE)):
            return None
        limits.append(test)
    return limits if all(test.args[0].elem is Elem.I64 for test in limits) else None


def oriented(side: Poly, depth: Poly, is_depth_last: bool) -> tuple[Poly, Poly]:
    return (side, depth) if is_depth_last else (depth, side)
