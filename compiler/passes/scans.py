"""Moves a statement that reads a scan element for element into the scan's own loop.

Nothing then reads the scan's buffer, so `y = cumsum(x) * 2` takes one pass and no temporary.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.producers import StoreForwarder, absorb_producers, may_interleave
from klc.lang.analysis.places import axes, is_bijection
from klc.lang.ir.ops import Accumulate, Block, Forall, KernelIR, Load, Op, Plane, Prefix, Store
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.traverse import blocks, contains, find, with_blocks
from klc.lang.ir.values import Value


def fuse_scans(kernel: KernelIR) -> KernelIR:
    return replace(kernel, body=_fused(kernel.body))


def _fused(block: Block) -> Block:
    if not contains(block, Prefix):
        return block
    ops = (with_blocks(op, list(map(_fused, blocks(op)))) if blocks(op) else op for op in block)
    return absorb_producers(tuple(ops), _merged)


def _merged(producer: Forall, consumer: Forall) -> Forall | None:
    """The scan `producer` with the body of `consumer` at its end, if that is legal."""
    nest = _scan_nest(producer)
    if not nest or consumer.simd or contains(consumer.body, Forall, Accumulate, Prefix, Plane):
        return None
    position = _position(consumer, nest)
    if position is None:
        return None
    writer = _ScanAppender(producer, consumer, nest[-1].body[-1], position)
    writer.copy(replace(producer, label=producer.label or consumer.label))
    [both] = writer.builder.ops
    assert isinstance(both, Forall)
    is_legal = writer.has_forwarded and may_interleave(producer, consumer, _scan_nest(both))
    return both if is_legal else None


def _scan_nest(loop: Forall) -> list[Forall]:
    """The loops from `loop` down to a scan, if each ends with the next."""
    nest = [loop]
    while not any(isinstance(op, Prefix) for op in nest[-1].body):
        if not isinstance(last := nest[-1].body[-1], Forall):
            return []
        nest.append(last)
    return nest


def _position(consumer: Forall, nest: list[Forall]) -> list[Poly] | None:
    """The iteration of `consumer` that reads what one of the scan stores, if they pair off."""
    domain = {index: extent for loop in nest for index, extent in axes(loop).items()}
    stores = {op.buffer: op for op in nest[-1].body if isinstance(op, Store)}
    for load in find(consumer.body, Load):
        store, shape = stores.get(load.buffer), load.buffer.shape
        if store and is_bijection(store.index, domain, shape):
            if not is_bijection(load.index, axes(consumer), shape):
                return None
            solved: dict[Value, Poly] = {}
            for read, written in zip(load.index, store.index, strict=True):
                for index in filter(read.mentions, consumer.indices):
                    sign, offset = read.split(index)
                    solved[index] = (written - offset) * sign
            return [solved.get(index, ZERO) for index in consumer.indices]
    return None


class _ScanAppender(StoreForwarder):
    def __init__(self, producer: Forall, consumer: Forall, last: Op, position: list[Poly]) -> None:
        super().__init__(producer, consumer)
        self._consumer, self._last, self._position = consumer, last, position

    def visit(self, op: Op) -> None:
        super().visit(op)
        if op is self._last:
            self.bind(self._consumer.indices, map(self.mapped, self._position))
            self.inline(self._consumer.body)
