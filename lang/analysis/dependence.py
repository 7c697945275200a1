"""Whether two accesses can reach the same element. False is a proof that they cannot."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache

from klc.lang.analysis.effects import effects
from klc.lang.analysis.feasibility import assuming, is_feasible
from klc.lang.analysis.overflow import is_exact
from klc.lang.analysis.places import Loop, axes
from klc.lang.analysis.touches import AccessSurvey, Touch, survey
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import (
    Allocate,
    Call,
    Compute,
    Declare,
    Element,
    For,
    Generate,
    Get,
    Load,
    While,
)
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import definitions, operands, walk
from klc.lang.ir.values import Buffer, Value

_MAX_STEP = 1 << 15
"""With a longer step, a loop could run until its subscripts wrap."""
_MAX_WRITES = 64
"""Between a tensor's definition and its use. Any more are taken to clobber it."""


class Dependence:
    """Answers questions about the accesses of one survey."""

    def __init__(self, survey: AccessSurvey) -> None:
        self.survey = survey
        self.changing = cache(_changing)
        self.inexact = cache(_inexact)

    def inside(self, loop: Loop, touches: Sequence[Touch]) -> Sequence[Touch]:
        """Those of `touches`, which are in order, that happen in `loop`."""
        span = self.survey.positions[loop]
        return _between(touches, span.start, span.stop)

    def is_partitioned(self, loop: Loop, touches: Sequence[Touch]) -> bool:
        """The quick proof that each iteration keeps to elements of its own.

        For each index there is an axis where all subscripts move with it alone, and differ by
        whole sweeps of the loop and by constants that span less than a step.
        """
        changing, extents = self.changing(loop), axes(loop)
        separated = set()
        for first, *others in zip(*(touch.index for touch in touches), strict=True):
            moving = changing.intersection(first.values())
            if len(moving) == 1 and (index := moving.pop()) in extents:
                step = abs((first.slope(index) or ZERO).constant or 0)
                sweep = extents[index] * step
                offsets = [0, *(_offset(other - first, sweep) for other in others)]
                known = [offset for offset in offsets if offset is not None]
                if known == offsets and max(known) - min(known) < step <= _MAX_STEP:
                    separated.add(index)
        return not isinstance(loop, While) and separated.issuperset(extents)

    def collide(
        self, write: Touch, other: Touch, loop: Loop, trusted: Container[Poly] = ()
    ) -> bool:
        """Whether the two may reach one element in different iterations of `loop`.

        In a `For`, `write` is in the earlier one. `trusted` subscripts are taken not to wrap.
        """
        if self.is_partitioned(loop, (write, other)):
            return False
        mentioned = {value for poly in write.index + write.known for value in poly.values()}
        moving = (mentioned | set(axes(loop))) & self.changing(loop)
        twins = {
            value: Poly.of(Value(value.elem, value.name))
            for value in sorted(moving, key=lambda value: value.age)
        }
        later = [Poly.of(index) - twins[index] - 1 for index in axes(loop)]
        earlier = [] if isinstance(loop, For) else [-gap - 2 for gap in later]
        orders = [ZERO] if isinstance(loop, While) else later + earlier
        return self._meet(write, other, twins, orders, trusted)

    def clobbering_write(self, read: Touch, writes: Sequence[Touch], since: int) -> Touch | None:
        """A write that can change what `read` finds, between position `since` and the read."""
        positions = self.survey.positions
        crossed = [loop for loop in read.loops if positions[loop].start > since]
        end = positions[crossed[0]].stop if crossed else read.position
        between = _between(writes, since, end)
        if len(between) > _MAX_WRITES:
            return between[0]
        for write in between:
            if write.position < read.position and self._meet(write, read, {}, [ZERO]):
                return write
            if any(loop in write.loops and self.collide(write, read, loop) for loop in crossed):
                return write
        return None

    def _meet(
        self,
        write: Touch,
        other: Touch,
        twins: Mapping[Value, Poly],
        orders: Sequence[Poly],
        trusted: Container[Poly] = (),
    ) -> bool:
        """`write` sees the `twins` of some values. An axis that may wrap tells nothing."""
        gaps = [a.at(twins) - b for a, b in zip(write.index, other.index, strict=True)]
        if any(0 < abs(gap.constant or 0) < 1 << 64 for gap in gaps):
            return False
        known = [*other.known, *(poly.at(twins) for poly in write.known)]
        doubtful = [
            subscript
            for touch in (write, other)
            for subscript in self.inexact(touch)
            if subscript not in trusted
        ]
        if doubtful:
            facts = assuming(known)
            gaps = [
                gap
                for gap, a, b in zip(gaps, write.index, other.index, strict=True)
                if not (a in doubtful or b in doubtful) or facts.cannot_wrap(gap)
            ]
        return is_feasible(gaps, known, orders)


def _offset(gap: Poly, sweep: Poly) -> int | None:
    """The constant that `gap` is, but for a multiple of `sweep`."""
    if gap.constant is None and Facts().cannot_wrap(gap):
        sweeps, rest = gap.divide(sweep)
        return None if sweeps.constant is None else rest.constant
    return gap.constant


def _inexact(touch: Touch) -> list[Poly]:
    """The subscripts that may have wrapped."""
    facts, pairs = assuming(touch.known), zip(touch.index, touch.op.buffer.shape, strict=True)
    return [subscript for subscript, extent in pairs if not is_exact(subscript, extent, facts)]


def _between(touches: Sequence[Touch], start: int, stop: int) -> Sequence[Touch]:
    low, high = (bisect_left(touches, at, key=lambda touch: touch.position) for at in (start, stop))
    return touches[low:high]


def _changing(loop: Loop) -> set[Value]:
    """The values that may differ from one evaluation in `loop` to another."""
    changing: set[Value] = set()
    unstable: set[object] = set(effects((loop,)).writes)
    for op in walk((loop,)):
        match op:
            case Declare(cell=own) | Allocate(buffer=own) | Generate(tensor=own):
                unstable.add(own)
                is_fixed = False
            case Get(cell=source) | Load(buffer=source) | Element(tensor=source):
                is_fixed = source not in unstable
            case _:
                is_fixed = isinstance(op, Compute | Call)
        if not is_fixed or not changing.isdisjoint(operands(op)):
            changing.update(definitions(op))
    return changing


def keeps_to_itself(loop: Loop, is_watched: Callable[[Buffer], bool]) -> bool:
    """Whether the quick proof gives each iteration its own elements of every watched tensor."""
    dependence = Dependence(survey((loop,), is_watched))
    return all(dependence.is_partitioned(loop, each) for each in dependence.survey.touches.values())
