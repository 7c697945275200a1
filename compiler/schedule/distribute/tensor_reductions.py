"""Removes `AccumulateAt`: a loop that reduces into a whole tensor gets private copies of it.

The loop's iterations are dealt into pieces. Each piece updates its own copy in order, and the
copies are then folded into the tensor, which is a reduction down columns.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from klc.compiler.schedule.accumulator import RUN, corrected, drifts, two_sum
from klc.compiler.schedule.choices import SWITCH
from klc.compiler.schedule.context import Scheduling
from klc.compiler.schedule.distribute.partials import Partials
from klc.compiler.schedule.extents import clipped, count_of, greater, lesser, powers_of_two
from klc.compiler.schedule.loops import is_pinned, replace_loops, tiles_in, uses_planes
from klc.lang.ir.ops import Accumulate, AccumulateAt, Block, For, Forall, Index, Op, Store, While
from klc.lang.ir.poly import ONE, ZERO, Poly, product, unflatten
from klc.lang.ir.rewriter import Rewriter, apply
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Buffer

_LONGEST_PIECE = 4 * RUN
"""A piece adds its terms one after another, so a longer one needs compensating."""


def privatise_tensors(block: Block, context: Scheduling, may_drift: bool = False) -> Block:
    """`block` with no `AccumulateAt`. With `may_drift`, the caller has bounded its sums' length."""
    if not contains(block, AccumulateAt):
        return block

    def privatise(block: Block, in_device_scope: bool) -> Block:
        """Afterwards no two iterations of any loop accumulate into one element."""

        def change(loop: Forall) -> Block:
            if not contains(loop.body, AccumulateAt):
                return (loop,)
            loop = replace(loop, body=privatise(loop.body, in_device_scope=False))
            if not (updates := _reduced_across(loop)):
                return (loop,)
            long = set() if may_drift else _long_sums(loop, updates, in_device_scope, context)
            return _TotalPrivatiser(loop, updates, long, context).run(in_device_scope)

        return replace_loops(block, change)

    updater = _Updater()
    updater.inline(privatise(block, in_device_scope=True))
    return tuple(updater.builder.ops)


def _long_sums(
    loop: Forall, updates: dict[Buffer, AccumulateAt], in_device_scope: bool, context: Scheduling
) -> set[Buffer]:
    """The float sums to which one piece of `loop` may add too many terms to stay accurate."""
    sums = {buffer for buffer, op in updates.items() if drifts(op.operator)}
    is_one_piece = bool(sums) and not in_device_scope
    if is_one_piece and not context.assumptions.bound(product(loop.extents), [_LONGEST_PIECE]):
        return sums
    serial = (*find(loop.body, For), *find(loop.body, While))
    terms = Counter(op.buffer for op in find(loop.body, AccumulateAt))
    repeated = {op.buffer for op in find(serial, AccumulateAt)}
    return {buffer for buffer in sums if buffer in repeated or terms[buffer] > 2}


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


class _TotalPrivatiser(Rewriter):
    def __init__(
        self,
        loop: Forall,
        updates: dict[Buffer, AccumulateAt],
        long: set[Buffer],
        context: Scheduling,
    ) -> None:
        super().__init__()
        self._loop, self._updates, self._context = loop, updates, context
        self._copies: dict[Buffer, Partials] = {}
        self._errors: dict[Buffer, Partials] = {}
        """What the last rounding lost from each copy of a long sum."""
        self._long = long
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
            if buffer in self._long:
                self._errors[buffer] = Partials(builder, op.operator, shape, op.access.span)
        with self.like(loop, grid) as indices:
            own, kept = tuple(map(Poly.of, indices)), dict(self._copies)
            is_local = in_device_scope and not self._errors and self._keeps_copies_local()
            self._copy = () if is_local else own
            for buffer, op in self._updates.items():
                if is_local:
                    self._copies[buffer] = Partials(builder, op.operator, buffer.shape, loop.span)
                with builder.forall(buffer.shape, op.access.span) as element:
                    index = (*self._copy, *map(Poly.of, element))
                    self._copies[buffer].store(index, op.operator.identity)
                    if buffer in self._errors:
                        self._errors[buffer].store(index, op.operator.identity)
            with builder.loop(clipped(builder, each, own[0], total)) as step:
                position = own[0] * each + Poly.of(step)
                self.bind(loop.indices, [*unflatten(position, loop.extents[:dealt]), *indices[1:]])
                self.inline(loop.body)
            for buffer in self._updates if is_local else ():
                with builder.forall(buffer.shape, loop.span) as element:
                    index = tuple(map(Poly.of, element))
                    kept[buffer].store(own + index, self._copies[buffer].load(index))
            self._copies = kept
        for op in self._updates.values():
            self._fold(op, grid)
        return tuple(builder.ops)

    def visit(self, op: Op) -> None:
        if not (isinstance(op, AccumulateAt) and op.buffer in self._copies):
            self.copy(op)
        elif op.buffer in self._errors:
            self._add_compensated(op)
        else:
            [copies] = self._copies[op.buffer].buffers
            self.copy(replace(op, buffer=copies, index=self._copy + op.index))

    def _add_compensated(self, op: AccumulateAt) -> None:
        """Kahan's summation: what one addition loses goes into the next term."""
        builder, index = self.builder, self._copy + self.mapped(op.index)
        copies, errors = self._copies[op.buffer], self._errors[op.buffer]
        term = corrected(builder, self.mapped(op.value), *errors.load(index))
        total, lost = two_sum(builder, copies.load(index)[0], term)
        copies.store(index, [total])
        errors.store(index, [lost])

    def _keeps_copies_local(self) -> bool:
        """A GPU's group can hold a row in registers, and write it out just once."""
        context, shapes = self._context, [buffer.shape for buffer in self._updates]
        if not context.target.is_gpu or is_pinned(self._loop) or any(len(s) != 1 for s in shapes):
            return False
        lengths = context.policy.short_column, context.policy.local_copy
        fits = (
            context.assumptions.magnitude(sum((s[0] for s in shapes), ZERO), lengths) == lengths[1]
        )
        return context.choose("local_copies", self._loop.span, SWITCH, fits)

    def _piece_count(self, total: Poly) -> Poly:
        builder, policy = self.builder, self._context.policy
        legal = powers_of_two(1, 4 * policy.tensor_copies)
        copies = self._context.choose("copies", self._loop.span, legal, policy.tensor_copies)
        size = sum((count_of(builder, buffer.shape) for buffer in self._updates), ONE)
        most = greater(builder, Poly.of(policy.copied_elements) // size, copies)
        most = greater(builder, most, total // _LONGEST_PIECE)
        return lesser(builder, greater(builder, total // policy.shortest_piece, 1), most)

    def _fold(self, op: AccumulateAt, grid: Index) -> None:
        """The total is one more term, which any loop further out may reduce in its turn."""
        builder, span = self.builder, op.access.span
        with builder.forall(op.buffer.shape, span, label=self._loop.label) as indices:
            index = tuple(map(Poly.of, indices))
            cell = builder.declare(op.operator.identity[0])
            with builder.forall(grid, span) as copy:
                element = (*map(Poly.of, copy), *index)
                [term] = self._copies[op.buffer].load(element)
                if op.buffer in self._errors:
                    term = corrected(builder, term, *self._errors[op.buffer].load(element))
                builder.emit(Accumulate(op.operator, (cell,), (term,), span))
            builder.emit(replace(op, index=index, value=builder.get(cell)))
