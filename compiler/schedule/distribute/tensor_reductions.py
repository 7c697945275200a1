"""Removes `AccumulateAt`: a loop that reduces into a whole tensor gets private copies of it.

The loop's iterations are dealt into pieces. Each piece updates its own copy in order, and the
copies are then folded into the tensor, which is a reduction down columns.
"""

from __future__ import annotations

from dataclasses import replace

from klc.compiler.abi.targets import PerDevice
from klc.compiler.schedule.context import Context
from klc.compiler.schedule.distribute.partials import Partials
from klc.compiler.schedule.extents import clipped, count_of, greater, lesser
from klc.compiler.schedule.loops import replace_loops, tiles_in, uses_planes
from klc.lang.ir.ops import AccumulateAt, Block, Forall, Index, Op, Store
from klc.lang.ir.poly import ONE, Poly, unflatten
from klc.lang.ir.rewriter import Rewriter, apply
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Buffer

_COPIES = PerDevice(cpu=64, gpu=1024)
"""How many copies of a large tensor keep a CPU or a GPU busy."""
_COPIED_ELEMENTS = PerDevice(cpu=1 << 12, gpu=1 << 19)
"""A small tensor gets more copies, up to this many elements in all."""
_SHORTEST_PIECE = 16
_LONGEST_PIECE = 256
"""A piece adds its terms one after another, so a longer one would let a float sum drift."""


def privatise_tensors(block: Block, context: Context) -> Block:
    if not contains(block, AccumulateAt):
        return block
    updater = _Updater()
    updater.inline(_privatise(block, context, in_device_scope=True))
    return tuple(updater.builder.ops)


def _privatise(block: Block, context: Context, in_device_scope: bool) -> Block:
    """Afterwards no two iterations of any loop accumulate into one element."""

    def change(loop: Forall) -> Block:
        if not contains(loop.body, AccumulateAt):
            return (loop,)
        loop = replace(loop, body=_privatise(loop.body, context, in_device_scope=False))
        updates = _reduced_across(loop)
        return _Privatiser(loop, updates, context).run(in_device_scope) if updates else (loop,)

    return replace_loops(block, change)


def _reduced_across(loop: Forall) -> dict[Buffer, AccumulateAt]:
    """An update of each outer tensor that every iteration of `loop` adds to."""
    own = tiles_in(loop.body)
    return {
        op.buffer: op
        for op in find(loop.body, AccumulateAt)
        if op.buffer not in own
        and not any(subscript.mentions(loop.indices[-1]) for subscript in op.index)
    }


class _Updater(Rewriter):
    def visit(self, op: Op) -> None:
        if not isinstance(op, AccumulateAt):
            self.copy(op)
            return
        builder = self.builder
        buffer, index, term = self.mapped(op.buffer), self.mapped(op.index), self.mapped(op.value)
        old = builder.cast(builder.load(buffer, index, op.access), term.elem)
        [new] = apply(builder, op.operator, [old], [term])
        builder.emit(Store(buffer, index, builder.cast(new, buffer.elem), op.access))


class _Privatiser(Rewriter):
    def __init__(self, loop: Forall, updates: dict[Buffer, AccumulateAt], context: Context) -> None:
        super().__init__()
        self._loop, self._updates, self._context = loop, updates, context
        self._copies: dict[Buffer, Partials] = {}
        self._copy: Index = ()

    def run(self, in_device_scope: bool) -> Block:
        builder, loop = self.builder, self._loop
        # A plane must stay a row of lanes, so its axis is not dealt out.
        dealt = len(loop.extents) - uses_planes(loop)
        total = count_of(builder, loop.extents[:dealt])
        pieces = self._piece_count(total) if in_device_scope else ONE
        each = total.ceil_div(pieces)
        grid = (pieces, *loop.extents[dealt:])
        for buffer, op in self._updates.items():
            shape = (*grid, *buffer.shape)
            self._copies[buffer] = Partials(builder, op.operator, shape, op.access.span)
        with self.like(loop, grid) as indices:
            self._copy = tuple(map(Poly.of, indices))
            for buffer, op in self._updates.items():
                with builder.forall(buffer.shape, op.access.span) as element:
                    index = (*self._copy, *map(Poly.of, element))
                    self._copies[buffer].store(index, op.operator.identity)
            with builder.loop(clipped(builder, each, self._copy[0], total)) as step:
                position = self._copy[0] * each + Poly.of(step)
                self.bind(loop.indices, [*unflatten(position, loop.extents[:dealt]), *indices[1:]])
                self.inline(loop.body)
        for op in self._updates.values():
            self._fold(op, grid)
        return tuple(builder.ops)

    def visit(self, op: Op) -> None:
        if isinstance(op, AccumulateAt) and op.buffer in self._copies:
            [copies] = self._copies[op.buffer].buffers
            op = replace(op, buffer=copies, index=self._copy + op.index)
        self.copy(op)

    def _piece_count(self, total: Poly) -> Poly:
        builder, target = self.builder, self._context.target
        size = sum((count_of(builder, buffer.shape) for buffer in self._updates), ONE)
        most = greater(builder, Poly.of(_COPIED_ELEMENTS.on(target)) // size, _COPIES.on(target))
        most = greater(builder, most, total // _LONGEST_PIECE)
        return lesser(builder, greater(builder, total // _SHORTEST_PIECE, 1), most)

    def _fold(self, op: AccumulateAt, grid: Index) -> None:
        """The total is one more term, which any loop further out may reduce in its turn."""
        builder, span = self.builder, op.access.span
        with builder.forall(op.buffer.shape, span, label=self._loop.label) as indices:
            index = tuple(map(Poly.of, indices))
            cell = builder.declare(op.operator.identity[0])
            with builder.forall(grid, span) as copy:
                self._copies[op.buffer].fold_into((cell,), (*map(Poly.of, copy), *index))
            builder.emit(replace(op, index=index, value=builder.get(cell)))
