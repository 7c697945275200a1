"""Judges whether a lazy tensor is cheaper to store than to compute again at each use.

This is policy, and all its numbers are here, in the units of `cost`. No answer changes which
elements are taken, or whether a check fails.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cached_property
from itertools import dropwhile

from klc.compiler.passes.cost import cost, trips
from klc.compiler.passes.demand import Demand, Demands
from klc.lang.analysis.places import Loop
from klc.lang.ir.ops import Accumulate, Block, Element, Forall, Generate, If, Index, Load
from klc.lang.ir.poly import Poly, Quotient, product
from klc.lang.ir.traverse import find, walk
from klc.lang.ir.values import Dimension, Lazy, Value

_MAX_COPIES = 32
_MAX_COPIES_PER_USE = 4
"""Past both, inlining is multiplying the code. Storing then keeps a chain's code linear."""
_MAX_DEPTH = 32
"""Of the loops and branches around a copy, which every later stage walks recursively."""
_MAX_SUBSCRIPT = 48
"""In atoms. Each `%` that is substituted into another doubles the polynomial."""
_FEW_ELEMENTS = 8
"""So few single elements take less work than a whole tensor is likely to."""
_CHEAP_LOOP = 256
"""A loop that costs no more is unrolled, and counts as arithmetic."""
_LONG_AXIS = 8
_COSTLY_ELEMENT = 20
"""An element that costs about an `exp` is not computed again all along a long axis."""
_COSTLY_GATHER = 8
"""Nor is one that costs a division, or two reads, for each edge of a graph."""
_COSTLY_EPILOGUE = 3 * _COSTLY_ELEMENT
"""Work after a product that costs so much is not done again in each loop that takes it."""
_LARGEST_TABLE = 1 << 12
"""In elements. A constant size up to this counts as less than any unknown count of look-ups."""
_TRIP_THROUGH_MEMORY = 128
"""About the instructions that a core runs while one element is written out and read back.

A record of faults adds nothing to it, since inlined copies would each pay for their checks too.
"""
_GATHER = 32
"""A read at a clamp of a clamp, or the like, which is no longer a load of one vector."""
_WINDOW = 64
"""A constant axis no longer than this is taken for a window, and not for a pass over a tensor."""
_TYPICAL_EXTENT = Poly.of(1 << 12)
"""Stands for every unknown in a ratio of sizes. It makes margins such as `N - 4` negligible."""


