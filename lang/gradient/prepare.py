"""Rewrites a block, with the same meaning, so that few kinds of operation need a rule.

Afterwards, among what is active:

- a `Call` has a rule, and a `KernelCall` a gradient;
- a reduction adds;
- a scan is a loop that reads lazy tensors and fills buffers of its own;
- a plane operation sums or shuffles;
- a sequential loop says how often it ran, and changes nothing in its head.

Nothing prints or is cleared, and a nested block reads an outer cell only if it may assign it too.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial

from klc.lang.analysis.effects import effects
from klc.lang.elements import Elem
from klc.lang.gradient.activity import Activity, Surrogate
from klc.lang.gradient.partials import across_lanes
from klc.lang.gradient.refusals import BY_HAND, not_differentiable
from klc.lang.gradient.scans import scan
from klc.lang.gradient.slices import slice_of
from klc.lang.gradient.sums import Summation
from klc.lang.gradient.writing import (
    allocate,
    as_index,
    copy_into,
    fill,
    if_else,
    loops,
    tabulate,
    zero,
)
from klc.lang.ir import ops
from klc.lang.ir.builder import Builder
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Access, Block, Forall, Index, Op, Opcode, Operator
from klc.lang.ir.planes import DISTANCES, PLANE_OPCODES
from klc.lang.ir.poly import Poly, product, unflatten
from klc.lang.ir.rewriter import Rewriter, apply
from klc.lang.ir.traverse import contains, find, state, walk
from klc.lang.ir.values import TRUE, Buffer, Cell, Lazy, Value, constant
from klc.lang.source import Span


class Preparer(Rewriter):
    def __init__(
        self,
        builder: Builder,
        activity: Activity,
        span: Span,
        serial: Container[Op] = (),
        cancelled: Container[Cell] = (),
    ) -> None:
        """The loops in `serial` become sequential. Nothing depends on the `cancelled` cells."""
        super().__init__(builder)
        self._activity, self._span, self._serial = activity, span, serial
        self._cancelled = cancelled
        self.trips: dict[Op, Value] = {}
        """How often each sequential loop that has been written runs."""
        self._steps: dict[ops.Set, tuple[ops.Compute, int]] = {}
        self._inexact: set[Lazy] = set()

    def visit(self, op: Op) -> None:
        builder, is_active = self.builder, self._activity.involves(op)
        # A cell that is read ahead of a nested block is a plain value inside it.
        outer = effects((op,)).reads if op.nested else ()
        for each in find((op,), ops.Get):
            if each.cell in outer:
                builder.get(self.mapped(each.cell))
        match op:
            case ops.Print() | ops.KernelCall(gradient=None):
                pass
            case ops.Allocate():
                # A replay may copy all of it, and so read elements that were never written.
                self.copy(op)
                self.visit(ops.Clear(op.buffer))
            case ops.Clear():
                fill(
                    builder, self.mapped(op.buffer), lambda _: zero(op.buffer.elem), op.buffer.span
                )
            case ops.Set() if op in self._steps:
                self._add_term(op, *self._steps[op])
            case ops.Generate():
                self.copy(op)
                if self._is_inexact(op.body):
                    self._inexact.add(op.tensor)
            case _ if not is_active:
                self.copy(op)
            case ops.Call(function=function) if function.derivative is None:
                self.bind(function.parameters, self.mapped(op.args))
                inside = Preparer(builder, _ALL_ACTIVE, op.span)
                inside.replacements, inside.trips = self.replacements, self.trips
                self.replacements[op.result] = inside.evaluate(function.body, function.result)
            case Forall():
                self._parallel(op)
            case ops.For() if (summation := Summation(op)).is_sum:
                self._steps |= summation.steps
                span = op.span or self._span
                self._parallel(Forall((op.index,), (Poly.of(op.count),), op.body, span))
            case ops.For() | ops.While():
                self._sequential(op)
            case ops.Accumulate() if op.operator.kind is not Opcode.ADD:
                self._combine(op.operator, self.mapped(op.cells), self.mapped(op.values))
            case ops.AccumulateAt() if op.operator.kind is not Opcode.ADD:
                buffer, index, term = self.mapped((op.buffer, op.index, op.value))
                old = builder.cast(builder.load(buffer, index, op.access), term.elem)
                [new] = apply(builder, op.operator, [old], [term])
                builder.emit(ops.Store(buffer, index, builder.cast(new, buffer.elem), op.access))
            case ops.Plane() if op.kind in PLANE_OPCODES and op.kind != "sum":
                self.replacements[op.result] = self._by_shuffles(op)
            case _:
                self.copy(op)

    # Sequential loops

    def _add_term(self, op: ops.Set, addition: ops.Compute, position: int) -> None:
        builder, args = self.builder, self.mapped(addition.args)
        if addition.opcode is Opcode.FMA:
            term = builder.compute(Opcode.MUL, args[0], args[1], fast=addition.fast)
        elif addition.opcode is Opcode.SUB:
            term = builder.compute(Opcode.NEG, args[1])
        else:
            term = args[1 - position]
        add, span = builtin(Opcode.ADD, term.elem), op.span or self._span
        builder.emit(ops.Accumulate(add, (self.mapped(op.cell),), (term,), span))

    def _sequential(self, op: ops.For | ops.While) -> None:
        builder = self.builder
        if isinstance(op, ops.For) and not op.running:
            count = builder.compute(Opcode.MAX, self.mapped(op.count), zero(Elem.I64))
            self.copy(op)
            self.trips[builder.ops[-1]] = count
            return
        if isinstance(op, ops.While) and not effects(op.head).is_pure:
            going = Cell(Elem.BOOL, "going")
            self.copy(ops.Declare(going, TRUE))
            test = ops.Get(Value(Elem.BOOL), going)
            body = *op.head, ops.Set(going, op.condition), ops.If(op.condition, op.body)
            op = ops.While((test,), test.result, body, op.span)
        counting, counter = Builder(), Cell(Elem.I64, "trips")
        counting.set(counter, counting.index(Poly.of(counting.get(counter)) + 1))
        self.copy(ops.Declare(counter, zero(Elem.I64)))
        self.copy(replace(op, body=(*op.body, *counting.ops)))
        loop = builder.ops[-1]
        self.trips[loop] = builder.compute(
            Opcode.MAX, builder.get(self.mapped(counter)), zero(Elem.I64)
        )

    def _in_order(self, op: Forall) -> None:
        if contains(op.body, ops.Plane):
            message = (
                "the gradient of this loop must take its iterations in turn, which planes cannot"
            )
            raise not_differentiable(message, op.span, BY_HAND)
        body = op.body
        for index, extent in reversed(list(zip(op.indices, op.extents, strict=True))):
            body = (ops.For(index, self.builder.index(self.mapped(extent)), body, span=op.span),)
        self.inline(body)

    # Parallel loops

    def _parallel(self, op: Forall) -> None:
        outer, activity = effects((op,)).writes, self._activity
        updates = [
            each
            for each in walk(op.body)
            if isinstance(each, ops.Accumulate | ops.AccumulateAt)
            and each.operator.kind is not Opcode.ADD
            and any(target in outer and target in activity for target in state(each))
        ]
        into_tensor = any(isinstance(e, ops.AccumulateAt) and e not in op.body for e in updates)
        reductions = {e.cells: e.operator for e in updates if isinstance(e, ops.Accumulate)}
        if op in self._serial or into_tensor:
            self._in_order(op)
        elif prefix := next((each for each in op.body if isinstance(each, ops.Prefix)), None):
            self._scan(op, prefix)
        elif reductions:
            self._reduce(op, reductions)
        else:
            self.copy(replace(op, simd=None))

    def _lazy(self, op: Forall, block: Block, value: Value) -> Lazy:
        """What `block`, a part of the body of `op`, computes for each index."""

        def element(index: Index) -> Value:
            self.bind(op.indices, index)
            return self.evaluate(slice_of(block, [value]), value)

        return tabulate(
            self.builder, "terms", value.elem, self.mapped(op.extents), element, op.span
        )

    def _scan(self, op: Forall, prefix: ops.Prefix) -> None:
        builder, at, access = self.builder, op.body.index(prefix), Access(op.span)
        sources = [self._lazy(op, op.body[:at], value) for value in prefix.values]
        buffers = scan(
            builder,
            prefix.operator,
            self.mapped(op.extents[0]),
            lambda step: [builder.load(each, (step,), access) for each in sources],
            prefix.span,
            prefix.exclusive,
        )
        with self.like(op, self.mapped(op.extents)) as indices:
            self.bind(op.indices, indices)
            self.bind(prefix.results, [builder.load(b, as_index(indices), access) for b in buffers])
            self.inline(op.body[:at] + op.body[at + 1 :])

    def _reduce(self, op: Forall, reductions: dict[tuple[Cell, ...], Operator]) -> None:
        """Makes a tensor of what each iteration contributes, and then reduces that."""
        builder, span, shape = self.builder, op.span, self.mapped(op.extents)
        targets = {cell: self.mapped(cell) for cells in reductions for cell in cells}
        starts = [
            ops.Declare(cell, start)
            for cells, operator in reductions.items()
            for cell, start in zip(cells, operator.identity, strict=True)
        ]
        reads = {cell: ops.Get(Value(cell.elem), cell) for cell in targets}
        body = *starts, *op.body, *reads.values()
        is_pure = effects(body).is_pure
        terms: dict[Cell, Buffer | Lazy] = {}
        if is_pure:
            terms |= {cell: self._lazy(op, body, read.result) for cell, read in reads.items()}
        else:
            buffers = {cell: allocate(builder, "terms", cell.elem, shape, span) for cell in targets}
            stores = (
                ops.Store(buffers[cell], as_index(op.indices), read.result, Access(span))
                for cell, read in reads.items()
            )
            self.copy(replace(op, body=(*body, *stores), simd=None))
            terms |= buffers
        self.replacements |= targets
        for cells, operator in reductions.items():
            sources = [terms[cell] for cell in cells]
            totals = self._total(operator, sources, span)
            if cells[0] in self._cancelled:
                proxies = [zero(cells[0].elem)]
            elif operator.kind in (Opcode.MIN, Opcode.MAX):
                must_store = is_pure and self._is_inexact(op.body)
                proxies = [self._mean_of_best(operator, sources[0], totals[0], must_store, span)]
            else:
                proxies = self._last_of_scan(operator, sources, span)
            results = [self._surrogate(*pair) for pair in zip(totals, proxies, strict=True)]
            self._combine(operator, self.mapped(cells), results)

    def _total(self, operator: Operator, terms: Sequence[Buffer | Lazy], span: Span) -> list[Value]:
        return self._reduced(operator, terms[0].shape, partial(self._read, terms, span), span)

    def _read(self, tensors: Sequence[Buffer | Lazy], span: Span, index: Index) -> list[Value]:
        return [self.builder.load(each, index, Access(span)) for each in tensors]

    def _reduced(
        self, operator: Operator, shape: Index, term: Callable[[Index], list[Value]], span: Span
    ) -> list[Value]:
        builder = self.builder
        cells = tuple(builder.declare(each, operator.name) for each in operator.identity)
        with loops(builder, shape, span) as index:
            builder.emit(ops.Accumulate(operator, cells, tuple(term(index)), span))
        return list(map(builder.get, cells))

    def _mean_of_best(
        self, operator: Operator, terms: Buffer | Lazy, best: Value, must_store: bool, span: Span
    ) -> Value:
        """Its gradient is that of a minimum or a maximum, shared equally among ties."""
        builder, elem = self.builder, terms.elem
        if must_store:
            # Computed a second time, the best might not be equal to itself.
            lazy, terms = terms, allocate(builder, terms.name, elem, terms.shape, span)
            copy_into(builder, terms, lazy, span)
            [best] = self._total(operator, [terms], span)

        def among_best(index: Index, counts: bool) -> list[Value]:
            [term] = self._read([terms], span, index)
            share = constant(elem, 1) if counts else term
            return [builder.select(_is_best(builder, term, best), share, zero(elem))]

        total, count = (
            self._reduced(
                builtin(Opcode.ADD, elem), terms.shape, partial(among_best, counts=c), span
            )
            for c in (False, True)
        )
        return builder.compute(Opcode.DIV, *total, *count)

    def _last_of_scan(
        self, operator: Operator, terms: Sequence[Buffer | Lazy], span: Span
    ) -> list[Value]:
        builder, shape = self.builder, terms[0].shape
        count = product(shape)

        def element(tensor: Buffer | Lazy, index: Index) -> Value:
            return self._read([tensor], span, unflatten(index[0], shape))[0]

        flat = [
            tabulate(builder, t.name, t.elem, (count,), partial(element, t), span) for t in terms
        ]
        buffers = scan(builder, operator, count, lambda at: self._read(flat, span, (at,)), span)
        last = (count - 1,)
        has_last = builder.relate(Opcode.IN_RANGE, count - 1, count)
        return [
            if_else(builder, has_last, partial(builder.load, b, last, Access(span)), zero(b.elem))
            for b in buffers
        ]

    def _surrogate(self, value: Value, proxy: Value) -> Value:
        if not value.elem.is_float:
            return value
        self.builder.emit(op := Surrogate(Value(value.elem), value, proxy))
        return op.result

    def _combine(self, operator: Operator, cells: Sequence[Cell], values: Sequence[Value]) -> None:
        held = tuple(map(self.builder.get, cells))
        if held != operator.identity:
            inside = Preparer(self.builder, _ALL_ACTIVE, self._span)
            inside.trips = self.trips
            inside.bind(operator.parameters, [*held, *values])
            values = inside.evaluate(operator.body, operator.results)
        for cell, value in zip(cells, values, strict=True):
            self.builder.set(cell, value)

    def _is_inexact(self, block: Block) -> bool:
        """Whether two copies of `block` could round differently."""
        return any(
            (isinstance(op, ops.Compute) and op.fast)
            or (isinstance(op, ops.Call) and self._is_inexact(op.function.body))
            or (isinstance(op, ops.Element) and op.tensor in self._inexact)
            or isinstance(op, Forall)
            for op in walk(block)
        )

    # Planes

    def _by_shuffles(self, op: ops.Plane) -> Value:
        builder, opcode, [value] = self.builder, PLANE_OPCODES[op.kind], self.mapped(op.args)
        plane, elem = partial(across_lanes, builder, span=op.span), value.elem
        if opcode in (Opcode.MIN, Opcode.MAX):
            best = plane(op.kind, value)
            is_best = _is_best(builder, value, best)
            shares = (builder.select(is_best, v, zero(elem)) for v in (value, constant(elem, 1)))
            total, count = (plane("sum", share) for share in shares)
            return self._surrogate(best, builder.compute(Opcode.DIV, total, count))
        lane, running = plane("lane"), value

        def earlier(distance: int) -> Value:
            exists = builder.relate(Opcode.LE, distance, Poly.of(lane))
            moved = plane("shuffle_up", running, builder.index(distance))
            return builder.select(exists, moved, builtin(opcode, elem).identity[0])

        for distance in DISTANCES:
            running = builder.compute(opcode, earlier(distance), running)
        if op.kind == "prod":
            proxy = plane("shuffle", running, plane("max", lane))
        else:
            proxy = earlier(1) if op.kind.startswith("exclusive") else running
        return self._surrogate(plane(op.kind, value), proxy)


def _is_best(builder: Builder, term: Value, best: Value) -> Value:
    """A NaN makes a minimum or a maximum NaN, and so counts as the best."""
    is_nan = builder.compute(Opcode.NE, term, term)
    return builder.compute(Opcode.OR, builder.compute(Opcode.EQ, term, best), is_nan)


class _Everything(Activity):
    """For the body of a function or an operator, which no analysis has looked into."""

    def __contains__(self, carrier: object) -> bool:
        return True

    def involves(self, op: Op) -> bool:
        return True


_ALL_ACTIVE = _Everything((), (), ())
