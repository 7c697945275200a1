"""Turns formulas and checks into instructions for the binder."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from klc.compiler.abi.binder import GREATEST_WORD, LEAST_WORD, BinderOp, Instruction, table
from klc.lang.elements import Number
from klc.lang.formula import OPERATORS, Formula, Quantity

_INTEGER_OPS = {
    "+": BinderOp.ADD,
    "-": BinderOp.SUBTRACT,
    "*": BinderOp.MULTIPLY,
    "//": BinderOp.FLOOR_DIVIDE,
    "%": BinderOp.REMAINDER,
    "min": BinderOp.MIN,
    "max": BinderOp.MAX,
    "<": BinderOp.LESS,
    "<=": BinderOp.AT_MOST,
    "==": BinderOp.EQUAL,
    "!=": BinderOp.UNEQUAL,
    "&": BinderOp.BIT_AND,
    "and": BinderOp.BIT_AND,
    "or": BinderOp.BIT_OR,
}
_REAL_OPS = {
    "+": BinderOp.REAL_ADD,
    "-": BinderOp.REAL_SUBTRACT,
    "*": BinderOp.REAL_MULTIPLY,
    "min": BinderOp.REAL_MIN,
    "max": BinderOp.REAL_MAX,
    "<": BinderOp.REAL_LESS,
    "<=": BinderOp.REAL_AT_MOST,
    "==": BinderOp.REAL_EQUAL,
    "!=": BinderOp.REAL_UNEQUAL,
}
_COMPARISONS = ("<", "<=", "==", "!=")
_RIGHT_IDENTITIES = {"+": 0, "-": 0, "*": 1, "//": 1}


class NotNativeError(Exception):
    """A formula needs arithmetic that the binder lacks. The text says what."""


@dataclass(frozen=True)
class FrameWord(Quantity):
    """The word of the frame at `index`."""

    index: int
    is_real: bool = False


BinderValue = FrameWord | Number


ContractRule = Literal[
    "alignment",
    "batch length",
    "batch rank",
    "broadcast",
    "distinctness",
    "extent",
    "generic",
    "guard",
    "overflow",
    "overlap",
    "rank",
    "requirement",
    "solution",
    "stretching",
]


class Refusal(NamedTuple):
    """Why an instruction may refuse a call. Each kind of caller words it in its own way."""

    rule: ContractRule
    subjects: tuple[Any, ...] = ()


def real_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


def _is_real(value: BinderValue) -> bool:
    if isinstance(value, FrameWord):
        return value.is_real
    return isinstance(value, float) or not LEAST_WORD <= value <= GREATEST_WORD


def _operand(value: BinderValue) -> tuple[int, int]:
    if isinstance(value, FrameWord):
        return value.index, 0
    return 0, real_bits(value) if _is_real(value) else int(value)


class Assembler:
    """One program. Its temporaries take the words of the frame from `frame_size` on."""

    def __init__(self, frame_size: int, values: Mapping[Any, BinderValue]) -> None:
        self.frame_size = frame_size
        self.values = dict(values)
        """Of the variables that formulas may name."""
        self.refusal = Refusal("guard")
        """The reason for the instructions that come next."""
        self.refusals: list[Refusal] = []
        self._instructions: list[Instruction] = []
        self._computed: dict[tuple[object, ...], FrameWord] = {}
        self._producers: dict[FrameWord, int] = {}
        """The latest instruction whose value is this word's."""

    def program(self) -> bytes:
        return table(self._instructions)

    def reserve(self, count: int = 1) -> int:
        """The index of `count` unused words."""
        self.frame_size += count
        return self.frame_size - count

    def emit(
        self,
        op: BinderOp,
        left: BinderValue,
        right: BinderValue = 0,
        extra: int = 0,
        *,
        target: int | None = None,
        is_real: bool = False,
    ) -> FrameWord:
        result = FrameWord(self.reserve() if target is None else target, is_real)
        self._producers[result] = len(self._instructions)
        self._instructions.append(
            Instruction(
                op,
                result.index,
                *_operand(left),
                *_operand(right),
                extra,
                LEAST_WORD,
                GREATEST_WORD,
            )
        )
        self.refusals.append(self.refusal)
        return result

    def bound(self, value: BinderValue, low: int = LEAST_WORD, high: int = GREATEST_WORD) -> None:
        """Refuses calls in which the integer `value` is below `low` or above `high`."""
        if not isinstance(value, FrameWord) and low <= value <= high:
            return
        if low > GREATEST_WORD or high < LEAST_WORD or not isinstance(value, FrameWord):
            value, low, high = FrameWord(0), 1, 1
        if value not in self._producers or self.refusals[self._producers[value]] != self.refusal:
            self._producers[value] = self._producers[self.emit(BinderOp.COPY, value)]
        checker = self._instructions[self._producers[value]]
        checker.low, checker.high = max(checker.low, low), min(checker.high, high)

    def check(self, condition: Formula) -> None:
        """Refuses calls in which `condition` is false."""
        if not isinstance(condition, tuple) or condition[0] not in ("<", "<=", "=="):
            return self.bound(self._truth(self.evaluate(condition)), 1, 1)
        operator, left, right = condition[0], *map(self.evaluate, condition[1:])
        gap = int(operator == "<")
        if isinstance(right, int) and not _is_real(left):
            return self.bound(left, right if operator == "==" else LEAST_WORD, right - gap)
        if isinstance(left, int) and not _is_real(right):
            return self.bound(right, left + gap, left if operator == "==" else GREATEST_WORD)
        return self.bound(self._apply(operator, left, right), 1, 1)

    def integer(self, formula: Formula) -> BinderValue:
        value = self.evaluate(formula)
        if isinstance(value, float) or (isinstance(value, FrameWord) and value.is_real):
            raise NotNativeError("an extent that is a float")
        return value

    def evaluate(self, formula: Formula) -> BinderValue:
        """A number where the value is the same in every call, or else the word that holds it."""
        if isinstance(formula, tuple):
            return self._apply(formula[0], self.evaluate(formula[1]), self.evaluate(formula[2]))
        if isinstance(formula, FrameWord) or not isinstance(formula, str | Quantity):
            return formula
        value: BinderValue = self.values[formula]
        return value

    def _apply(self, operator: str, left: BinderValue, right: BinderValue) -> BinderValue:
        if not isinstance(left, FrameWord):
            if not isinstance(right, FrameWord):
                return OPERATORS[operator](left, right)
            if operator in ("+", "*", "and", "or"):
                left, right = right, left
        if operator in ("and", "or"):
            if not isinstance(right, FrameWord):
                return self._truth(left) if bool(right) == (operator == "and") else bool(right)
            return self._once(_INTEGER_OPS[operator], self._truth(left), self._truth(right))
        if _is_real(left) or _is_real(right):
            return self._apply_to_reals(operator, left, right)
        if isinstance(right, int):
            if right == _RIGHT_IDENTITIES.get(operator):
                return left
            if operator == "%" and right > 0 and right.bit_count() == 1:
                return self._once(BinderOp.BIT_AND, left, right - 1)
        return self._once(_INTEGER_OPS[operator], left, right)

    def _apply_to_reals(self, operator: str, left: BinderValue, right: BinderValue) -> BinderValue:
        if operator not in _REAL_OPS:
            raise NotNativeError(f"`{operator}` on floats")
        is_test, sides = operator in _COMPARISONS, (left, right)
        if is_test and any(isinstance(side, int) and _is_real(side) for side in sides):
            # An integer beyond 64 bits compares alike with every integer within them.
            small: list[Any] = [
                0 if isinstance(s, FrameWord) and not s.is_real else s for s in sides
            ]
            if not any(isinstance(side, FrameWord) for side in small):
                return bool(OPERATORS[operator](*small))
        return self._once(_REAL_OPS[operator], *map(self._real, sides), is_real=not is_test)

    def _real(self, value: BinderValue) -> BinderValue:
        if isinstance(value, FrameWord):
            return value if value.is_real else self._once(BinderOp.TO_REAL, value, 0, is_real=True)
        try:
            return real_bits(float(value))
        except OverflowError:
            raise NotNativeError("an integer beyond every float") from None

    def _truth(self, value: BinderValue) -> BinderValue:
        return self._apply("!=", value, 0)

    def _once(
        self, op: BinderOp, left: BinderValue, right: BinderValue, *, is_real: bool = False
    ) -> FrameWord:
        key = op, left, right
        if key not in self._computed:
            self._computed[key] = self.emit(op, left, right, is_real=is_real)
        return self._computed[key]