class Recomputation:
    """Each question is about a tensor that `demands` has resolved."""

    def __init__(self, demands: Demands) -> None:
        self._demands = demands

    def is_worse(self, op: Generate) -> bool:
        """Whether to store `op`."""
        copies = self._demands.copies[op.tensor]
        is_wasteful = (
            _repeats_a_loop(op, copies)
            or _hides_a_product(op, copies)
            or self._repeats_arithmetic(op, copies)
            or self._repeats_an_epilogue(op, copies)
            or self._is_gathered_often(op, copies)
            or self._work_repeated_by_windows(op, copies) >= _TRIP_THROUGH_MEMORY
        )
        return self._multiplies_code(op, copies) or (is_wasteful and self._has_room(op))

    def _multiplies_code(self, op: Generate, copies: list[Demand]) -> bool:
        uses = len(self._demands.uses[op.tensor])
        is_multiplied = uses > 1 and len(copies) > max(_MAX_COPIES, _MAX_COPIES_PER_USE * uses)
        return is_multiplied or any(
            len(copy.path) > _MAX_DEPTH or any(each.size > _MAX_SUBSCRIPT for each in copy.index)
            for copy in copies
        )

    def _repeats_arithmetic(self, op: Generate, copies: list[Demand]) -> bool:
        """Whether a broadcast repeats a costly element, as `exp(a) @ b` does for each column."""
        shape = op.tensor.shape
        is_repeated = any(_is_broadcast_outwards(copy) and copy.is_total(shape) for copy in copies)
        is_costly = self._costs[op.tensor] >= _COSTLY_ELEMENT
        return is_repeated and is_costly and not _unpacks_an_operand(op, copies)

    def _repeats_an_epilogue(self, op: Generate, copies: list[Demand]) -> bool:
        """Whether several loops compute it from a product, which they would need stored instead."""
        is_costly = self._epilogues.get(op.tensor, 0) >= _COSTLY_EPILOGUE
        is_outermost = not self._demands.definitions[op]
        return is_costly and is_outermost and sum(c.is_total(op.tensor.shape) for c in copies) > 1

    @cached_property
    def _epilogues(self) -> dict[Lazy, int]:
        """For each tensor that follows a product element for element, what it costs from there."""
        costs: dict[Lazy, int] = {}
        for op in self._demands.definitions:
            sources = {each.tensor for each in find(op.body, Element)} & costs.keys()
            if any(each.factors for each in find(op.body, Accumulate)):
                costs[op.tensor] = 0
            elif alike := [costs[each] for each in sources if each.shape == op.tensor.shape]:
                costs[op.tensor] = cost(op.body) + max(alike)
        return costs

    def _is_gathered_often(self, op: Generate, copies: list[Demand]) -> bool:
        """Whether it is a costly vector, and subscripts from data take each element many times."""
        reads = sum(isinstance(each, Load | Element) for each in walk(op.body))
        if rank(op.tensor.shape) != 1 or (reads < 2 and self._costs[op.tensor] < _COSTLY_GATHER):
            return False

        def is_by_data(copy: Demand) -> bool:
            values = (value for subscript in copy.index for value in subscript.values())
            return not all(isinstance(value, Dimension) or value in copy.axes for value in values)

        size = product(op.tensor.shape)
        repeats = (list(copy.ignored_axes.values()) for copy in copies if is_by_data(copy))
        if size.constant is not None and 0 <= size.constant <= _LARGEST_TABLE:
            return any(product(extents).constant is None for extents in repeats)
        # As the nodes of a graph do: one iteration for each element, with a loop of gathers in it.
        return any(len(extents) > 1 and size in extents for extents in repeats)

    def _work_repeated_by_windows(self, op: Generate, copies: list[Demand]) -> float:
        """For each element, in instructions."""
        overlap = self._overlap(op, copies)
        if overlap <= 1:
            return 0
        work = self._costs[op.tensor]
        if any(self._is_indirect(copy.index) for copy in copies):
            reads = (each for each in walk(op.body) if isinstance(each, Load | Element))
            work += _GATHER * sum(self._is_indirect(read.index) for read in reads)
        return (overlap - 1) * work

    def _is_indirect(self, index: Index) -> bool:
        """Whether it has a subscript that a lazy element computes, as by a clamp or a load."""
        return any(value in self._demands.computed for each in index for value in each.values())

    def _overlap(self, op: Generate, copies: list[Demand]) -> float:
        """About how often one pass computes each element, as a stencil or a filter does per tap."""
        size = product(op.tensor.shape)
        passes: dict[frozenset[Value], dict[object, int]] = defaultdict(dict)
        for copy in copies:
            still = () if self._is_indirect(copy.index) else copy.ignored_axes
            moving = {index: extent for index, extent in copy.axes.items() if index not in still}
            count = product(moving.values())
            if set(count.values()) <= set(size.values()):
                long = (i for i, n in moving.items() if n.constant is None or n.constant > _WINDOW)
                windows = tuple(entry.copy for entry in copy.path if isinstance(entry.op, Loop))
                passes[frozenset(long)][copy.index, windows] = _typical(count)
        most = max((sum(counts.values()) for counts in passes.values()), default=0)
        return most / max(_typical(size), 1)

    @cached_property
    def _costs(self) -> dict[Lazy, int]:
        """Of one element, with those of the tensors that are mapped to it one for one."""
        costs: dict[Lazy, int] = {}
        for op in self._demands.definitions:
            sources = Counter(each.tensor for each in find(op.body, Element))
            inherited = sum(
                costs.get(source, 0)
                for source, reads in sources.items()
                if reads == 1 and rank(source.shape) == rank(op.tensor.shape)
            )
            costs[op.tensor] = min(cost(op.body) + inherited, _TRIP_THROUGH_MEMORY)
        return costs

    def _has_room(self, op: Generate) -> bool:
        """Whether it can be stored where it is: a single lane holds only a constant shape."""
        in_a_lane = any(
            isinstance(outer, Generate)
            or (isinstance(outer, Forall) and outer.construct != "parallel")
            for outer, _, _ in self._demands.definitions[op]
        )
        return not in_a_lane or trips(op) is not None


def rank(shape: Index) -> int:
    """The number of axes that may hold more than one element."""
    return sum(extent != 1 for extent in shape)


def _repeats_a_loop(op: Generate, copies: list[Demand]) -> bool:
    if not _holds_a_long_loop(op.body):
        return False
    if len(copies) <= _FEW_ELEMENTS and not any(copy.loops for copy in copies):
        return False
    return len(copies) > 1 or any(copy.repeats for copy in copies)


def _unpacks_an_operand(op: Generate, copies: list[Demand]) -> bool:
    """Whether it is a matrix of packed elements, which only products take.

    Storing it would move many times the data. That is left to the scheduler, which knows its reuse.
    """
    subscripts = (each for load in find(op.body, Load) for each in load.index)
    is_packed = any(isinstance(atom, Quotient) for each in subscripts for atom in each.atoms())
    loops = (copy.loops[-1:] for copy in copies)
    in_products = all(any(each.factors for each in find(tuple(last), Accumulate)) for last in loops)
    return is_packed and in_products and rank(op.tensor.shape) > 1


def _hides_a_product(op: Generate, copies: list[Demand]) -> bool:
    """Only a product that every iteration of its loop takes can be cut into blocks."""
    loops = tuple(each for each in op.body if isinstance(each, Forall))
    if not (any(each.factors for each in find(loops, Accumulate)) and _holds_a_long_loop(loops)):
        return False
    inside = (dropwhile(lambda entry: not isinstance(entry.op, Loop), copy.path) for copy in copies)
    return any(isinstance(entry.op, If) for path in inside for entry in path)


def _holds_a_long_loop(block: Block) -> bool:
    return any(
        trips(op) is None or cost((op,)) > _CHEAP_LOOP for op in walk(block) if isinstance(op, Loop)
    )


def _is_broadcast_outwards(copy: Demand) -> bool:
    """Whether a long loop repeats it, and it cannot be hoisted out of the innermost."""
    ignored = copy.ignored_axes
    is_long = any((extent.constant or _LONG_AXIS) >= _LONG_AXIS for extent in ignored.values())
    return is_long and list(copy.axes)[-1] not in ignored


def _typical(size: Poly) -> int:
    return max(size.substitute(lambda _: _TYPICAL_EXTENT).offset, 0)
