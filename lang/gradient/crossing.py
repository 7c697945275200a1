"""Takes the terms that arose inside a loop or a branch out of it.

A term gets out in the first of these ways that suits it.

    lazily       its code goes with it, to run again where the adjoint is gathered
    as a slab    each iteration sums a row, or the like, of the adjoint, and stores or adds that
    on a tape    every value is stored, and gathered afterwards
    atomically   it is added on the spot to a buffer that is outside every loop

A loop of the user's that reads an input prefers slabs, so that one pass serves all its gradients.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from klc.lang.analysis.effects import effects
from klc.lang.elements import Elem, wide
from klc.lang.gradient.adjoints import Adjoints, Readable
from klc.lang.gradient.pins import Pins
from klc.lang.gradient.places import Surroundings
from klc.lang.gradient.slices import slice_of
from klc.lang.gradient.terms import AdjointTerm, Level, at_each_point, gather, scatter
from klc.lang.gradient.writing import add_in_place, as_index, loops, zero
from klc.lang.ir import ops
from klc.lang.ir.operators import builtin
from klc.lang.ir.ops import Access, Block, Index, Op, Opcode
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains
from klc.lang.ir.values import TRUE, Buffer, Cell, Role, Value, ages
from klc.lang.source import Span


@dataclass
class Boundary:
    """The loop or branch that is being left."""

    kind: Literal["parallel", "sequential", "branch"]
    span: Span
    outside: Surroundings
    axes: Mapping[Value, Poly] = field(default_factory=dict)
    guard: Value = TRUE
    construct: ops.Construct | None = None
    label: str = ""
    age: int = field(default_factory=lambda: next(ages))
    """Younger values are defined inside."""

    def computes(self, poly: Poly) -> bool:
        return any(value.age > self.age and value not in self.axes for value in poly.values())


class _Nest(NamedTuple):
    """An order for the axes of a parallel loop: `outer` ones first, and then the others."""

    outer: tuple[Value, ...]
    is_serial: bool = False
    """Whether the others take turns."""


@dataclass
class _LoopCopy:
    """One copy of the loop."""

    targets: list[Buffer | Cell] = field(default_factory=list)
    totals: list[tuple[Cell, Buffer, Index]] = field(default_factory=list)
    """Sums over the inner axes, each with the element that it is stored in."""


@dataclass(frozen=True)
class _OwnPart:
    """The part of a tensor that one iteration's terms lie in."""

    pinned: Pins
    """The subscripts that they all share. The other axes are taken whole."""
    owners: tuple[Value, ...]
    """The loop's indices that those mention. Iterations that differ only in others add up."""

    @property
    def is_scalar(self) -> bool:
        return all(each is not None for each in self.pinned)


