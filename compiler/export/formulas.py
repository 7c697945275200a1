"""Evaluates `klc.lang.formula` in native code, noting any result that 64 bits cannot hold."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from klc.compiler.export.function import ExportError
from klc.compiler.native.words import (
    Operand,
    Variable,
    Word,
    choose,
    flag,
    greatest,
    instruction,
    intrinsic,
    least,
    word,
)
from klc.lang.elements import Number
from klc.lang.formula import Formula, Quantity


class Real(NamedTuple):
    """The name of a `double` in the IR."""

    name: str


Value = Word | Real

_CHECKED = {"+": "sadd", "-": "ssub", "*": "smul"}
_REAL_ARITHMETIC = {"+": "fadd", "-": "fsub", "*": "fmul"}
_REAL_COMPARISONS = {"<": "olt", "<=": "ole", "==": "oeq", "!=": "une"}


def constant(number: Number) -> Value:
    if isinstance(number, float) or not -(2**63) <= number < 2**63:
        return Real("0x" + struct.pack(">d", number).hex())
    return word(number)


def _real(value: Value) -> str:
    return value.name if isinstance(value, Real) else instruction("sitofp i64 {} to double", value)


class Calculator:
    """`overflowed` becomes 1 once any of its results is wrong."""

    def __init__(self) -> None:
        self.overflowed = Variable(0)

    def integer(self, formula: Formula, values: Mapping[Any, Value]) -> Word:
        """The value of an extent, or the truth of a condition."""
        value = self._evaluate(formula, values)
        assert isinstance(value, Word), formula
        return value

    def _evaluate(self, formula: Formula, values: Mapping[Any, Value]) -> Value:
        if isinstance(formula, str | Quantity):
            return values[formula]
        if not isinstance(formula, tuple):
            return constant(formula)
        operator = formula[0]
        left, right = (self._evaluate(side, values) for side in formula[1:])
        if isinstance(left, Word) and isinstance(right, Word):
            return self.apply(operator, left, right)
        return _apply_to_reals(operator, _real(left), _real(right))

    def apply(self, operator: str, left: Word, right: Operand) -> Word:
        match operator:
            case "+" | "-" | "*":
                name = f"{_CHECKED[operator]}.with.overflow.i64"
                pair = intrinsic(name, "{i64, i1}", ("i64", left), ("i64", right))
                value, wrapped = (
                    instruction("extractvalue {{i64, i1}} {}, {}", pair, k) for k in (0, 1)
                )
                self.overflowed.set(self.overflowed | flag(wrapped))
                return Word(value)
            case "//" | "%":
                return self._divide(left, word(right))[operator == "%"]
            case "min":
                return least(left, right)
            case "max":
                return greatest(left, right)
            case "<":
                return left < right
            case "<=":
                return left <= right
            case "==":
                return left == right
            case "!=":
                return left != right
            case "and":
                return (left != 0) & (word(right) != 0)
            case "or":
                return (left | right) != 0
            case "&":
                return left & right
        raise ValueError(f"unknown operator {operator}")

    def _divide(self, left: Word, right: Word) -> tuple[Word, Word]:
        """Floors, and gives zeros for a divisor of 0."""
        traps = (left == -(2**63)) & (right == -1)
        self.overflowed.set(self.overflowed | traps)
        divisor = choose((right == 0) | traps, 1, right)
        quotient = Word(instruction("sdiv i64 {}, {}", left, divisor))
        remainder = left - quotient * divisor
        is_above = (remainder != 0) & ((remainder ^ divisor) < 0)
        return choose(right, quotient - is_above, 0), remainder + is_above * divisor


def _apply_to_reals(operator: str, left: str, right: str) -> Value:
    if operator in _REAL_ARITHMETIC:
        return Real(instruction("{} double {}, {}", _REAL_ARITHMETIC[operator], left, right))
    if operator in _REAL_COMPARISONS:
        return flag(instruction("fcmp {} double {}, {}", _REAL_COMPARISONS[operator], left, right))
    if operator in ("min", "max"):
        takes_right = instruction(
            "fcmp {} double {}, {}", "olt" if operator == "min" else "ogt", right, left
        )
        return Real(instruction("select i1 {}, double {}, double {}", takes_right, right, left))
    raise ExportError(f"a C function cannot check `{operator}` on floats in `requires`")
