"""Chooses the lazy tensors to store, and how each is checked. All others are inlined.

One must be stored if its body has effects, or if what it reads is overwritten before it is used.
One may be stored if `recomputation` finds that cheaper. Storing computes every element, so it is
checked on the spot only if no unneeded element can fail. Otherwise its checks are deferred to its
uses, by `speculate`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import or_

from klc.compiler.passes.demand import Demand, Demands
from klc.compiler.passes.guards import Risks
from klc.compiler.passes.margins import Margins, unread_margins
from klc.compiler.passes.needs import ALWAYS, PERHAPS, Need, NonEmpty
from klc.compiler.passes.recomputation import Recomputation, rank
from klc.compiler.passes.slabs import Slab, with_slabs
from klc.lang.analysis.dependence import Dependence
from klc.lang.analysis.effects import effects
from klc.lang.analysis.touches import AccessSurvey, Touch, survey
from klc.lang.ir.ops import Block, Forall, Generate, Load
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Dimension, Lazy


@dataclass(frozen=True)
class StoragePlan:
    stored: dict[Lazy, NonEmpty | None]
    """For each, the condition under which it is computed and checked; None if its checks wait."""
    margins: Margins
    """Of those whose checks wait."""


def choose_storage(block: Block, risks: Risks) -> tuple[Block, StoragePlan]:
    """`block` with any tensors that had to be added, and those to store."""
    impure = {op.tensor for op in find(block, Generate) if not effects(op.body).is_pure}
    stored = impure | risks.regions
    while True:
        chooser = _StorageChooser(block, risks, impure, stored)
        chooser.store_costly()
        count = len(stored)
        if slabs := chooser.store_overwritten():
            block, copies = with_slabs(block, slabs)
            stored |= copies
        if len(stored) == count:
            guards = {tensor: chooser.guards[tensor] for tensor in stored}
            return block, StoragePlan(guards, chooser.margins)


class _StorageChooser:
    def __init__(self, block: Block, risks: Risks, impure: set[Lazy], stored: set[Lazy]) -> None:
        self._block, self._risks, self._impure, self._stored = block, risks, impure, stored
        self._demands = Demands(block)
        self.margins: Margins = {}
        self.guards: dict[Lazy, NonEmpty | None] = {}
        """How each tensor would be checked, if it were stored."""

    def store_costly(self) -> None:
        """Stores what is not worth inlining. Users come first, since their choice sets demand."""
        recomputation = Recomputation(self._demands)
        for op in reversed(self._demands.definitions):
            copies = self._demands.resolve(op, self._stored)
            guard = self.guards[op.tensor] = self._guard(op.tensor, copies)
            if recomputation.is_worse(op):
                self._stored.add(op.tensor)
            if guard is None and op.tensor in self._stored:
                self.margins |= unread_margins(op, copies, self.margins)

    def _guard(self, tensor: Lazy, copies: list[Demand]) -> NonEmpty | None:
        """A condition such that any failure in `tensor` is needed if it holds, and none if not."""
        if tensor in self._risks.regions:
            return None
        if tensor in self._impure or tensor not in self._risks.fallible:
            return frozenset()
        need = (
            reduce(or_, (self._need_for_all(tensor, copy) for copy in copies))
            if copies
            else PERHAPS
        )
        guard = need.guard(self._risks.fallible[tensor].__contains__)
        is_known = all(isinstance(v, Dimension) for extent in guard or () for v in extent.values())
        return guard if is_known else None

    def _need_for_all(self, tensor: Lazy, copy: Demand) -> Need:
        """When `copy` needs any element, and when it needs every one."""
        reached = ALWAYS
        for op, _, _ in copy.path:
            if isinstance(op, Generate):
                guard = self.guards[op.tensor]
                reached &= PERHAPS if guard is None else Need(guard, guard)
        covers = Need.inside(copy.ignored_axes.values()) if copy.is_total(tensor.shape) else PERHAPS
        return reached & covers & Need(frozenset(copy.axes.values()), frozenset())

    def store_overwritten(self) -> dict[Load, Slab]:
        """Stores what a write would clobber. Gives the loads that are to read a slab instead."""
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
                if write := dependence.clobbering_write(read, writes, since):
                    assert isinstance(read.op, Load)
                    slabs |= self._save(read.op, _ahead_of(write, read, found))
        return slabs

    def _save(self, load: Load, candidates: list[Generate]) -> dict[Load, Slab]:
        """Stores the candidate of least rank, unless a slab is the better copy."""
        without_faults = (op for op in candidates if self.guards[op.tensor] is not None)
        best = min(without_faults, key=lambda op: rank(op.tensor.shape), default=None)
        needed = (copy.index for copy in self._demands.copies[candidates[-1].tensor])
        slab = Slab.under(load, candidates[-1], needed)
        # In a parallel loop, a whole axis may be far more than one iteration reads.
        is_parallel = any(
            isinstance(op, Forall) for op, _, _ in self._demands.definitions[slab.reader]
        )
        if best is None or (not is_parallel and rank(slab.shape) < rank(best.tensor.shape)):
            return {load: slab}
        self._stored.add(best.tensor)
        return {}


def _ahead_of(write: Touch, read: Touch, found: AccessSurvey) -> list[Generate]:
    """The tensors that would, if stored, make `read` before `write`. Outermost first."""
    start = {op: found.positions[op].start for op in (*read.through, *write.loops)}
    first = read.through[0]
    limit = min([write.position, *(start[op] for op in write.loops if start[op] > start[first])])
    candidates = []
    for op in reversed(read.through):
        # One that is defined inside a later one is computed only when that one is.
        if start[op] < limit:
            candidates.append(op)
            limit = start[op]
    return candidates
