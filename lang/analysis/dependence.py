"""Whether two accesses can reach the same element. False is a proof that they cannot."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

from klc.lang.analysis.effects import effects
from klc.lang.analysis.feasibility import is_feasible
from klc.lang.analysis.places import Loop, axes
from klc.lang.analysis.touches import Survey, Touch
from klc.lang.ir.ops import Allocate, Compute, Declare, Element, For, Generate, Get, Load, While
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import definitions, operands, walk
from klc.lang.ir.values import Value


class Dependence:
    """Answers questions about the accesses of one survey."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self._changing = cache(_changing)

    def inside(self, loop: Loop, touches: Sequence[Touch]) -> Sequence[Touch]:
        """Those of `touches`, which are in order, that happen in `loop`."""
        span = self.survey.positions[loop]
        return _between(touches, span.start, span.stop)

    def is_partitioned(self, loop: Loop, touches: Sequence[Touch]) -> bool:
        """The quick proof that each iteration keeps to elements of its own.

        For each index there is an axis where all subscripts move with it alone, and differ by
        constants that span less than a step.
        """
        changing = self._changing(loop)
        separated = set()
        for first, *others in zip(*(touch.index for touch in touches), strict=True):
            moving = changing.intersection(first.values())
            offsets = [gap for other in others if (gap := (other - first).constant) is not None]
            if len(moving) == 1 and len(offsets) == len(others):
                [index] = moving
                step = abs((first.slope(index) or ZERO).constant or 0)
                if max([0, *offsets]) - min([0, *offsets]) < step:
                    separated.add(index)
        return not isinstance(loop, While) and separated.issuperset(axes(loop))

    def collide(self, write: Touch, other: Touch, loop: Loop) -> bool:
        """In different iterations of `loop`; in a `For`, with `write` in the earlier one."""
        if self.is_partitioned(loop, (write, other)):
            return False
        mentioned = {value for poly in write.index + write.known for value in poly.values()}
        moving = (mentioned | set(axes(loop))) & self._changing(loop)
        twins = {
            value: Poly.of(Value(value.elem, value.name))
            for value in sorted(moving, key=lambda value: value.age)
        }
        later = [Poly.of(index) - twins[index] - 1 for index in axes(loop)]
        earlier = [] if isinstance(loop, For) else [-gap - 2 for gap in later]
        return is_feasible(
            [a.at(twins) - b for a, b in zip(write.index, other.index, strict=True)],
            [*other.known, *(poly.at(twins) for poly in write.known)],
            [ZERO] if isinstance(loop, While) else later + earlier,
        )

    def spoiler(self, read: Touch, writes: Sequence[Touch], since: int) -> Touch | None:
        """A write that can change what `read` finds, between position `since` and the read."""
        positions = self.survey.positions
        crossed = [loop for loop in read.loops if positions[loop].start > since]
        end = positions[crossed[0]].stop if crossed else read.position
        for write in _between(writes, since, end):
            if write.position < read.position and _overlap(write, read):
                return write
            if any(loop in write.loops and self.collide(write, read, loop) for loop in crossed):
                return write
        return None


def _between(touches: Sequence[Touch], start: int, stop: int) -> Sequence[Touch]:
    low, high = (bisect_left(touches, at, key=lambda touch: touch.position) for at in (start, stop))
    return touches[low:high]


def _overlap(first: Touch, second: Touch) -> bool:
    """In the same iteration of the loops that hold both."""
    gaps = [a - b for a, b in zip(first.index, second.index, strict=True)]
    return is_feasible(gaps, first.known + second.known, [ZERO])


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
                is_fixed = isinstance(op, Compute)
        if not is_fixed or not changing.isdisjoint(operands(op)):
            changing.update(definitions(op))
    return changing
