"""A failed check as data, so that it can be carried to the use that needs it, and reported there.

A *record* is a tuple of scalars: the number of the check that failed, or 0, and then the numbers
that its message shows. It can be held in cells, stored beside a tensor, and reduced over a loop.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.folding import holds
from klc.lang.ir.ops import Check, Opcode, Operator, QualifiedName
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import TRUE, Dimension, Value, constant
from klc.lang.source import Span

FaultRecord = tuple[Value, ...]

NO_FAULT = constant(Elem.I32, 0)
_NO_DETAIL = constant(Elem.I64, 0)


@dataclass(frozen=True)
class _Message:
    """What one check says when it fails."""

    template: str
    values: tuple[Poly | None, ...]
    """None for each that is in the record. The others are known everywhere, as shapes are."""
    span: Span


@dataclass(frozen=True, eq=False)
class Cause:
    """A record, which has a meaning only where its check or checks did not pass."""

    record: FaultRecord
    numbers: frozenset[int]
    """Of the checks that it may name."""


PendingFaults = Mapping[Cause, Value]
"""Failures that are not reported yet, oldest first, each with the condition that it is absent."""


def blank_record(width: int) -> FaultRecord:
    return (NO_FAULT, *[_NO_DETAIL] * (width - 1))


def has_no_fault(builder: Builder, record: FaultRecord) -> Value:
    return builder.compute(Opcode.EQ, record[0], NO_FAULT)


def earlier_of(builder: Builder, first: FaultRecord, second: FaultRecord) -> FaultRecord:
    """`first` if it has a fault, or else `second`."""
    is_blank = has_no_fault(builder, first)
    return tuple(builder.select(is_blank, b, a) for a, b in zip(first, second, strict=True))


@cache
def any_fault(width: int) -> Operator:
    """The reduction of records. It may commute, since any of several failures may be reported."""
    builder, blank = Builder(), blank_record(width)
    left, right = (tuple(Value(each.elem) for each in blank) for _ in range(2))
    results = earlier_of(builder, left, right)
    kind = QualifiedName(__name__, "fault")
    return Operator(kind, left, right, tuple(builder.ops), results, blank, commutative=True)


def summary(causes: Iterable[Cause]) -> tuple[int, frozenset[int]]:
    """The width of a record that can hold any of `causes`, and the checks that it may name."""
    width, numbers = 1, frozenset[int]()
    for cause in causes:
        width, numbers = max(width, len(cause.record)), numbers | cause.numbers
    return width, numbers


class FaultWriter:
    """Writes the code that makes, merges and reports faults, at a builder's current place."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._numbers: dict[_Message, int] = {}
        self._messages: dict[int, _Message] = {}

    def of_check(self, check: Check) -> PendingFaults:
        """The fault that stands for `check`."""
        known = tuple(map(_known_everywhere, check.values))
        message = _Message(check.message, known, check.span)
        number = self._numbers.setdefault(message, len(self._numbers) + 1)
        self._messages[number] = message
        details = (value for value, poly in zip(check.values, known, strict=True) if poly is None)
        cause = Cause((constant(Elem.I32, number), *details), frozenset({number}))
        return self.possible({cause: check.condition})

    def of_record(self, record: FaultRecord, numbers: frozenset[int]) -> PendingFaults:
        return {Cause(record, numbers): has_no_fault(self._builder, record)} if numbers else {}

    def possible(self, faults: PendingFaults) -> PendingFaults:
        """`faults`, less those that cannot have happened here."""
        builder = self._builder
        return {
            cause: absent
            for cause, absent in faults.items()
            if builder.decided(absent) is not TRUE and not holds(absent, builder.facts)
        }

    def where(self, condition: Value, truth: bool, faults: PendingFaults) -> PendingFaults:
        """`faults`, made to count only where `condition` equals `truth`."""
        builder = self._builder
        with builder.facts.scope():
            builder.facts.assume(condition, truth)
            faults = self.possible(faults)
        is_elsewhere = builder.compute(Opcode.NOT, condition) if truth else condition
        return {
            cause: builder.compute(Opcode.OR, is_elsewhere, absent)
            for cause, absent in faults.items()
        }

    def union(self, parts: Iterable[PendingFaults]) -> PendingFaults:
        merged: dict[Cause, Value] = {}
        for faults in parts:
            for cause, absent in faults.items():
                merged[cause] = self._builder.all_of(merged.get(cause, TRUE), absent)
        return merged

    def none_of(self, faults: PendingFaults) -> Value:
        return self._builder.all_of(*faults.values())

    def first_of(self, faults: PendingFaults) -> FaultRecord:
        """The record of the oldest that has happened; blank if none has."""
        first = blank = blank_record(summary(faults)[0])
        for cause, absent in reversed(list(faults.items())):
            record = cause.record + blank[len(cause.record) :]
            pairs = zip(first, record, strict=True)
            first = tuple(self._builder.select(absent, *pair) for pair in pairs)
        return first

    def report(self, faults: PendingFaults) -> None:
        """Fails as the original check would have, if any of `faults` has happened."""
        builder, faults = self._builder, self.possible(faults)
        if all(len(cause.numbers) == 1 for cause in faults):
            for cause, absent in faults.items():
                self._check(absent, min(cause.numbers), cause.record[1:])
            return

        def find_the_check() -> None:
            number, *details = self.first_of(faults)
            for each in sorted(summary(faults)[1]):
                is_another = builder.compute(Opcode.NE, number, constant(Elem.I32, each))
                self._check(is_another, each, details)

        builder.branch(self.none_of(faults), lambda: None, find_the_check, expected=True)
        for absent in faults.values():
            builder.learn(absent, True)

    def _check(self, condition: Value, number: int, details: Sequence[Value]) -> None:
        builder, message, rest = self._builder, self._messages[number], iter(details)
        values = (next(rest) if poly is None else builder.index(poly) for poly in message.values)
        builder.emit(Check(condition, message.template, tuple(values), message.span))


def _known_everywhere(value: Value) -> Poly | None:
    poly = Poly.of(value)
    return poly if all(isinstance(each, Dimension) for each in poly.values()) else None
