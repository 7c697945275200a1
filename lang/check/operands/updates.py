"""Reductions into an indexed element, such as `dw[d] += e` in `parallel (b, d)`.

They become reductions that the IR has already. A loop is split into the axes that pick the element
and the others, and those others reduce into a cell or a whole tile, which is then added once. Any
other update becomes a load and a store. The ownership rule then judges the result.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import axes
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import (
    Access,
    Accumulate,
    AccumulateAt,
    Allocate,
    Block,
    For,
    Forall,
    Index,
    Op,
    Opcode,
    Plane,
    Store,
)
from klc.lang.ir.poly import ZERO, Poly
from klc.lang.ir.rewriter import apply
from klc.lang.ir.traverse import (
    blocks,
    contains,
    defined_in,
    definitions,
    find,
    state,
    walk,
    with_blocks,
)
from klc.lang.ir.values import Buffer, Role, Value


class IndexedUpdate(AccumulateAt):
    """An `AccumulateAt` with any index. None is left once the checker is done."""


def lowered(block: Block) -> Block:
    """`block` with no `IndexedUpdate`."""
    return _replaced(_with_reductions(block), _load_and_store)


def _with_reductions(block: Block) -> Block:
    result: list[Op] = []
    for op in block:
        op = with_blocks(op, list(map(_with_reductions, blocks(op))))
        result += _reduced(op) if isinstance(op, Forall) and op.construct else (op,)
    return tuple(result)


def _reduced(loop: Forall) -> Block:
    """`loop`, with each update that its iterations share moved behind it."""
    for buffer in dict.fromkeys(op.buffer for op in find(loop.body, IndexedUpdate)):
        if not (updates := _only_updates(loop, buffer)):
            continue
        subscripts = [subscript for op in updates for subscript in op.index]
        picks = [any(each.mentions(index) for each in subscripts) for index in loop.indices]
        if not any(picks):
            before, loop, after = _hoisted(loop, updates)
            return *before, *_reduced(loop), *after
        if not all(picks):
            outer, inner = _split(loop, picks)
            return _reduced(replace(outer, body=_reduced(inner)))
    return (loop,)


def _only_updates(loop: Forall, buffer: Buffer) -> list[IndexedUpdate]:
    """All that `loop` does to `buffer`, if that is one kind of update where indices point."""
    uses = [op for op in walk(loop.body) if buffer in state(op)]
    updates = [op for op in uses if isinstance(op, IndexedUpdate)]
    loops = (op for op in walk(loop.body) if isinstance(op, For | Forall))
    data = defined_in(loop.body).difference(*map(definitions, loops))
    is_picked = all(data.isdisjoint(each.values()) for op in updates for each in op.index)
    has_one_operator = len({op.operator.kind for op in updates}) == 1
    return updates if len(updates) == len(uses) and is_picked and has_one_operator else []


def _split(loop: Forall, picks: Sequence[bool]) -> tuple[Forall, Forall]:
    """An outer and an inner loop. The axes that pick go outside, unless they are the lanes.

    A loop that writes other tensors too is taken to run along them, and so keeps its lanes.
    """
    is_pinned = loop.simd is not None or contains(loop.body, Plane)
    written = [each for each in effects(loop.body).writes if isinstance(each, Buffer)]
    inside = picks[-1] and (is_pinned or (len(written) > 1 and not contains(loop.body, Forall)))

    def over(side: bool) -> Forall:
        own = [axis for axis, pick in enumerate(picks) if pick == side]
        indices = tuple(loop.indices[axis] for axis in own)
        return replace(loop, indices=indices, extents=tuple(loop.extents[axis] for axis in own))

    return around(over(not inside)), over(inside)


def around(loop: Forall) -> Forall:
    """The outer half of a loop that is split. Its width and its planes go with the inner half."""
    construct = "parallel" if contains(loop.body, Plane) else loop.construct
    return replace(loop, simd=None, construct=construct)


@dataclass(frozen=True)
class _UpdatedRange:
    """The part of one axis that a loop updates: `start + stride * k`, for `k` below `extent`."""

    extent: Poly
    start: Poly = ZERO
    stride: int = 1
    index: Value | None = None
    """The inner index that is `k`. If none is, the range is the whole axis."""


def _updated_range(
    loop: Forall, subscripts: set[Poly], whole: Poly, builder: Builder
) -> _UpdatedRange | None:
    """None where all the `subscripts` are one, which stays the same throughout `loop`."""
    local, (subscript, *others) = defined_in(loop.body), subscripts
    moving = local.intersection(subscript.values())
    if not (moving or others):
        return None
    extents = {index: n for inner in find(loop.body, Forall) for index, n in axes(inner).items()}
    if not others and len(moving) == 1 and (index := moving.pop()) in extents:
        stride = (subscript.slope(index) or ZERO).constant
        if stride and local.isdisjoint(extents[index].values()):
            extent = Poly.of(builder.relate(Opcode.MAX, extents[index], 0))
            return _UpdatedRange(extent, subscript.at({index: ZERO}), stride, index)
    return _UpdatedRange(whole)


def _hoisted(loop: Forall, updates: Sequence[IndexedUpdate]) -> tuple[Block, Forall, Block]:
    """What precedes it, the loop, and what follows, where no index of it picks the element."""
    first, before, after = updates[0], Builder(), Builder()
    buffer, operator, access = first.buffer, first.operator, Access(first.access.span)
    ranges = {
        axis: part
        for axis, whole in enumerate(buffer.shape)
        if (part := _updated_range(loop, {op.index[axis] for op in updates}, whole, before))
    }
    shape = tuple(part.extent for part in ranges.values())
    if ranges:
        total = _tile(before, first, shape)
        body = _into_tile(loop.body, first, total, ranges)
    else:
        cell = before.declare(operator.identity[0], buffer.name)
        body = _retargeted(
            loop.body, buffer, lambda op: Accumulate(operator, (cell,), (op.value,), access.span)
        )
    with after.forall(shape, access.span) as indices:
        position, index = tuple(map(Poly.of, indices)), list(first.index)
        for (axis, part), k in zip(ranges.items(), position, strict=True):
            index[axis] = part.start + k * part.stride
        value = after.load(total, position, access) if ranges else after.get(cell)
        # An update that ran has checked this. One that a condition skipped has not.
        inside = (
            after.relate(Opcode.IN_RANGE, *pair) for pair in zip(index, buffer.shape, strict=True)
        )
        update = IndexedUpdate(operator, buffer, tuple(index), value, access)
        after.branch(after.all_of(*inside), lambda: after.emit(update), span=access.span)
    return tuple(before.ops), replace(loop, body=body), tuple(after.ops)


def _tile(builder: Builder, update: IndexedUpdate, shape: Index) -> Buffer:
    """A new tile, filled with the operator's identity."""
    [identity], span = update.operator.identity, update.access.span
    tile = Buffer(update.buffer.name, identity.elem, shape, Role.LOCAL, update.buffer.span)
    builder.emit(Allocate(tile))
    with builder.forall(shape, span) as indices:
        builder.emit(Store(tile, tuple(map(Poly.of, indices)), identity, Access(span)))
    return tile


