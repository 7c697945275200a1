"""Merges a fill with the loop that overwrites its interior, as a stencil's does.

After `b = a`, or in a result that starts as zeros, `b[1:-1] = ...` leaves only the border. One loop
then writes each element once.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.passes.producers import in_device_scope
from klc.lang.analysis.effects import effects
from klc.lang.ir.ops import (
    AccumulateAt,
    Assume,
    Block,
    Check,
    Compute,
    Forall,
    If,
    KernelIR,
    Load,
    Op,
    Opcode,
    Prefix,
    Store,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import TRUE, Buffer, Value, constant

_WIDEST_BORDER = 64


def merge_borders(kernel: KernelIR) -> KernelIR:
    return replace(kernel, body=in_device_scope(kernel.body, _merged_in))


def _merged_in(block: Block) -> Block:
    ops: list[Op] = []
    fills: dict[Buffer, Forall] = {}
    """Those that could still be moved down to here."""
    for op in block:
        if isinstance(op, Compute | Check | Assume):
            ops.append(op)
            continue
        loop, condition = _guarded_loop(op)
        if loop and (store := _interior_store(loop, fills)):
            ops.remove(fills[store.buffer])
            op = _merged(fills[store.buffer], loop, store, condition)
        use = effects((op,))
        fills = {b: f for b, f in fills.items() if effects((f,)).commutes_with(use)}
        if isinstance(op, Forall) and (buffer := _filled_by(op)):
            fills[buffer] = op
        ops.append(op)
    return tuple(ops)


def _guarded_loop(op: Op) -> tuple[Forall | None, Value]:
    match op:
        case If(then=(Forall() as loop,), otherwise=()):
            return loop, op.condition
        case Forall():
            return op, TRUE
    return None, TRUE


def _filled_by(loop: Forall) -> Buffer | None:
    """The buffer whose every element `loop` sets to a scalar, or copies from another."""
    match loop.body:
        case (Store() as store,) | (Load(), Store() as store) if (
            loop.extents == store.buffer.shape
            and store.index == tuple(map(Poly.of, loop.indices))
            and store.buffer not in effects((loop,)).reads
            and not loop.label
        ):
            return store.buffer
    return None


def _interior_store(loop: Forall, fills: dict[Buffer, Forall]) -> Store | None:
    stores = (op for op in loop.body if isinstance(op, Store) and op.buffer in fills)
    return next((op for op in stores if _covers_interior(op, loop, fills[op.buffer])), None)


def _covers_interior(store: Store, loop: Forall, fill: Forall) -> bool:
    use = effects((loop,))
    if (
        len(loop.indices) != len(store.index)
        or loop.simd
        or store.access.unchecked
        or use.communicates
        or store.buffer in use.reads
        or use.writes & effects((fill,)).reads
        or any(each.buffer is store.buffer and each is not store for each in find(loop.body, Store))
        or contains(loop.body, Prefix, AccumulateAt)
        or any(not isinstance(state, Buffer) for state in use.writes)
        or any(inner.extents[0].constant is None for inner in find(loop.body, Forall))
    ):
        return False
    for at, index, extent, whole in zip(
        store.index, loop.indices, loop.extents, fill.extents, strict=True
    ):
        before = at - Poly.of(index)
        margins = before.constant, (whole - before - extent).constant
        if not all(margin is not None and 0 <= margin <= _WIDEST_BORDER for margin in margins):
            return False
    return True


def _merged(fill: Forall, loop: Forall, store: Store, condition: Value) -> Forall:
    writer = Rewriter()
    builder = writer.builder
    with writer.like(loop, fill.extents, [index.name for index in loop.indices]) as indices:
        starts = (at.offset for at in store.index)
        inner = [Poly.of(index) - start for index, start in zip(indices, starts, strict=True)]
        pairs = zip(inner, loop.extents, strict=True)
        inside = builder.all_of(condition, *(builder.relate(Opcode.IN_RANGE, *p) for p in pairs))
        writer.bind(fill.indices + loop.indices, [*indices, *inner])
        # One store for both sides can be a whole vector, and can bypass the caches.
        value = builder.declare(constant(store.buffer.elem, 0))

        def compute(body: Block) -> None:
            for op in body:
                if isinstance(op, Store) and op.buffer is store.buffer:
                    builder.set(value, writer.mapped(op.value))
                else:
                    writer.visit(op)

        builder.branch(inside, lambda: compute(loop.body), lambda: compute(fill.body))
        builder.emit(replace(store, index=tuple(map(Poly.of, indices)), value=builder.get(value)))
    [both] = builder.ops
    assert isinstance(both, Forall)
    return both
