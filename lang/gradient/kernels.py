"""The gradient of a whole kernel, as another kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from klc.lang.analysis.effects import effects
from klc.lang.analysis.ownership import Ownership
from klc.lang.elements import wide
from klc.lang.gradient.activity import Activity
from klc.lang.gradient.finish import Finisher
from klc.lang.gradient.places import Surroundings
from klc.lang.gradient.prepare import Preparer
from klc.lang.gradient.refusals import (
    BY_HAND,
    not_differentiable,
    require_differentiable,
    require_ordered,
    require_repeatable,
)
from klc.lang.gradient.shifts import cancels
from klc.lang.gradient.slices import slice_of
from klc.lang.gradient.sweep import Sweep
from klc.lang.gradient.taken import surely_taken
from klc.lang.gradient.terms import AdjointTerm, gather, widened
from klc.lang.gradient.writing import allocate, as_index, copy_into, loops, zero
from klc.lang.ir import ops
from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Access, Block, Forall, Index, KernelIR, Op, Opcode
from klc.lang.ir.poly import ONE, ZERO
from klc.lang.ir.traverse import find, split_preamble, state, walk
from klc.lang.ir.values import Buffer, Role, Value

Argument = Buffer | Value


def gradient_of(forward: KernelIR, layout: ops.GradientLayout) -> KernelIR:
    """The gradient that `layout` describes. Raises `CompileError` if there is none."""
    seeded = [forward.results[at] for at in layout.seeds]
    wrt = [forward.parameters[at] for at in layout.gives]
    derived = _Derivation(forward, seeded, wrt).kernel()
    if not Ownership(derived.body).races:
        return derived
    # Where an iteration reads back its own writes, the reads of shared elements cannot be put off.
    touched = ((loop, effects((loop,))) for loop in find(forward.body, Forall) if loop.construct)
    serial = {
        loop
        for loop, own in touched
        if any(isinstance(each, Buffer) for each in own.reads & own.writes)
    }
    derived = _Derivation(forward, seeded, wrt, serial).kernel()
    for race in Ownership(derived.body).races:
        raise not_differentiable("the gradient of this would race", race.span, BY_HAND)
    return derived


class _Derivation:
    def __init__(
        self,
        forward: KernelIR,
        seeded: Sequence[Buffer],
        wrt: Sequence[Argument],
        serial: Container[Op] = (),
    ) -> None:
        self._forward, self._seeded, self._wrt, self._serial = forward, seeded, wrt, serial
        self._preamble, self._body = split_preamble(forward)
        self._inputs = [each for each in wrt if each.elem.is_float]
        self._outputs = [each for each in seeded if each.elem.is_float]
        self._parameters = {
            each: replace(each, role=Role.INPUT)
            if isinstance(each, Buffer) and not each.is_read_only
            else each
            for each in forward.parameters
        }

    def _builder(self) -> Builder:
        builder = Builder()
        for op in self._preamble:
            builder.adopt(op)
        return builder

    def kernel(self) -> KernelIR:
        span = self._forward.span
        seeds = {
            each: replace(each, name=f"d_{each.name}", role=Role.INPUT) for each in self._seeded
        }
        results = {each: self._result_for(each) for each in self._wrt}
        block, preparer = self._prepared()
        outputs = {preparer.mapped(each): seeds[each] for each in self._outputs}
        activity = Activity(block, self._inputs, outputs)
        require_differentiable(block, activity, span)

        builder = self._builder()
        sweep = Sweep(
            builder, activity, preparer.trips, Surroundings(), span, surely_taken(block, outputs)
        )

        def seed() -> None:
            for each in self._inputs:
                if isinstance(each, Buffer):
                    sweep.adjoints.homes[each] = builder.bookmark()
            for output, given in outputs.items():
                if output in activity:
                    sweep.adjoints.add_term(output, widened(builder, given, span))

        sweep.run(block, seed)
        direct = self._store(sweep, results)
        body = slice_of(tuple(builder.ops), [*results.values(), *direct], keeps_checks=True)
        require_repeatable(body)
        finisher = Finisher(self._builder(), direct)
        finisher.inline(op for op in body if op not in self._preamble)
        parameters = *seeds.values(), *self._parameters.values()
        return replace(
            self._forward,
            parameters=parameters,
            results=tuple(results.values()),
            body=tuple(finisher.builder.ops),
        )

    def _result_for(self, parameter: Argument) -> Buffer:
        name = f"d_{parameter.name}"
        if isinstance(parameter, Buffer):
            return replace(parameter, name=name, role=Role.RESULT)
        return Buffer(name, parameter.elem, (), Role.RESULT, self._forward.span)

    def _prepared(self) -> tuple[Block, Preparer]:
        """The forward body, with local buffers for whatever it writes."""
        forward, builder = self._forward, self._builder()
        activity = Activity(self._body, self._inputs, self._outputs)
        require_differentiable(self._body, activity, forward.span)
        require_ordered(self._body, activity)
        extremes = (
            op.cells[0]
            for op in find(self._body, ops.Accumulate)
            if op.operator.kind in (Opcode.MIN, Opcode.MAX) and op.cells[0] in activity
        )
        cancelled = {cell for cell in extremes if cancels(self._body, cell)}
        preparer = Preparer(builder, activity, forward.span, self._serial, cancelled)
        for own in (*forward.results, *self._parameters):
            if isinstance(own, Buffer) and not own.is_read_only:
                copy = allocate(builder, own.name, own.elem, own.shape, own.span)
                preparer.replacements[own] = copy
                if isinstance(given := self._parameters.get(own), Buffer):
                    copy_into(builder, copy, given, own.span)
        preparer.inline(self._body)
        return tuple(builder.ops[len(self._preamble) :]), preparer

    def _store(self, sweep: Sweep, results: Mapping[Argument, Buffer]) -> dict[Buffer, Buffer]:
        """Writes the results, one loop for each shape. Gives the temporaries that they replace."""
        builder, adjoints, span = sweep.replay.builder, sweep.adjoints, self._forward.span
        direct: dict[Buffer, Buffer] = {}
        by_shape: dict[Index, dict[Buffer, list[AdjointTerm]]] = defaultdict(dict)
        for parameter, result in results.items():
            if isinstance(parameter, Buffer):
                terms = adjoints.gathered_terms(parameter)
            else:
                terms = [
                    AdjointTerm((), adjoints.values.get(parameter) or zero(wide(result.elem)), span)
                ]
            if source := _whole_buffer(terms, result, tuple(builder.ops)):
                direct[source] = result
            else:
                by_shape[result.shape[:-1] if result.holds_parts else result.shape][result] = terms
        for shape, group in by_shape.items():
            with loops(builder, shape, span) as index:
                for result, terms in group.items():
                    # The parts of a complex number share most of their work.
                    for at in [(*index, ZERO), (*index, ONE)] if result.holds_parts else [index]:
                        total = gather(builder, terms, at, result.shape, wide(result.elem))
                        value = builder.cast(total, result.elem)
                        builder.emit(ops.Store(result, at, value, Access(span)))
        return direct


def _whole_buffer(terms: list[AdjointTerm], result: Buffer, body: Block) -> Buffer | None:
    """The temporary that `terms` would only copy to `result`, if `result` can take its place."""
    match terms:
        case [AdjointTerm(levels=[level]) as term] if term.index == as_index(level.axes):
            pass
        case _:
            return None
    match level.body:
        case [ops.Load(buffer=source) as load] if (
            load.result is term.value
            and load.index == term.index
            and source.shape == result.shape == tuple(level.axes.values())
            and source.role is Role.LOCAL
            and level.guard.constant
        ):
            uses = (op for op in walk(body) if source in state(op))
            is_only_stored = all(
                isinstance(op, ops.Allocate | ops.Clear | ops.Store) for op in uses
            )
            return source if is_only_stored or source.elem is result.elem else None
    return None