def _into_tile(
    body: Block, first: IndexedUpdate, total: Buffer, ranges: Mapping[int, _UpdatedRange]
) -> Block:
    """`body`, reducing into the whole of `total`: directly, or else through its own tile."""

    def moved(kind: type[AccumulateAt], tile: Buffer) -> Block:
        def move(op: IndexedUpdate) -> Op:
            index = tuple(Poly.of(each.index or op.index[k]) for k, each in ranges.items())
            return kind(op.operator, tile, index, op.value, Access(op.access.span))

        return _retargeted(body, first.buffer, move)

    direct = moved(AccumulateAt, total)
    whole = {
        op
        for loop in find(direct, Forall)
        if loop.extents == total.shape
        for op in loop.body
        if isinstance(op, AccumulateAt) and op.index == tuple(map(Poly.of, loop.indices))
    }
    if all(op in whole for op in find(direct, AccumulateAt) if op.buffer is total):
        return direct
    builder, access = Builder(), Access(first.access.span)
    own = _tile(builder, first, total.shape)
    builder.splice(moved(IndexedUpdate, own))
    with builder.forall(total.shape, access.span) as indices:
        index = tuple(map(Poly.of, indices))
        value = builder.load(own, index, access)
        builder.emit(AccumulateAt(first.operator, total, index, value, access))
    return tuple(builder.ops)


def _retargeted(block: Block, buffer: Buffer, change: Callable[[IndexedUpdate], Op]) -> Block:
    """With the updates of `buffer` changed. Their bounds are still checked where they stood."""

    def retarget(op: IndexedUpdate) -> Sequence[Op]:
        if op.buffer is not buffer:
            return (op,)
        builder = Builder()
        builder.check_bounds(op.access)
        return *builder.ops, change(op)

    return _replaced(block, retarget)


def _load_and_store(op: IndexedUpdate) -> Sequence[Op]:
    builder = Builder()
    old = builder.cast(builder.load(op.buffer, op.index, op.access), op.value.elem)
    [new] = apply(builder, op.operator, [old], [op.value])
    builder.emit(Store(op.buffer, op.index, builder.cast(new, op.buffer.elem), op.access))
    return builder.ops


def _replaced(block: Block, change: Callable[[IndexedUpdate], Sequence[Op]]) -> Block:
    result: list[Op] = []
    for op in block:
        inner = [_replaced(each, change) for each in blocks(op)]
        result += change(op) if isinstance(op, IndexedUpdate) else (with_blocks(op, inner),)
    return tuple(result)
