"""What a row does with its keys: its *sinks*, and how one can do without an earlier one's result.

Under `@fast`, a sum of terms in proportion to `exp(x - m)` need not wait for `m`. It is taken about
the greatest `x` so far, its *peak*, and is scaled whenever that grows, and at last to `m`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from klc.compiler.passes.calls import is_shifted_exponential
from klc.compiler.schedule.distribute.products.nests import Factor
from klc.compiler.schedule.loops import reductions
from klc.compiler.schedule.slices import are_alike, depends_on, slice_for
from klc.lang.analysis.effects import effects
from klc.lang.elements import Elem
from klc.lang.ir.ops import Accumulate, Block, Call, Check, Compute, Forall, Op, Opcode, Operator
from klc.lang.ir.traverse import contains, find
from klc.lang.ir.values import Cell, Value


@dataclass(frozen=True, eq=False)
class Peak:
    key: Value
    body: Block
    value: Value
    exponential: Call

    def is_of(self, key: Value, body: Block, value: Value) -> bool:
        return are_alike(self.body, slice_for(body, [value]), {self.key: key}, self.value, value)


@dataclass(frozen=True)
class Rescaling:
    """How one term is freed of the results that it would wait for."""

    peak: Peak
    exponential: Call
    """`exp(x - m)`."""
    subtrahend: Value
    """That `m`."""
    factors: Mapping[Compute, Value]
    """Products and quotients by such results, which come last. Each has its other operand."""
    is_bare: bool
    """Nothing else is left, so the term is zero where `x` is minus infinity."""

    def slice_for(self, body: Block, term: Value) -> Block:
        """The code for `term`, without what only `x`, `m` and the factors need."""
        cut: dict[Op, Op] = {op: replace(op, args=(inner,)) for op, inner in self.factors.items()}
        cut[self.exponential] = replace(self.exponential, args=())
        kept = set(slice_for(tuple(cut.get(op, op) for op in body), [term]))
        return tuple(op for op in body if cut.get(op, op) in kept)


@dataclass(frozen=True, eq=False)
class Mixture:
    columns: Forall
    """The loop over its elements."""
    update: Accumulate
    weight: Value
    """Before any rounding, which is left to the product."""
    elem: Elem
    """What that multiplies it as."""
    shared: Factor


@dataclass(frozen=True, eq=False)
class Sink:
    loop: Forall
    """Over the keys."""
    body: Block
    """For a mixture, only what gives the weight."""
    mixture: Mixture | None = None
    rescalings: dict[tuple[Cell, ...], Rescaling] = field(default_factory=dict)
    """One for each of its reductions, or none."""

    @property
    def key(self) -> Value:
        return self.loop.indices[0]

    @property
    def reductions(self) -> dict[tuple[Cell, ...], Operator]:
        return reductions(self.loop)

    @property
    def terms(self) -> dict[tuple[Cell, ...], tuple[Value, ...]] | None:
        """What each key adds to each reduction, if that is all that it does."""
        if self.mixture:
            return {self.mixture.update.cells: (self.mixture.weight,)}
        updates = [op for op in find(self.body, Accumulate) if op.cells in self.reductions]
        rest = tuple(op for op in self.body if op not in updates)
        if len(updates) != len(self.reductions) or not effects(rest).is_pure:
            return None
        return {op.cells: op.values for op in updates}


def rescale(sink: Sink, is_late: Callable[[Value], bool], peaks: list[Peak]) -> None:
    """Gives `sink` its rescalings, if they free all of it. New peaks are added to `peaks`."""
    terms, found, known = sink.terms or {}, {}, list(peaks)
    for cells, operator in sink.reductions.items():
        if cells not in terms or operator.kind is not Opcode.ADD:
            return
        if (rescaling := _rescaling(sink, terms[cells][0], is_late, known)) is None:
            return
        found[cells] = rescaling
    if not contains(sink.body, Check):
        sink.rescalings.update(found)
        peaks[:] = known


def _rescaling(
    sink: Sink, term: Value, is_late: Callable[[Value], bool], peaks: list[Peak]
) -> Rescaling | None:
    calls = {op.result: op for op in sink.body if isinstance(op, Call)}
    factors, is_bare = {}, True

    def varies(value: Value) -> bool:
        return depends_on(sink.body, [value], sink.key)

    while term not in calls:
        op = term.definition
        if not (op and op.fast and op.opcode in (Opcode.CAST, Opcode.MUL, Opcode.DIV)):
            return None
        match [arg for arg in op.args if is_late(arg) and varies(arg)]:
            case [term] if op.opcode is Opcode.MUL or term is op.args[0]:
                others = [arg for arg in op.args if arg is not term]
            case _:
                return None
        if any(map(is_late, others)):
            factors[op] = term
        elif others:
            is_bare = False
    shift = calls[term].args[0].definition
    if not (shift and shift.fast and is_shifted_exponential(calls[term])):
        return None
    x, m = shift.args
    if is_late(x) or varies(m) or not is_late(m):
        return None
    peak = next((each for each in peaks if each.is_of(sink.key, sink.body, x)), None)
    if peak is None:
        peaks.append(peak := Peak(sink.key, slice_for(sink.body, [x]), x, calls[term]))
    return Rescaling(peak, calls[term], m, factors, is_bare)


def peak_found_by(sink: Sink, peaks: list[Peak]) -> Peak | None:
    """The one that is all that `sink` computes, if any."""
    operators, terms = [*sink.reductions.values()], [*(sink.terms or {}).values()]
    if [each.kind for each in operators] != [Opcode.MAX] or not terms or contains(sink.body, Check):
        return None
    return next((each for each in peaks if each.is_of(sink.key, sink.body, terms[0][0])), None)
