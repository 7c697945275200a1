"""Gives borders that are written out by hand the form of `padded` and `clamped`.

The scheduler runs whole vectors without any `IN_RANGE` test that holds at both their ends. So
`j > 0` becomes such a test, and `min(j + 1, N - 1)` becomes a choice by one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from klc.lang.analysis.places import axes
from klc.lang.elements import Elem
from klc.lang.ir.facts import conjuncts
from klc.lang.ir.folding import holds
from klc.lang.ir.ops import (
    COMPARISONS,
    Block,
    Compute,
    Forall,
    If,
    KernelIR,
    Load,
    Op,
    Opcode,
    Store,
)
from klc.lang.ir.poly import Poly
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import contains, defined_in, find, walk
from klc.lang.ir.values import Value

_WIDEST_BORDER = 32
_CHOICES = Opcode.MIN, Opcode.MAX, Opcode.ABS, Opcode.SELECT
_ORDERS = COMPARISONS - {Opcode.IN_RANGE}

_Range = tuple[Poly, Poly]
"""A subscript, and the extent of its axis."""


def open_interiors(kernel: KernelIR) -> KernelIR:
    opener = _InteriorOpener()
    for loop in find(kernel.body, Forall):
        opener.survey(loop)
    return opener.kernel(kernel) if opener.tests or any(opener.ranges.values()) else kernel


class _InteriorOpener(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.tests: dict[Op, tuple[Value, Poly]] = {}
        """For each comparison that may mark a border, an index and its extent."""
        self.ranges: dict[Op, list[_Range]] = defaultdict(list)
        """What each clamp may be away from the border, and what each branch may guard."""

    def survey(self, loop: Forall) -> None:
        """Notes what depends on one index of `loop`, and otherwise only on taps."""
        taps = {index for op in walk(loop.body) for index in axes(op)}
        local = defined_in(loop.body)
        others = {*loop.indices, *local} - taps
        long = {i: n for i, n in axes(loop).items() if not _is_narrow(n.constant)}

        def index_of(poly: Poly) -> Value | None:
            match list(others.intersection(poly.values())):
                case [index] if index in long and poly.slope(index) is not None:
                    return index
            return None

        def ranges_of(block: Block) -> Iterator[_Range]:
            for op in (each for each in block if isinstance(each, Load | Store)):
                pairs = zip(op.index, op.buffer.shape, strict=True)
                yield from ((at, n) for at, n in pairs if local.isdisjoint(n.values()))

        for op in walk(loop.body):
            if isinstance(op, Compute) and _is_an_order(op.result):
                if index := index_of(Poly.of(op.args[1]) - Poly.of(op.args[0])):
                    self.tests.setdefault(op, (index, long[index]))
            elif isinstance(op, Load):
                for at, extent in ranges_of((op,)):
                    if clamp := _clamp_of(at):
                        options = filter(index_of, map(Poly.of, _options(clamp.result)))
                        self.ranges[clamp] += [(o, extent) for o in options if _is_near(o, extent)]
            elif isinstance(op, If) and _may_guard(op, loop):
                self.ranges[op] += [each for each in ranges_of(op.then) if index_of(each[0])]

    def visit(self, op: Op) -> None:
        if isinstance(op, If) and op in self.ranges:
            op = replace(op, condition=self._guarding(op))
        self.copy(op)
        if isinstance(op, Compute) and (value := self.mapped(op.result)).definition:
            if op in self.tests:
                value = self._range_test(op, *self.mapped(self.tests[op])) or value
            for at, extent in map(self.mapped, self.ranges.get(op, [])):
                if chosen := self._chosen(value, at, extent):
                    value = chosen
                    break
            self.replacements[op.result] = value

    def _guarding(self, branch: If) -> Value:
        """Its condition, with a range test for the comparisons that keep a subscript in range."""
        builder, condition = self.builder, self.mapped(branch.condition)
        for at, extent in map(self.mapped, dict.fromkeys(self.ranges[branch])):
            test = builder.relate(Opcode.IN_RANGE, at, extent)
            parts = [
                part if truth else builder.compute(Opcode.NOT, part)
                for part, truth in conjuncts(condition, True)
            ]
            # These two make that test even where `at` may wrap, which the prover cannot see.
            ends = {builder.relate(Opcode.LE, 0, at), builder.relate(Opcode.LT, at, extent)}
            implied = [part for part in parts if part in ends or self._implies(test, part)]
            is_equal = ends.issubset(parts) or self._implies(condition, test)
            if is_equal and any(map(_is_an_order, implied)):
                condition = builder.all_of(*(part for part in parts if part not in implied), test)
        return condition

    def _implies(self, premise: Value, conclusion: Value) -> bool:
        with self.builder.block():
            self.builder.learn(premise, True)
            return holds(conclusion, self.builder.facts)

    def _chosen(self, subscript: Value, near: Poly, extent: Poly) -> Value | None:
        builder = self.builder
        is_inside = builder.relate(Opcode.IN_RANGE, near, extent)
        with builder.block():
            builder.learn(is_inside, True)
            is_near = Poly.of(self._computed_again(subscript, {})) == near
        return builder.select(is_inside, builder.index(near), subscript) if is_near else None

    def _computed_again(self, value: Value, done: dict[Value, Value]) -> Value:
        op = value.definition
        if op is None or op.opcode not in (*_CHOICES, *COMPARISONS, Opcode.NOT):
            return value
        if value not in done:
            opcode, args = op.opcode, [self._computed_again(arg, done) for arg in op.args]
            if opcode is Opcode.ABS:
                opcode, args = Opcode.MAX, [*args, self.builder.compute(Opcode.NEG, *args)]
            done[value] = self.builder.compute(opcode, *args)
        return done[value]

    def _range_test(self, op: Compute, index: Value, extent: Poly) -> Value | None:
        left, right = map(Poly.of, self.mapped(op.args))
        if not all(self.builder.facts.cannot_wrap(side) for side in (left, right)):
            return None
        gap = right - left
        if gap.slope(index) not in (1, -1):
            return None
        if op.opcode in (Opcode.LT, Opcode.LE):
            return self._is_nonnegative(gap - int(op.opcode is Opcode.LT), index, extent)
        for side in gap, -gap:
            if self.builder.facts.nonnegative(side):
                differs = self._is_nonnegative(side - 1, index, extent)
                return self._negated(differs) if op.opcode is Opcode.EQ else differs
        return None

    def _is_nonnegative(self, poly: Poly, index: Value, extent: Poly) -> Value | None:
        if test := self._leaves_border(poly, index, extent):
            return test
        return self._negated(self._leaves_border(-poly - 1, index, extent))

    def _leaves_border(self, poly: Poly, index: Value, extent: Poly) -> Value | None:
        """`poly >= 0`, if that fails only near an end of the axis."""
        position, is_rising = Poly.of(index), poly.slope(index) == 1
        distance = position if is_rising else extent - 1 - position
        least, greatest = self.builder.facts.interval(poly - distance)
        if not (_is_narrow(least) and _is_narrow(greatest)):
            return None
        room = extent + max(greatest, 0)
        return self.builder.relate(Opcode.IN_RANGE, poly if is_rising else room - 1 - poly, room)

    def _negated(self, test: Value | None) -> Value | None:
        return test and self.builder.compute(Opcode.NOT, test)


def _is_narrow(count: int | None) -> bool:
    return count is not None and abs(count) <= _WIDEST_BORDER


def _may_guard(branch: If, loop: Forall) -> bool:
    """A choice between two sources, as `concat` makes, has no side that lanes usually take."""
    return loop.construct != "parallel" and not contains(branch.otherwise, Load)


def _is_near(subscript: Poly, extent: Poly) -> bool:
    """False of one that has gone round to the other end, as `i - 1 + N` has."""
    return not any(map(subscript.mentions, extent.values()))


def _is_an_order(value: Value) -> bool:
    op = value.definition
    return op is not None and op.opcode in _ORDERS and op.args[0].elem is Elem.I64


def _clamp_of(subscript: Poly) -> Compute | None:
    """The choice that gives it, unless that is by a range test already."""
    match subscript.atom:
        case Value(definition=Compute() as op) if op.opcode in _CHOICES:
            test = op.args[0].definition
            return None if test and test.opcode is Opcode.IN_RANGE else op
    return None


def _options(value: Value, depth: int = 3) -> Iterator[Value]:
    op = value.definition
    if depth and op and op.opcode in _CHOICES:
        for arg in op.args[op.opcode is Opcode.SELECT :]:
            yield from _options(arg, depth - 1)
    else:
        yield value
