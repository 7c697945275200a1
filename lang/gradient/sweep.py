"""The reverse sweep: runs a prepared block again, and then takes its operations last to first."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from klc.lang.analysis.effects import effects
from klc.lang.analysis.places import axes
from klc.lang.elements import Elem, wide
from klc.lang.gradient import partials
from klc.lang.gradient.activity import Activity, Surrogate, smooth_operands
from klc.lang.gradient.adjoints import Adjoints, Readable
from klc.lang.gradient.crossing import Boundary, Crossing
from klc.lang.gradient.overwriting import fresh_writers
from klc.lang.gradient.places import LANE, Surroundings
from klc.lang.gradient.prepare import Preparer
from klc.lang.gradient.refusals import not_differentiable, require_differentiable
from klc.lang.gradient.replay import Replay, Snapshot
from klc.lang.gradient.scans import through_scan
from klc.lang.gradient.splice import splice
from klc.lang.gradient.tapes import Tape, iteration_of
from klc.lang.gradient.terms import AdjointTerm, Factors, widened
from klc.lang.gradient.writing import ElementReader, allocate, as_index, plus, tabulate, zero
from klc.lang.ir import ops
from klc.lang.ir.builder import Builder
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Access, Block, Index, Op, Opcode, Operator
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find, free_values, state, walk
from klc.lang.ir.values import Buffer, Cell, Lazy, Value
from klc.lang.source import Span


class Sweep:
    def __init__(
        self,
        builder: Builder,
        activity: Activity,
        trips: dict[Op, Value],
        placement: Surroundings,
        span: Span,
        taken: Container[object] = (),
    ) -> None:
        self._taken = taken
        self._builder, self._activity, self._trips, self._span = builder, activity, trips, span
        self.replay = Replay(builder)
        self.adjoints = Adjoints(builder, activity, self._shape_of, placement, span)
        self._cells: dict[Cell, Cell | Value] = {}
        """The adjoint of each cell: a value, in a block that only adds to the cell."""
        self._readers: dict[Buffer, ElementReader | None] = {}
        """The adjoint of each buffer that is being written, unless it is held in place."""
        self._products: dict[Value, ops.Accumulate] = {}
        """The forward values that are terms of an `@`."""
        self._factors: dict[Value, Factors] = {}
        """The shares that are terms of an `@` in their turn."""

    def _shape_of(self, tensor: Readable) -> Index:
        return self.replay.mapped(tensor).shape

    def run(self, block: Block, seed: Callable[[], None] = lambda: None) -> None:
        """`seed` gives the adjoints of what the block computes, once it has been run."""
        builder, activity = self._builder, self._activity
        active = [op for op in block if activity.involves(op)]
        entries: dict[Op, Snapshot] = {}
        taken: dict[Op, list[Value | Lazy]] = {}
        for op in block:
            if op.nested and op in active:
                entries[op] = self.replay.record(op, self._span_of(op))
            elif isinstance(op, ops.KernelCall) and op in active:
                taken[op] = [self._snapshot(result, op.span) for result in op.results]
            self.replay.visit(op)

        owned = [state(op)[0] for op in active if op.effect.declares]
        for each in owned:
            if isinstance(each, Cell):
                self._cells[each] = builder.declare(zero(wide(each.elem)), f"d_{each.name}")
            else:
                self.adjoints.homes[each] = builder.bookmark()
        seed()
        fresh = cache(lambda buffer: fresh_writers(block, buffer, activity, builder.facts))
        for op in reversed(active):
            for buffer in self._written_by(op):
                is_fresh = op in fresh(buffer) if buffer in owned else buffer in self._readers
                if not is_fresh:
                    self._readers.pop(buffer, None)
                    self.adjoints.hold_in_place(buffer, self._span_of(op))
                elif buffer in owned:
                    self._readers[buffer] = self.adjoints.total(buffer, self._span_of(op))
            if op in entries:
                self._reverse_nested(op, entries[op])
            elif isinstance(op, ops.KernelCall):
                self._reverse_kernel_call(op, taken[op])
            else:
                self._reverse(op)
        for each in owned:
            if not isinstance(each, Cell):
                self.adjoints.terms.pop(each, None)
                self.adjoints.in_place.pop(each, None)

    def _span_of(self, op: Op) -> Span:
        access: Access | None = getattr(op, "access", None)
        return access.span if access else getattr(op, "span", None) or self._span

    def _written_by(self, op: Op) -> list[Buffer]:
        written = effects((op,)).writes
        named = dict.fromkeys(each for step in walk((op,)) for each in state(step))
        return [
            b
            for b in named
            if isinstance(b, Buffer) and b in written and self._activity.has_adjoint(b)
        ]

    # Single operations

    def _reverse(self, op: Op) -> None:
        builder, add = self._builder, self.adjoints.add
        match op:
            case ops.Declare(cell=cell, initial=value) | ops.Set(cell=cell, value=value):
                add(value, self._of_cell(cell))
                self._set_cell(cell, zero(wide(cell.elem)))
            case ops.Accumulate():
                add(op.values[0], self._of_cell(op.cells[0]))
                if op.factors:
                    self._products[op.values[0]] = op
            case ops.Store(value=value) | ops.AccumulateAt(value=value) | ops.Atomic(args=[value]):
                if self._activity.has_adjoint(op.buffer):
                    add(value, builder.cast(self._of_element(op), wide(value.elem)))
            case _ if (result := getattr(op, "result", None)) in self.adjoints.values:
                self._reverse_definition(op, self.adjoints.values.pop(result))

    def _reverse_definition(self, op: Op, adjoint: Value) -> None:
        builder, add, mapped = self._builder, self.adjoints.add, self.replay.mapped
        match op:
            case ops.Compute() if op.result in self._products:
                self._reverse_product(op, adjoint, self._products[op.result])
            case ops.Compute():
                now = replace(op, result=mapped(op.result), args=mapped(op.args))
                multiply = self._multiplier(op.result)
                with builder.fast_math(op.fast):
                    for at in smooth_operands(op):
                        if op.args[at] in self._activity:
                            share = partials.through_compute(builder, now, at, adjoint, multiply)
                            add(op.args[at], share)
            case ops.Call():
                self._reverse_call(op, adjoint)
            case Surrogate():
                add(op.proxy, adjoint)
            case ops.Get():
                total = plus(builder, self._of_cell(op.cell), adjoint)
                self._set_cell(op.cell, total)
            case ops.Load(buffer=tensor) | ops.Element(tensor=tensor):
                self._check_if_needed(op, adjoint)
                factors = self._factors.get(adjoint)
                term = AdjointTerm(mapped(op.index), adjoint, op.access.span, factors=factors)
                self.adjoints.add_term(tensor, term)
            case ops.Plane():
                again = replace(op, args=mapped(op.args))
                add(op.args[0], partials.through_plane(builder, again, adjoint))

    def _multiplier(self, result: Value) -> partials.Multiplier:
        is_taken = result in self._taken
        return lambda given, by: partials.scaled(self._builder, given, by, self._span, is_taken)

    def _reverse_product(self, op: ops.Compute, adjoint: Value, total: ops.Accumulate) -> None:
        """If both factors have one 16-bit type, so has the adjoint: tensor cores then take all."""
        assert total.factors is not None
        builder, mapped, (left, right) = self._builder, self.replay.mapped, total.factors
        is_narrow = left.elem is right.elem and left.elem in (Elem.BF16, Elem.F16)
        rounded = builder.cast(adjoint, left.elem) if is_narrow else adjoint
        adjoint = builder.cast(rounded, adjoint.elem)
        for own, other in (0, 1), (1, 0):
            share = builder.compute(Opcode.MUL, adjoint, mapped(op.args[other]), fast=True)
            factors = rounded, mapped(total.factors[other])
            # The left factor is the one that moves with the rows of the result.
            self._factors[share] = Factors(total.operator, factors[::-1] if own else factors)
            self.adjoints.add(op.args[own], share)

    def _reverse_call(self, op: ops.Call, adjoint: Value) -> None:
        assert op.function.derivative is not None
        builder, rule, copier = self._builder, op.function.derivative(), Rewriter(self._builder)
        copier.bind(rule.parameters, self.replay.mapped(op.args))
        for arg, partial in zip(op.args, copier.evaluate(rule.body, rule.partials), strict=True):
            if arg in self._activity and partial.constant != 0:
                given = builder.cast(adjoint, wide(arg.elem))
                self.adjoints.add(arg, self._multiplier(op.result)(given, partial))

    def _check_if_needed(self, op: ops.Load | ops.Element, adjoint: Value) -> None:
        """A read out of range fails, as it did the first time, if a gradient flows to it."""
        builder, access = self._builder, self.replay.mapped(op.access)

        def fail_if_needed() -> None:
            is_needed = builder.compute(Opcode.NE, adjoint, zero(adjoint.elem))
            builder.branch(is_needed, lambda: builder.check_bounds(access))

        builder.branch(self.replay.is_in_range(op), lambda: None, fail_if_needed, expected=True)

    def _of_cell(self, cell: Cell) -> Value:
        held = self._cells[cell]
        return held if isinstance(held, Value) else self._builder.get(held)

    def _set_cell(self, cell: Cell, adjoint: Value) -> None:
        held = self._cells[cell]
        assert isinstance(held, Cell)
        self._builder.set(held, adjoint)

    def _of_element(self, op: ops.Accessor) -> Value:
        """The adjoint of the element that `op` writes. Before a store, that element has none."""
        builder, (index, access) = self._builder, self.replay.mapped((op.index, op.access))
        builder.check_bounds(access)
        if op.buffer in self._readers:
            reader = self._readers[op.buffer]
            return reader(index) if reader else zero(wide(op.buffer.elem))
        buffer, plain = self.adjoints.in_place[op.buffer], Access(access.span)
        adjoint = builder.load(buffer, index, plain)
        if isinstance(op, ops.Store):
            builder.emit(ops.Store(buffer, index, zero(buffer.elem), plain))
        return adjoint

    # Loops and branches

    def _reverse_nested(self, op: Op, entry: Snapshot) -> None:
        builder, outer = self._builder, dict(self._cells)
        sums = {
            value: builder.declare(zero(wide(value.elem)), f"d_{value.name}")
            for value in free_values((op,))
            if value in self._activity
        }
        for cell in entry.dropped:
            if isinstance(cell, Cell) and cell in self._activity:
                self._cells[cell] = self._of_cell(cell)
        match op:
            case ops.If():
                self._reverse_branch(op, entry, sums)
            case ops.For() | ops.While():
                self._reverse_sequential(op, entry, sums)
            case ops.Forall() if any(isinstance(each, ops.Prefix) for each in op.body):
                self._reverse_scan(op)
            case ops.Forall() | ops.Generate():
                self._reverse_parallel(op, entry, sums)
        self._cells = outer
        for value, cell in sums.items():
            self.adjoints.add(value, builder.get(cell))

    @contextmanager
    def _leaving(
        self, crossing: Crossing, placement: Surroundings, sums: dict[Value, Cell], span: Span
    ) -> Iterator[None]:
        """Afterwards, hands what a body has added up for outer values and tensors over to them."""
        with self.adjoints.nested(placement):
            yield
            for value, cell in sums.items():
                if share := self.adjoints.values.get(value):
                    add = builtin(Opcode.ADD, cell.elem)
                    self._builder.emit(ops.Accumulate(add, (cell,), (share,), span))
            crossing.collect({tensor: own for tensor, own in self.adjoints.terms.items() if own})

    def _reverse_parallel(
        self, op: ops.Forall | ops.Generate, entry: Snapshot, sums: dict[Value, Cell]
    ) -> None:
        builder, placement = self._builder, self.adjoints.placement
        reader = self.adjoints.total(op.tensor, op.span) if isinstance(op, ops.Generate) else None
        construct = op.construct if isinstance(op, ops.Forall) else None
        extents = self.replay.mapped(tuple(axes(op).values()))

        def seed() -> None:
            if reader and isinstance(op, ops.Generate):
                self.adjoints.add(op.value, reader(self.replay.mapped(as_index(op.indices))))

        with self.replay.rewound(entry, op.span):
            boundary = Boundary("parallel", op.span, placement, construct=construct, label=op.label)
            crossing, inside = Crossing(self.adjoints, boundary), placement.inside(construct)
            with builder.block() as body, self._leaving(crossing, inside, sums, op.span):
                indices = builder.indices(extents, [index.name for index in op.indices])
                boundary.axes = dict(zip(indices, extents, strict=True))
                self.replay.bind(op.indices, indices)
                self.run(op.body, seed)
        crossing.close(tuple(body))

    def _reverse_branch(self, op: ops.If, entry: Snapshot, sums: dict[Value, Cell]) -> None:
        builder, placement, span = self._builder, self.adjoints.placement, self._span_of(op)
        condition = self.replay.mapped(op.condition)
        # Each side starts from values, so that its terms do not depend on cells outside it.
        found = {cell: self._of_cell(cell) for cell in entry.cells if cell in self._activity}
        outer = dict(self._cells)
        for guard, block in (
            (condition, op.then),
            (builder.compute(Opcode.NOT, condition), op.otherwise),
        ):
            if not block or builder.decided(guard).constant is False:
                continue
            crossing = Crossing(self.adjoints, Boundary("branch", span, placement, guard=guard))
            with builder.block() as body, self._leaving(crossing, placement, sums, span):
                builder.learn(guard, True)
                self._cells = outer | {cell: builder.declare(v) for cell, v in found.items()}
                with self.replay.rewound(entry, span):
                    self.run(block)
                left = {cell: self._of_cell(cell) for cell in found}
                self._cells = outer
                for cell, adjoint in left.items():
                    self._set_cell(cell, adjoint)
            crossing.close(tuple(body))

    def _reverse_sequential(
        self, op: ops.For | ops.While, entry: Snapshot, sums: dict[Value, Cell]
    ) -> None:
        builder, placement, span = self._builder, self.adjoints.placement, self._span_of(op)
        count, tape = self.replay.mapped(self._trips[op]), Tape(self.replay, op, entry, span)
        boundary = Boundary("sequential", span, placement)
        crossing = Crossing(self.adjoints, boundary)
        with (
            builder.block() as body,
            tape.backwards(count, placement) as boundary.axes,
            self._leaving(crossing, placement, sums, span),
        ):
            self.run(iteration_of(op))
            for buffer in self._written_by(op):
                if buffer not in self._readers:
                    self.adjoints.hold_in_place(buffer, span)
        crossing.close(tuple(body))

    def _reverse_scan(self, op: ops.Forall) -> None:
        [prefix] = find(op.body, ops.Prefix)
        origins = {each.result: each.tensor for each in find(op.body, ops.Element)}
        sources = [origins[value] for value in prefix.values]
        readers = [self._readers.get(each.buffer) for each in find(op.body, ops.Store)]
        if any(readers):
            now = self.replay.mapped(tuple(sources))
            found = through_scan(self._builder, prefix, now, readers, self._pullback)
            for source, adjoint in zip(sources, found, strict=True):
                if isinstance(adjoint, Buffer):
                    self.adjoints.freeze(adjoint)
                if adjoint and source in self._activity:
                    self.adjoints.add_term(source, AdjointTerm.whole(adjoint, op.span))

    def _pullback(
        self, operator: Operator, args: Sequence[Value], adjoints: Sequence[Value]
    ) -> list[Value]:
        """The adjoints of an operator's arguments, given those of its results."""
        floats = [each for each in operator.parameters if each.elem.is_float]
        raw = Activity(operator.body, floats, operator.results)
        preparer = Preparer(Builder(), raw, self._span)
        results = preparer.evaluate(operator.body, operator.results)
        body = tuple(preparer.builder.ops)
        activity = Activity(body, floats, results)
        require_differentiable(body, activity, self._span)
        inner = Sweep(self._builder, activity, preparer.trips, LANE, self._span)
        inner.replay.bind(operator.parameters, args)

        def seed() -> None:
            for result, adjoint in zip(results, adjoints, strict=True):
                inner.adjoints.add(result, adjoint)

        inner.run(body, seed)
        return [inner.adjoints.values.get(each) or zero(each.elem) for each in operator.parameters]

    # Kernels with a gradient of their own

    def _snapshot(self, result: Buffer | Cell, span: Span) -> Value | Lazy:
        if isinstance(result, Cell):
            return self._builder.get(self.replay.mapped(result))
        holder = self.replay.snapshot(result, (None,) * len(result.shape), span).holder
        assert isinstance(holder, Lazy)
        return holder

    def _reverse_kernel_call(self, op: ops.KernelCall, results: list[Value | Lazy]) -> None:
        assert op.gradient is not None
        builder, (kernel, rule), span = self._builder, op.gradient(), op.span
        for position, arg in enumerate(op.args):
            if arg in self._activity and position not in rule.gives:
                message = f"`{kernel.name}` gives no gradient for argument {position + 1}"
                cure = "add it to that kernel's results, or pass `detach(...)`"
                raise not_differentiable(message, span, cure)
        args = [
            *(self._seed(op.results[at], span) for at in rule.seeds),
            *(results[at] for at in rule.takes),
            *self.replay.mapped(op.args),
        ]
        targets: list[Buffer | Cell] = []
        for at, result in zip(rule.gives, kernel.results, strict=True):
            if isinstance(arg := op.args[at], Lazy):
                shape = self._shape_of(arg)
                targets.append(
                    allocate(builder, result.name, result.elem, shape, span, cleared=True)
                )
            else:
                targets.append(builder.declare(zero(result.elem)))
        dimensions = {name: self.replay.mapped(extent) for name, extent in op.dimensions}
        splice(builder, kernel, dimensions, args, targets)
        for at, target in zip(rule.gives, targets, strict=True):
            arg, elem = op.args[at], wide(target.elem)
            if isinstance(arg, Value):
                assert isinstance(target, Cell)
                self.adjoints.add(arg, builder.cast(builder.get(target), elem))
            elif arg in self._activity:
                assert isinstance(target, Buffer)
                self.adjoints.add_term(arg, widened(builder, target, span))

    def _seed(self, result: Buffer | Cell, span: Span) -> Value | Lazy:
        """The adjoint of a kernel's result, in the result's own type."""
        builder, elem, is_active = self._builder, result.elem, result in self._activity
        if isinstance(result, Cell):
            if not is_active:
                return zero(elem)
            adjoint = self._of_cell(result)
            self._set_cell(result, zero(wide(elem)))
            return builder.cast(adjoint, elem)
        reader = self.adjoints.total(result, span) if is_active else None

        def element(index: Index) -> Value:
            return builder.cast(reader(index), elem) if reader else zero(elem)

        shape = self._shape_of(result)
        return tabulate(builder, result.name, elem, shape, element, span) if shape else element(())
