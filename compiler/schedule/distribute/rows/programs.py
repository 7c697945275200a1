"""Reads a parallel loop as rows, keys and sinks, and sorts the sinks into passes over the keys."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from klc.compiler.passes.corner_checks import check_at_corners
from klc.compiler.schedule.assumptions import Assumptions
from klc.compiler.schedule.distribute.products.nests import Factor, contractions_in, only_reads
from klc.compiler.schedule.distribute.products.rounding import before_rounding
from klc.compiler.schedule.distribute.rows.scores import (
    KeyedRow,
    NotRowsError,
    Score,
    is_key_loop,
    require,
    sides_of,
    without_key_tiles,
)
from klc.compiler.schedule.distribute.rows.sinks import Mixture, Peak, Sink, peak_found_by, rescale
from klc.compiler.schedule.loops import is_ordered, is_pinned, replace_loops
from klc.compiler.schedule.slices import Needs, checks_in, depends_on, inputs_of, slice_for
from klc.lang.analysis.effects import State, effects
from klc.lang.elements import Elem
from klc.lang.ir.facts import conjuncts
from klc.lang.ir.ops import (
    AccumulateAt,
    Allocate,
    Atomic,
    Block,
    Check,
    For,
    Forall,
    If,
    Load,
    Op,
    Opcode,
    Plane,
    Print,
    While,
)
from klc.lang.ir.poly import ONE, ZERO, Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import blocks, contains, defined_in, definitions, find, walk
from klc.lang.ir.values import Buffer, Cell, Dimension, Value


def row_programs(loop: Forall, assumptions: Assumptions) -> list[RowProgram]:
    """One for each axis that could be the rows, and last one whose blocks have a single row."""
    inner = [op for op in loop.body if isinstance(op, Forall) and len(op.indices) == 1]
    first = next(((op, each) for op in inner for each in contractions_in(op)), None)
    if first is None or not _may_be_reordered(loop):
        return []
    body = tuple(each for op in loop.body for each in _unguarded(op, assumptions))
    loop = replace(loop, body=replace_loops(body, _checked_first))
    loop = replace(loop, indices=(*loop.indices, Value(Elem.I64)), extents=(*loop.extents, ONE))
    programs = []
    # The first product is either a score or a mixture.
    columns, contraction = first
    for keys in columns.extents + contraction.loop.extents:
        with suppress(NotRowsError):
            keyed = without_key_tiles(loop, keys)
            for axis in range(len(loop.indices)):
                with suppress(NotRowsError):
                    programs.append(RowProgram(keyed, axis))
        if programs:
            break
    return programs


def _checked_first(loop: Forall) -> Block:
    checks, unchecked = check_at_corners(loop)
    return *checks, unchecked


def _unguarded(op: Op, assumptions: Assumptions) -> Block:
    """The passes put a tensor with checks under a test that its user's loop is not empty."""
    if not (isinstance(op, If) and contains(op.then, Forall)):
        return (op,)
    for part, truth in conjuncts(op.condition, True):
        test = part.definition
        if not (truth and test and test.opcode is Opcode.LT and test.args[0].constant == 0):
            return (op,)
        if not isinstance(test.args[1], Dimension):
            return (op,)
        if assumptions.bound(-Poly.of(test.args[1]), [-1]) is None:
            return (op,)
    return op.then


def _may_be_reordered(loop: Forall) -> bool:
    """A row's other effects come after all its passes."""
    own = effects(loop.body)
    is_read_back = any(isinstance(each, Buffer) for each in own.reads & own.writes)
    is_fixed = any(is_pinned(op) or is_ordered(op) or op.simd for op in find((loop,), Forall))
    return not (is_read_back or is_fixed or contains(loop.body, Atomic, AccumulateAt, Plane, Print))


