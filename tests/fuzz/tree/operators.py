"""Operators for `reduce` and `scan` that a program defines. Each is exactly associative."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fuzz.elements import WORDS

_ORDERS = list(itertools.permutations(range(3)))
_PRODUCTS = np.array([[_ORDERS.index(tuple(p[k] for k in q)) for q in _ORDERS] for p in _ORDERS])
"""The multiplication table of the permutations of three things."""


class UserOperator(NamedTuple):
    definition: str
    combine: Callable
    """Takes and gives tuples of arrays."""
    identity: tuple
    elems: tuple[str, ...] = WORDS
    operands_below: int | None = None
    """If given, it is an operator only on the whole numbers from 0 up to this."""


def _by_table(name, lookup):
    """Reads a constant tensor, and does not commute."""
    definition = f"""
const {name.upper()}: u8[6, 6] = {_PRODUCTS.tolist()}
@associative(identity = 0)
fn {name}[T: int](a: T, b: T) -> T {{ return T({lookup.format(name.upper())}) }}"""

    def combine(a, b):
        return (_PRODUCTS[a[0], b[0]].astype(a[0].dtype),)

    return UserOperator(definition, combine, (0,), WORDS, len(_ORDERS))


def _by_key(key, least):
    """Keeps the operand at which a library function is greater.

    On small whole numbers the function's values lie so far apart that its last bits do not matter.
    """
    definition = f"""
@associative(identity = {least})
@commutative
fn by_{key}[T: f32 | f64](a: T, b: T) -> T {{ return b if {key}(b) > {key}(a) else a }}"""

    def combine(a, b):
        return (np.where(getattr(np, key)(b[0]) > getattr(np, key)(a[0]), b[0], a[0]),)

    return UserOperator(definition, combine, (least,), ("f32", "f64"), 4)


USER_OPERATORS = {
    "compose": UserOperator(
        """
@associative(identity = (1, 0))
fn compose[T: int](p: (T, T), q: (T, T)) -> (T, T) { return (p.0 * q.0, q.0 * p.1 + q.1) }""",
        lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]),
        (1, 0),
    ),
    "latest": UserOperator(
        """
@associative(identity = 0)
fn latest[T: int](a: T, b: T) -> T { return a if b == 0 else b }""",
        lambda a, b: (np.where(b[0] == 0, a[0], b[0]),),
        (0,),
    ),
    "by_table": _by_table("by_table", "{}[a % 6, b % 6]"),
    "by_clamped": _by_table("by_clamped", "clamped({})[a, b]"),
    "by_exp": _by_key("exp", -np.inf),
    "by_log1p": _by_key("log1p", -1),
    "by_sin": _by_key("sin", -2),
}
