"""Whether a block writes every element of a buffer before anything reads it.

What is surely written is kept as a few boxes. A store gives a box of one element, a loop sweeps
the boxes of its body along its axes, and boxes that fit together are joined. A box says nothing
of the part of it that lies outside the buffer.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import axes, enter
from klc.lang.ir.facts import Facts
from klc.lang.ir.folding import holds, is_exact
from klc.lang.ir.ops import Accessor, Block, Clear, For, Forall, If, Op, Store
from klc.lang.ir.poly import ONE, ZERO, Poly, flatten, product
from klc.lang.ir.traverse import blocks, defined_in
from klc.lang.ir.values import Buffer, Value

_MAX_BOXES = 16


@dataclass(frozen=True)
class _Stripes:
    """`count` stretches of `width` subscripts, `step` apart. Empty if either is not positive."""

    start: Poly
    width: Poly
    step: Poly = ZERO
    count: Poly = ONE

    @property
    def is_dense(self) -> bool:
        return self.count == 1

    @property
    def stop(self) -> Poly:
        return self.start + self.width

    def values(self) -> set[Value]:
        return {value for poly in vars(self).values() for value in poly.values()}


_Box = tuple[_Stripes, ...]


def is_overwritten(buffer: Buffer, block: Block, facts: Facts) -> bool:
    """Whether `block` writes all of `buffer` before reading any. `facts` hold where it starts."""
    views = [False, True] if len(buffer.shape) > 1 else [False]
    return any(_Coverage(buffer, facts, is_flat).is_complete(block) for is_flat in views)


class _Coverage:
    def __init__(self, buffer: Buffer, facts: Facts, is_flat: bool) -> None:
        """Seen flat, as one long row, `y[k // N, k % N]` is simply element `k`."""
        self._buffer, self._facts, self._is_flat = buffer, facts, is_flat
        shape = (product(buffer.shape),) if is_flat else buffer.shape
        self._whole = tuple(_Stripes(ZERO, extent) for extent in shape)
        self._reads_too_early = False

    def is_complete(self, block: Block) -> bool:
        with self._facts.scope():
            # Otherwise there is no element to miss.
            for extent in self._buffer.shape:
                self._facts.assume_nonnegative(extent - 1)
            return self._whole in self._written_by_block(block, []) and not self._reads_too_early

    def _written_by_block(self, block: Block, before: list[_Box]) -> list[_Box]:
        boxes: list[_Box] = []
        for op in block:
            if self._reads_too_early:
                break
            if added := self._written_by(op, before + boxes):
                boxes = self._joined(boxes, added)
                if any(self._holds(box, self._whole) for box in boxes):
                    return [self._whole]
        return boxes

    def _written_by(self, op: Op, before: list[_Box]) -> list[_Box]:
        if isinstance(op, Clear) and op.buffer is self._buffer:
            return [self._whole]
        if isinstance(op, Accessor) and op.buffer is self._buffer:
            index = (flatten(op.index, op.buffer.shape),) if self._is_flat else op.index
            element = tuple(_Stripes(subscript, ONE) for subscript in index)
            if isinstance(op, Store):
                return [element]
            self._reads_too_early |= not any(self._holds(box, element) for box in before)
        if blocks(op):
            use = effects((op,))
            if self._buffer not in use.reads | use.writes:
                return []
            if isinstance(op, For) and self._buffer in use.reads and self._whole not in before:
                before = self._joined(before, self._written_by_earlier_iterations(op))
        inner = [self._written_by_block(block, before) for block in enter(self._facts, op)]
        if isinstance(op, If):
            if holds(op.condition, self._facts):
                return inner[0]
            # Each side was judged under its own condition, so only equal boxes may be compared.
            return [box for box in inner[0] if box in inner[1] or self._only_clips(op, box)]
        if isinstance(op, Forall) or (isinstance(op, For) and not op.running):
            return self._swept(inner[0], op, axes(op))
        return []

    def _only_clips(self, branch: If, box: _Box) -> bool:
        """Whether the branch skips one element only where it does not exist, as `padded` does."""
        with self._facts.scope():
            for run, axis in zip(box, self._whole, strict=True):
                self._facts.assume_index(run.start, axis.width)
            is_element = all(run.is_dense and run.width == 1 for run in box)
            return is_element and holds(branch.condition, self._facts)

    def _written_by_earlier_iterations(self, loop: For) -> list[_Box]:
        [boxes] = [self._written_by_block(body, [self._whole]) for body in enter(self._facts, loop)]
        return self._swept(boxes, loop, {loop.index: Poly.of(loop.index)})

    def _swept(
        self, boxes: list[_Box], loop: For | Forall, remaining: dict[Value, Poly]
    ) -> list[_Box]:
        # A loop whose extent wraps stops early.
        known = *self._buffer.shape, product(self._buffer.shape)
        if not all(each in known or is_exact(each, self._facts) for each in axes(loop).values()):
            return []
        local = defined_in(loop.body)
        boxes = [box for box in boxes if not any(run.values() & local for run in box)]
        while remaining and boxes:
            options = {
                index: [swept for box in boxes if (swept := self._sweep(box, index, extent))]
                for index, extent in reversed(remaining.items())
            }
            index = max(options, key=lambda index: _density(options[index]))
            boxes = self._joined([], options[index])
            del remaining[index]
        return boxes

    def _sweep(self, box: _Box, index: Value, extent: Poly) -> _Box | None:
        """The union of `box` over each `index` below `extent`, if that is a box."""
        moving = [axis for axis, run in enumerate(box) if index in run.values()]
        if not moving:
            return box if self._facts.at_most(1, extent) else None
        run = box[moving[0]]
        slope = run.start.slope(index)
        is_rigid = not any(poly.mentions(index) for poly in (run.width, run.step, run.count))
        if len(moving) > 1 or slope is None or not is_rigid:
            return None
        start = run.start.at({index: ZERO})
        if self._facts.at_most(slope, -1):
            start, slope = start + slope * (extent - 1), -slope
        if run.is_dense:
            swept = self._run(start, run.width, slope, extent)
        elif slope == run.width and self._facts.nonnegative(slope):
            swept = self._run(start, run.width * extent, run.step, run.count)
        elif slope == run.step * run.count and self._facts.nonnegative(run.count):
            swept = self._run(start, run.width, run.step, run.count * extent)
        else:
            return None
        return (*box[: moving[0]], swept, *box[moving[0] + 1 :])

    def _run(self, start: Poly, width: Poly, step: Poly, count: Poly) -> _Stripes:
        if count == 1 or (step == width and any(map(self._facts.nonnegative, (width, count)))):
            return _Stripes(start, width * count)
        return _Stripes(start, width, step, count)

    def _joined(self, boxes: list[_Box], added: Iterable[_Box]) -> list[_Box]:
        boxes, pending = list(boxes), list(added)
        while pending:
            box = pending.pop()
            for other in reversed(boxes):
                if union := self._union(other, box):
                    boxes.remove(other)
                    pending.append(union)
                    break
            else:
                boxes = [*boxes[1 - _MAX_BOXES :], box]
        return boxes

    def _union(self, first: _Box, second: _Box) -> _Box | None:
        differing = [axis for axis, run in enumerate(first) if run != second[axis]]
        if len(differing) != 1:
            return None if differing else first
        [axis] = differing
        for low, high in (first[axis], second[axis]), (second[axis], first[axis]):
            if (low.step, low.count) == (high.step, high.count) and self._reaches(low, high):
                run = self._run(low.start, high.stop - low.start, low.step, low.count)
                return (*first[:axis], run, *first[axis + 1 :])
        return None

    def _reaches(self, low: _Stripes, high: _Stripes) -> bool:
        chain = low.start, high.start, low.stop, high.stop
        return low.stop == high.start or all(map(self._facts.at_most, chain, chain[1:]))

    def _holds(self, box: _Box, part: _Box) -> bool:
        """Whether `box` includes `part`, which is dense."""
        at_most = self._facts.at_most
        return box == self._whole or all(
            run.is_dense and at_most(run.start, piece.start) and at_most(piece.stop, run.stop)
            for run, piece in zip(box, part, strict=True)
        )


def _density(boxes: list[_Box]) -> tuple[int, int]:
    return len(boxes), sum(run.is_dense for box in boxes for run in box)
