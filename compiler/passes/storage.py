"""Chooses the lazy tensors to store. All others are inlined.

One is stored if its body has effects, if what it reads is overwritten before it is used, or if
inlining would repeat costly work or multiply the code without end.
"""

from __future__ import annotations

from functools import cached_property

from klc.compiler.passes.cost import cost, trips
from klc.compiler.passes.demand import Demand, Demands
from klc.compiler.passes.slabs import Slab, with_slabs
from klc.lang.analysis.dependence import Dependence
from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import Loop, enter
from klc.lang.analysis.touches import Survey, Touch, survey
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Block, Check, Element, Forall, Generate, Index, Load, Op
from klc.lang.ir.traverse import find, walk
from klc.lang.ir.values import Lazy

_MAX_COPIES = 32
_MAX_DEPTH = 32
_FEW_ELEMENTS = 8
_CHEAP_LOOP = 256
_COSTLY_ELEMENT = 20


def choose_storage(block: Block) -> tuple[Block, set[Lazy]]:
    """The tensors to store, and `block` with any that had to be added."""
    stored = {op.tensor for op in find(block, Generate) if not effects(op.body).is_pure}
    while True:
        chooser = _Chooser(block, stored)
        chooser.store_costly()
        count = len(stored)
        if slabs := chooser.store_overwritten():
            block, copies = with_slabs(block, slabs)
            stored |= copies
        if len(stored) == count:
            return block, stored


class _Chooser:
    def __init__(self, block: Block, stored: set[Lazy]) -> None:
        self._block, self._stored = block, stored
        self._demands = Demands(block)

    def store_costly(self) -> None:
        for op in reversed(self._demands.definitions):
            copies = self._demands.resolve(op, self._stored)
            is_wasteful = self._repeats_a_loop(op, copies) or self._repeats_arithmetic(op, copies)
            if self._explodes(op, copies) or (is_wasteful and self._has_room(op)):
                self._stored.add(op.tensor)

    def _explodes(self, op: Generate, copies: list[Demand]) -> bool:
        uses = len(self._demands.uses[op.tensor])
        is_multiplied = uses > 1 and len(copies) > max(_MAX_COPIES, 4 * uses)
        return is_multiplied or any(len(copy.path) > _MAX_DEPTH for copy in copies)

    def _repeats_a_loop(self, op: Generate, copies: list[Demand]) -> bool:
        if not _holds_a_long_loop(op.body):
            return False
        if len(copies) <= _FEW_ELEMENTS and not any(copy.loops for copy in copies):
            return False
        is_repeated = len(copies) > 1 or any(copy.repeats for copy in copies)
        return is_repeated and self._checks_only_needed(op)

    def _repeats_arithmetic(self, op: Generate, copies: list[Demand]) -> bool:
        """As `exp(a) @ b` would, for each column of `b`."""
        shape = op.tensor.shape
        is_repeated = any(copy.is_broadcast_outwards and copy.is_total(shape) for copy in copies)
        return is_repeated and self._costs[op.tensor] >= _COSTLY_ELEMENT

    @cached_property
    def _costs(self) -> dict[Lazy, int]:
        """Of one element, with those of the tensors that are mapped to it one for one."""
        costs: dict[Lazy, int] = {}
        for op in self._demands.definitions:
            sources = {each.tensor for each in find(op.body, Element)}
            mapped = (each for each in sources if _rank(each.shape) == _rank(op.tensor.shape))
            inherited = sum(costs.get(each, 0) for each in mapped)
            costs[op.tensor] = min(cost(op.body) + inherited, _COSTLY_ELEMENT)
        return costs

    def _has_room(self, op: Generate) -> bool:
        """A single lane has room only for a constant shape."""
        in_a_lane = any(
            isinstance(outer, Generate)
            or (isinstance(outer, Forall) and outer.construct != "parallel")
            for outer, _, _ in self._demands.definitions[op]
        )
        return not in_a_lane or trips(op) is not None

    def _checks_only_needed(self, op: Generate) -> bool:
        """Whether computing every element can fail only where computing the needed ones would."""
        copies = self._demands.copies[op.tensor]
        return any(copy.is_total(op.tensor.shape) for copy in copies) or op not in self._fallible

    @cached_property
    def _fallible(self) -> set[Generate]:
        facts, tensors, found = Facts(), set(), set()

        def can_fail(op: Op) -> bool:
            if isinstance(op, Load | Element):
                is_proved = all(facts.in_bounds(bounds) for bounds in op.access.bounds)
                return not is_proved or (isinstance(op, Element) and op.tensor in tensors)
            inside = [can_fail(each) for block in enter(facts, op) for each in block]
            if isinstance(op, Generate) and any(inside):
                tensors.add(op.tensor)
                found.add(op)
                return False
            return isinstance(op, Check) or any(inside)

        for op in self._block:
            can_fail(op)
        return found

    def store_overwritten(self) -> dict[Load, Slab]:
        """Gives the loads that are to read a copy of their slab instead."""
        slabs: dict[Load, Slab] = {}
        watched = {
            load.buffer
            for op in self._demands.definitions
            for load in find(op.body, Load)
            if not load.buffer.is_read_only
        }
        if not watched:
            return slabs
        found = survey(self._block, watched.__contains__, lambda op: op.tensor in self._stored)
        dependence = Dependence(found)
        for buffer, touches in found.touches.items():
            writes = [touch for touch in touches if touch.writes]
            for read in found.superseded[buffer] + touches:
                if not read.through or any(op.tensor in self._stored for op in read.through):
                    continue
                since = found.positions[read.through[0]].start
                if write := dependence.spoiler(read, writes, since):
                    assert isinstance(read.op, Load)
                    slabs |= self._cure(read.op, _cures(read, write, found))
        return slabs

    def _cure(self, load: Load, cures: list[Generate]) -> dict[Load, Slab]:
        """Stores the tensor of least rank, unless a slab is the better copy."""
        fit = filter(self._checks_only_needed, cures)
        best = min(fit, key=lambda op: _rank(op.tensor.shape), default=None)
        needed = (copy.index for copy in self._demands.copies[cures[-1].tensor])
        slab = Slab.under(load, cures[-1], needed)
        # In a parallel loop, a whole axis may be far more than one iteration reads.
        is_parallel = any(
            isinstance(op, Forall) for op, _, _ in self._demands.definitions[slab.reader]
        )
        if best is None or (not is_parallel and _rank(slab.shape) < _rank(best.tensor.shape)):
            return {load: slab}
        self._stored.add(best.tensor)
        return {}


def _holds_a_long_loop(block: Block) -> bool:
    return any(
        trips(op) is None or cost((op,)) > _CHEAP_LOOP for op in walk(block) if isinstance(op, Loop)
    )


def _cures(read: Touch, write: Touch, found: Survey) -> list[Generate]:
    """The tensors that would, if stored, make `read` before `write`. Outermost first."""
    start = {op: found.positions[op].start for op in (*read.through, *write.loops)}
    first = read.through[0]
    limit = min([write.position, *(start[op] for op in write.loops if start[op] > start[first])])
    cures = []
    for op in reversed(read.through):
        # One that is defined inside a later one is computed only when that one is.
        if start[op] < limit:
            cures.append(op)
            limit = start[op]
    return cures


def _rank(shape: Index) -> int:
    return sum(extent != 1 for extent in shape)