class RowProgram:
    def __init__(self, keyed: KeyedRow, axis: int) -> None:
        self.loop, self.keys, self.scores = keyed.loop, keyed.keys, keyed.scores
        self.body, self.axis, self.row = keyed.loop.body, axis, keyed.loop.indices[axis]
        self.tiles = [op.buffer for op in self.body if isinstance(op, Allocate)]
        self._owners: dict[Sink, Op] = {}
        """The operation of the body that each is, or is in."""
        for op in self.body:
            self._owners |= dict.fromkeys(self._sinks_in(op), op)
        self.sinks = list(self._owners)
        require(self.sinks and self.is_cheap(self.keys.values()))
        self.first = self._first_key()
        """Where the row's keys start, among those that the rows share."""
        self.checks = self._early_checks()
        """The operations with checks that can run before any pass."""
        self._require_order()
        self.peaks: list[Peak] = []
        for sink in self.sinks:
            rescale(sink, partial(self._is_late, sink), self.peaks)
        self.found_peaks = {s: peak for s in self.sinks if (peak := peak_found_by(s, self.peaks))}
        """The sinks that only find what is a peak anyway."""
        self.passes = self._passes()
        self.short_positions: set[Op] = set()

    # Questions about values

    def is_cheap(self, needs: Needs) -> bool:
        """Whether they can be worked out again wherever they are wanted."""
        return not contains(slice_for(self.body, needs), Forall, For, While, Allocate)

    def is_uniform(self, needs: Needs) -> bool:
        """Whether they are cheap, and the same for all rows."""
        needs = list(needs)
        return self.is_cheap(needs) and not depends_on(self.body, needs, self.row)

    def scores_of(self, block: Block) -> dict[Buffer, Score]:
        loaded = (op.buffer for op in find(block, Load))
        return {tensor: self.scores[tensor] for tensor in loaded if tensor in self.scores}

    def needs(self, sinks: Iterable[Sink]) -> list[Value | State]:
        """What their passes take from the row's body."""
        needs: list[Value | State] = [*self.keys.values(), *self.first.values()]
        for sink in sinks:
            code = self._code(sink)
            sides = [side for e in self.scores_of(code).values() for side in (e.own, e.shared)]
            sides += [sink.mixture.shared] if sink.mixture else []
            terms = (value for each in (sink.terms or {}).values() for value in each)
            needs += [*inputs_of(code), *terms, *(e.peak.value for e in sink.rescalings.values())]
            needs += (each for side in sides for each in (*inputs_of(side.body), side.value))
        return self.outer(needs)

    def outer(self, needs: Needs) -> list[Value | State]:
        """Those that the body itself defines, outside its loops."""
        own = {*self.tiles, *(v for op in self.body if not blocks(op) for v in definitions(op))}
        return [each for each in dict.fromkeys(needs) if each in own]

    @property
    def shared_sides(self) -> list[tuple[Value, Factor]]:
        """Each with its key."""
        mixed = [(sink.key, sink.mixture.shared) for sink in self.sinks if sink.mixture]
        return [*((each.key, each.shared) for each in self.scores.values()), *mixed]

    @property
    def widths(self) -> list[Poly]:
        """Of the mixtures."""
        return [sink.mixture.columns.extents[0] for sink in self.sinks if sink.mixture]

    @property
    def product_sides(self) -> list[Poly]:
        """The extents of its products, other than rows and keys."""
        return [*(score.depth for score in self.scores.values()), *self.widths]

    @property
    def has_own_keys(self) -> bool:
        """Whether the rows of a block differ in which keys they have."""
        return not self.is_uniform([*self.keys.values(), *self.first.values()])

    # Reading

    def _sinks_in(self, op: Op) -> Iterator[Sink]:
        mixtures = []
        if isinstance(op, Forall) and len(op.indices) == 1:
            mixtures = [each for each in contractions_in(op) if each.loop.extents == (self.keys,)]
        for each in mixtures:
            assert isinstance(op, Forall)
            sides = sides_of(op, each)
            if sides is None or not self.is_uniform(op.extents[0].values()):
                raise NotRowsError
            own, shared = sides
            weight = before_rounding(own.value)
            mixture = Mixture(op, each.update, weight, own.value.elem, shared)
            yield Sink(each.loop, own.body, mixture)
        if mixtures and isinstance(op, Forall):
            inner = {each.loop for each in mixtures}
            require(not self.scores_of(tuple(each for each in op.body if each not in inner)))
        elif isinstance(op, Forall) and is_key_loop(op, self.keys):
            yield Sink(op, op.body)
        else:
            require(not self.scores_of((op,)))

    def _first_key(self) -> Poly:
        """What makes the keys' side of every product the same for all rows."""
        first, local = ZERO, defined_in(self.body)
        local -= {*self.outer(local)}
        for key, side in self.shared_sides:
            inner = local | defined_in(side.body)
            for subscript in (each for load in find(side.body, Load) for each in load.index):
                start = subscript.at({key: ZERO, side.depth_index: ZERO})
                is_start = subscript.slope(key) == 1 and inner.isdisjoint(start.values())
                if is_start and not self.is_uniform(start.values()):
                    first = start
        require(self.is_cheap(first.values()))
        for key, side in self.shared_sides:
            shifted = self.shifted(key, side, first)
            require(self.is_uniform([*inputs_of(shifted.body), shifted.value]))
            require(not self.scores_of(side.body))
        for score in self.scores.values():
            require(self.is_uniform(score.depth.values()))
        require(self.shared_sides)
        require(all(self.is_uniform(n.values()) for tile in self.tiles for n in tile.shape))
        return first

    def shifted(self, key: Value, side: Factor, first: Poly) -> Factor:
        """`side` with `key` counted from where the shared keys start, and not from `first`."""
        copier = Rewriter()
        copier.bind([key], [Poly.of(key) - first])
        value = copier.evaluate(side.body, side.value)
        body = tuple(copier.builder.ops)
        return Factor(slice_for(body, [value], checks_in(body)), value, side.depth_index)

    def _early_checks(self) -> list[Op]:
        checks = [op for op in checks_in(self.body) if not isinstance(op, Forall)]
        early = [op for op in checks if self.is_cheap(inputs_of((op,)))]
        early = [op for op in early if only_reads(slice_for(self.body, [], [op]))]
        before_last = self.body[: self.body.index(self._owners[self.sinks[-1]])]
        require(all(op in early for op in checks if op in before_last))
        return early

    def _require_order(self) -> None:
        """Nothing that a pass reads changes after it, and nothing else writes what it does."""
        outside = effects(self.body).writes
        for sink, owner in self._owners.items():
            at, own, needs = self.body.index(owner), effects(sink.body), self.needs([sink])
            cells = {cell for each in sink.reductions for cell in each}
            others = effects(self.body[:at] + self.body[at + 1 :]).writes
            require(effects(self.body[at:]).writes.isdisjoint(needs))
            require(all(isinstance(each, Buffer) or each in cells for each in own.reads))
            require(own.writes - cells <= outside - others)
            require(not any(isinstance(each, Cell) for each in own.writes - cells))
            context = slice_for(self.body, needs)
            require(outside.isdisjoint(effects(self._without_sinks(context)).writes))
        if self.has_own_keys:
            # A block reads keys that a given row does not have.
            ops = [op for _, side in self.shared_sides for op in walk(side.body)]
            require(not any(isinstance(op, Check) or _is_unchecked(op) for op in ops))

    def _without_sinks(self, block: Block) -> Block:
        return tuple(op for op in block if not any(op is sink.loop for sink in self.sinks))

    def _code(self, sink: Sink) -> Block:
        """What a pass runs for `sink`."""
        if not (sink.rescalings and sink.terms):
            return sink.body
        return tuple(
            op
            for cells, each in sink.rescalings.items()
            for op in each.peak.body + each.slice_for(sink.body, sink.terms[cells][0])
            if op is not each.exponential and op not in each.factors
        )

    def _is_late(self, sink: Sink, value: Value) -> bool:
        """Whether a value in `sink` comes from the result of another."""
        code = slice_for(sink.body, [value])
        sides = (op for score in self.scores_of(code).values() for op in score.own.body)
        return bool(self._sinks_behind([value, *inputs_of((*code, *sides))]))

    def _sinks_behind(self, needs: Needs) -> list[Sink]:
        context = slice_for(self.body, needs)
        return [sink for sink, owner in self._owners.items() if owner in context]

    def _passes(self) -> list[list[Sink]]:
        levels: dict[Sink, int] = {}
        for sink in self.sinks:
            earlier = self._sinks_behind(self.needs([sink]))
            levels[sink] = max((levels[each] + 1 for each in earlier), default=0)
        return [[s for s in levels if levels[s] == n] for n in range(max(levels.values()) + 1)]


def _is_unchecked(op: Op) -> bool:
    return isinstance(op, Load) and op.access.unchecked
