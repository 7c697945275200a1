"""Whether a kernel does the same to each item of a batch, whatever the other items are.

A signature does not say so. Both `y = x / sum(x)` and `y[i] = x[i] + i` take and give `[*S]`.
"""

from __future__ import annotations

from dataclasses import replace

from klc.lang.ir import ops
from klc.lang.ir.poly import Poly
from klc.lang.ir.traverse import blocks, operands, state, walk
from klc.lang.ir.values import Buffer, Cell, Lazy, Value

_ElementAccess = ops.Element | ops.Accessor


def is_separable(kernel: ops.KernelIR, batch: str) -> bool:
    """Whether one call on two batches joined is sure to give what a call on each would."""
    length = next(each for each in kernel.dimensions if each.name == batch)
    return _Separation(length).holds_outside(kernel.body)


class _Separation:
    """The batch's length may only be the first extent of a tensor or of an outermost loop.

    The index of such a loop may only be the first subscript of such a tensor, and no other is.
    """

    def __init__(self, length: Value) -> None:
        self._length = length

    def holds_outside(self, block: ops.Block) -> bool:
        return all(map(self._is_common_or_per_item, block))

    def _is_common_or_per_item(self, op: ops.Op) -> bool:
        match op:
            case ops.Forall(extents=shape) | ops.Generate(tensor=Lazy(shape=shape)) if (
                self._is_batched(shape)
            ):
                return self._is_per_item(op)
            case ops.Allocate(buffer) | ops.Clear(buffer) if self._is_batched(buffer.shape):
                return True
            case ops.KernelCall():
                return True
        return (
            not op.effect.communicates
            and self._length not in operands(op)
            and all(map(self.holds_outside, blocks(op)))
        )

    def _is_per_item(self, loop: ops.Forall | ops.Generate) -> bool:
        item = loop.indices[0]
        if isinstance(loop, ops.Generate) and loop.value in (item, self._length):
            return False
        if any(isinstance(op, ops.Prefix) for op in loop.body):
            return False
        own: set[Cell | Buffer | Lazy] = set()
        for op in walk(loop.body):
            if op.effect.declares:
                own.update(state(op))
            if isinstance(op, ops.KernelCall):
                continue
            if isinstance(op, _ElementAccess) and self._reaches_own_item(op, item):
                used = _apart_from_first_axis(op)
            elif op.effect.communicates or (op.effect.writes and not own.issuperset(state(op))):
                return False
            else:
                used = operands(op)
            if item in used or self._length in used:
                return False
        return True

    def _is_batched(self, shape: ops.Index) -> bool:
        first, rest = shape[:1], shape[1:]
        return first == (Poly.of(self._length),) and not any(e.mentions(self._length) for e in rest)

    def _reaches_own_item(self, op: _ElementAccess, item: Value) -> bool:
        tensor = op.tensor if isinstance(op, ops.Element) else op.buffer
        return self._is_batched(tensor.shape) and op.index[0] == Poly.of(item)


def _apart_from_first_axis(op: _ElementAccess) -> list[Value]:
    """The values that an access reads, but for the first subscript and extent of its tensor."""
    tensor = op.tensor if isinstance(op, ops.Element) else op.buffer
    first = op.index[:1], tensor.shape[:1]
    bounds = tuple(
        replace(each, index=each.index[1:], shape=each.shape[1:])
        if (each.index[:1], each.shape[:1]) == first
        else each
        for each in op.access.bounds
    )
    used = operands(replace(op, index=op.index[1:], access=replace(op.access, bounds=bounds)))
    for value in tensor.shape[0].values():
        used.remove(value)
    return used