class Crossing:
    def __init__(self, adjoints: Adjoints, boundary: Boundary) -> None:
        self._adjoints, self._builder, self._boundary = adjoints, adjoints.builder, boundary
        self._body: Block = ()
        self._declarations: list[Op] = []
        self._passes: dict[_Nest | None, _LoopCopy] = defaultdict(_LoopCopy)
        self._escaped: list[tuple[Readable, Callable[[], AdjointTerm]]] = []

    def collect(self, pending: Mapping[Readable, list[AdjointTerm]]) -> None:
        """Writes, at the end of the body, what hands its terms over."""
        self._body = tuple(self._builder.ops)
        for tensor, terms in pending.items():
            if not self._leave_together(tensor, terms):
                for term in terms:
                    self._leave_alone(tensor, term)

    def close(self, body: Block) -> None:
        """Writes the loop or branch around `body`. For a sequential loop, `body` is all of it."""
        for op in self._declarations:
            self._builder.emit(op)
        ordered: list[_Nest | None] = [nest for nest in self._passes if nest]
        nests = ordered or [None]
        later = {target for nest in nests[1:] for target in self._passes[nest].targets}
        for nest in nests:
            is_first = nest == nests[0]
            targets = effects(body).writes - later if is_first else self._passes[nest].targets
            kept = slice_of(body, targets, keeps_checks=is_first)
            Rewriter(self._builder).inline(self._around(kept, nest))
        for tensor, term in self._escaped:
            self._adjoints.add_term(tensor, term())

    # Choosing

    def _leave_together(self, tensor: Readable, terms: list[AdjointTerm]) -> bool:
        boundary, slab = self._boundary, self._slab(tensor, terms)
        if slab is None:
            return False
        is_input = isinstance(tensor, Buffer) and tensor.role is Role.INPUT
        is_one_pass = is_input and boundary.construct and boundary.outside.scope == "device"
        is_product = len(slab.owners) < len(boundary.axes) and any(t.factors for t in terms)
        if (not is_one_pass or is_product) and all(map(self._is_cheap, terms)):
            return False
        return self._leave_as_slab(tensor, terms, slab)

    def _leave_alone(self, tensor: Readable, term: AdjointTerm) -> None:
        boundary, slab = self._boundary, self._slab(tensor, [term])
        is_one_sum = slab and slab.is_scalar and not slab.owners and boundary.axes
        is_cheap = self._is_cheap(term)
        if slab and (is_one_sum or not is_cheap) and self._leave_as_slab(tensor, [term], slab):
            return
        level, extents = self._level(term), tuple({**boundary.axes, **term.axes}.values())
        is_box = not any(
            term.varies(extent) or boundary.computes(extent) for extent in term.axes.values()
        ) and not any(extent.mentions(axis) for extent in extents for axis in boundary.axes)
        fits = is_box and boundary.outside.has_room(extents)
        if level:
            lifted = term.inside(level)
            # A term that will be scattered keeps its loops as they are, and so repeats nothing.
            if is_cheap or not fits or not self._is_direct(tensor, lifted):
                self._escaped.append((tensor, lambda: lifted))
                return
        if fits:
            self._leave_on_tape(tensor, term)
        else:
            scatter(self._builder, term, self._adjoints.spill(tensor), atomically=True)

    def _level(self, term: AdjointTerm) -> Level | None:
        """This level of `term`, if its code could run again later."""
        body = slice_of(self._body, term.needs())
        if self._boundary.kind == "sequential" or not self._adjoints.is_repeatable(body):
            return None
        return Level(self._boundary.axes, self._boundary.guard, body)

    def _is_cheap(self, term: AdjointTerm) -> bool:
        """Whether gathering it would not repeat a loop for each of many elements."""
        level = self._level(term)
        costly = (ops.Allocate, ops.Forall, ops.For, ops.While) if term.axes else (ops.Allocate,)
        return level is not None and not contains(level.body, *costly)

    def _is_direct(self, tensor: Readable, term: AdjointTerm) -> bool:
        return term.inverse(self._adjoints.shape_of(tensor), self._builder.facts).is_direct

    def _slab(self, tensor: Readable, terms: Sequence[AdjointTerm]) -> _OwnPart | None:
        pinned: list[Poly | None] = []
        for axis, subscript in enumerate(terms[0].index):
            is_shared = all(t.index[axis] == subscript and not t.varies(subscript) for t in terms)
            if is_shared and not self._boundary.computes(subscript):
                pinned.append(subscript)
            elif any(term.spans(axis) for term in terms):
                pinned.append(None)
            else:
                return None
        mentioned = {value for each in pinned if each is not None for value in each.values()}
        slab = _OwnPart(tuple(pinned), tuple(a for a in self._boundary.axes if a in mentioned))
        return slab if all(self._is_direct(tensor, term) for term in terms) else None

    def _nest_for(self, slab: _OwnPart) -> _Nest | None:
        """The order of axes in which the slabs can be added up, if not just any."""
        boundary, owners = self._boundary, slab.owners
        others = tuple(axis for axis in boundary.axes if axis not in owners)
        if boundary.kind != "parallel" or not others:
            return None
        in_device_scope = boundary.outside.scope == "device"
        if not owners and (slab.is_scalar or in_device_scope):
            return None
        if slab.is_scalar and in_device_scope and next(iter(boundary.axes)) in others:
            return _Nest(others)
        return _Nest(owners, is_serial=not slab.is_scalar)

    def _admits(self, nest: _Nest | None, terms: Sequence[AdjointTerm]) -> bool:
        if nest is None:
            return True
        if contains(self._body, ops.Plane):
            return False
        first = next((each for each in self._passes if each), nest)
        return nest == first or all(map(self._level, terms))

    # Leaving

    def _leave_as_slab(
        self, tensor: Readable, terms: Sequence[AdjointTerm], slab: _OwnPart
    ) -> bool:
        builder, boundary, span = self._builder, self._boundary, terms[0].span
        shape, elem, nest = self._adjoints.shape_of(tensor), wide(tensor.elem), self._nest_for(slab)
        whole = {at: Value(Elem.I64, "i") for at, each in enumerate(slab.pinned) if each is None}
        index = tuple(Poly.of(whole[at]) if p is None else p for at, p in enumerate(slab.pinned))
        extents = {**boundary.axes, **{axis: shape[at] for at, axis in whole.items()}}
        axes = list(dict.fromkeys(v for each in index for v in each.values() if v in extents))
        held = tuple(extents[axis] for axis in axes)
        if not (boundary.outside.has_room(held) and self._admits(nest, terms)):
            return False
        holder = self._holder(f"d_{tensor.name}", elem, held, span)
        this, add = self._passes[nest], builtin(Opcode.ADD, elem)
        total = holder
        if nest and nest.outer == slab.owners and slab.is_scalar:
            assert isinstance(holder, Buffer)
            total = Cell(elem)
            this.totals.append((total, holder, as_index(axes)))
        this.targets.append(total)

        with loops(builder, tuple(shape[at] for at in whole), span) as positions:
            bindings = dict(zip(whole.values(), positions, strict=True))
            value = gather(builder, terms, tuple(i.at(bindings) for i in index), shape, elem)
            at = tuple(Poly.of(axis).at(bindings) for axis in axes)
            if isinstance(total, Cell):
                builder.emit(ops.Accumulate(add, (total,), (value,), span))
            elif len(slab.owners) == len(boundary.axes):
                builder.emit(ops.Store(total, at, value, Access(span)))
            elif boundary.kind == "sequential" or (nest and nest.is_serial):
                add_in_place(builder, total, at, value, span)
            else:
                builder.emit(ops.AccumulateAt(add, total, at, value, Access(span)))
        self._escaped.append((tensor, lambda: self._term_of(holder, axes, index, span)))
        return True

    def _leave_on_tape(self, tensor: Readable, term: AdjointTerm) -> None:
        builder, boundary, span = self._builder, self._boundary, term.span
        extents = {**boundary.axes, **term.axes}
        axes, shape = list(extents), tuple(extents.values())
        atoms = dict.fromkeys(value for subscript in term.index for value in subscript.values())
        data = [v for v in atoms if v not in extents and v.age > boundary.age]
        tapes = {v: self._holder("tape", v.elem, shape, span) for v in (term.value, *data)}

        def record(copier: Rewriter) -> None:
            for value, tape in tapes.items():
                if isinstance(tape, Cell):
                    builder.set(tape, copier.mapped(value))
                else:
                    at = copier.mapped(as_index(axes))
                    builder.emit(ops.Store(tape, at, copier.mapped(value), Access(span)))

        def recorded() -> AdjointTerm:
            parts = {v: self._term_of(tape, axes, (), span) for v, tape in tapes.items()}
            index = tuple(
                each.at({v: Poly.of(parts[v].value) for v in data}) for each in term.index
            )
            reads = tuple(op for part in parts.values() for at in part.levels for op in at.body)
            return AdjointTerm(index, parts[term.value].value, span, (Level(extents, body=reads),))

        at_each_point(builder, term, record)
        self._escaped.append((tensor, recorded))

    def _holder(self, name: str, elem: Elem, shape: Index, span: Span) -> Buffer | Cell:
        """Zeros that are declared before the loop, and that nothing changes after it."""
        if not shape:
            self._declarations.append(ops.Declare(cell := Cell(elem, name), zero(elem)))
            return cell
        buffer = Buffer(name, elem, shape, Role.LOCAL, span)
        self._declarations += ops.Allocate(buffer), ops.Clear(buffer)
        self._adjoints.freeze(buffer)
        return buffer

    def _term_of(
        self, holder: Buffer | Cell, axes: list[Value], index: Index, span: Span
    ) -> AdjointTerm:
        if isinstance(holder, Cell):
            return AdjointTerm(index, self._builder.get(holder), span)
        return AdjointTerm.reading(holder, axes, index, span)

    # Writing the loops

    def _around(self, body: Block, nest: _Nest | None) -> Iterator[Op]:
        boundary = self._boundary
        if boundary.kind == "sequential":
            yield from body
        elif boundary.kind == "branch":
            yield ops.If(boundary.guard, body, span=boundary.span)
        elif nest is None:
            yield self._loop(tuple(boundary.axes), body, boundary.construct)
        else:
            inner = tuple(axis for axis in boundary.axes if axis not in nest.outer)
            if nest.is_serial:
                for axis in reversed(inner):
                    count = self._builder.index(boundary.axes[axis])
                    body = (ops.For(axis, count, body, span=boundary.span),)
            else:
                body = (self._loop(inner, body, None),)
            for cell, buffer, at in self._passes[nest].totals:
                read = ops.Get(Value(cell.elem), cell)
                store = ops.Store(buffer, at, read.result, Access(boundary.span))
                body = ops.Declare(cell, zero(cell.elem)), *body, read, store
            is_group = boundary.outside.scope == "device" and boundary.construct
            construct: ops.Construct | None = "parallel" if is_group else boundary.construct
            yield from (self._loop(nest.outer, body, construct),) if nest.outer else body

    def _loop(self, axes: tuple[Value, ...], body: Block, construct: ops.Construct | None) -> Op:
        boundary = self._boundary
        extents = tuple(boundary.axes[axis] for axis in axes)
        return ops.Forall(axes, extents, body, boundary.span, construct, label=boundary.label)
