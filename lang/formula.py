"""Arithmetic over named numbers, kept as plain data.

Extents, `requires` conditions and the guards of compiled code are all formulas, so a call can
be checked, from Python or from C, without the parser or the compiler.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from klc.lang.elements import Number


class Quantity:
    """A variable that the source has no name for, such as a stride."""


Formula: TypeAlias = "Number | str | Quantity | tuple[str, Formula, Formula]"
"""A number, a variable, or `(operator, left, right)`. `not c` is `("==", c, False)`."""

OPERATORS: dict[str, Callable[[Any, Any], Number]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
    "&": operator.and_,
}


def evaluate(formula: Formula, values: Mapping[Any, Number]) -> Number:
    """The exact value, with no wrapping."""
    if isinstance(formula, str | Quantity):
        return values[formula]
    if isinstance(formula, bool | int | float):
        return formula
    symbol, left, right = formula
    return OPERATORS[symbol](evaluate(left, values), evaluate(right, values))


def variables_in(formula: Formula) -> set[str | Quantity]:
    if isinstance(formula, tuple):
        return variables_in(formula[1]) | variables_in(formula[2])
    return {formula} if isinstance(formula, str | Quantity) else set()


def names_in(formula: Formula) -> set[str]:
    return {variable for variable in variables_in(formula) if isinstance(variable, str)}


def linear_form(formula: Formula, name: str) -> tuple[Formula, Formula] | None:
    """`(slope, offset)`, if the formula is `slope * name + offset` with `name` in neither."""
    if name not in names_in(formula):
        return 0, formula
    if not isinstance(formula, tuple):
        return 1, 0
    symbol, left, right = formula
    if symbol == "*" and name in names_in(right):
        left, right = right, left
    first, second = linear_form(left, name), linear_form(right, name)
    if first and second and symbol in ("+", "-"):
        return _folded(symbol, first[0], second[0]), _folded(symbol, first[1], second[1])
    if first and symbol == "*" and name not in names_in(right):
        return _folded("*", first[0], right), _folded("*", first[1], right)
    return None


def _folded(symbol: str, left: Formula, right: Formula) -> Formula:
    formula = symbol, left, right
    return formula if variables_in(formula) else evaluate(formula, {})
