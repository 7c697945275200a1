"""Arithmetic on extents. What polynomials lack is written as a value, and given as a polynomial."""

from __future__ import annotations

from collections.abc import Mapping

from klc.lang.ir.builder import Builder
from klc.lang.ir.ops import Index, Opcode
from klc.lang.ir.poly import ZERO, Poly, product
from klc.lang.ir.values import Value

MODEST_EXTENT = 1 << 20
"""A larger bound on an extent comes from its type, and says nothing of the program."""


def lesser(builder: Builder, left: Poly | int, right: Poly | int) -> Poly:
    return Poly.of(builder.relate(Opcode.MIN, left, right))


def greater(builder: Builder, left: Poly | int, right: Poly | int) -> Poly:
    return Poly.of(builder.relate(Opcode.MAX, left, right))


def low_part(builder: Builder, number: Poly, power_of_two: int) -> Poly:
    """`number % power_of_two`, as a single atom of known range."""
    return Poly.of(builder.relate(Opcode.AND, number, power_of_two - 1))


def high_part(builder: Builder, number: Poly, power_of_two: int) -> Poly:
    """`number // power_of_two`."""
    return Poly.of(builder.relate(Opcode.SHR, number, power_of_two.bit_length() - 1))


def clipped(builder: Builder, size: Poly | int, piece: Poly, whole: Poly) -> Poly:
    """The length of piece number `piece`, when `whole` is cut into pieces of `size`."""
    return lesser(builder, size, whole - piece * size)


def banded(
    builder: Builder, number: Poly, down: Poly, across: Poly, band: int
) -> tuple[Poly, Poly]:
    """The row and column of a cell, if neighbours go down a band of rows, and then across."""
    if down == 1:
        return ZERO, number
    first = number // (across * band) * band
    height, within = lesser(builder, down - first, band), number - first * across
    # Each becomes an atom, so that the prover can be told its range.
    row = greater(builder, first + within % height, 0)
    column = greater(builder, within // height, 0)
    builder.facts.assume_index(row, down)
    builder.facts.assume_index(column, across)
    return row, column


def count_of(builder: Builder, extents: Index) -> Poly:
    """How many indices lie inside `extents`, of which any may be negative."""
    return product(greater(builder, extent, 0) for extent in extents)


def greatest_over(poly: Poly, counts: Mapping[Value, Poly]) -> Poly:
    """The most that it is in loops of these `counts`, if it only grows or shrinks along each.

    Outer loops come first, since an inner one's count may mention their indices.
    """
    for index, count in reversed([*counts.items()]):
        if (slope := poly.slope(index)) is not None and slope.constant:
            poly = poly.at({index: count - 1 if slope.constant > 0 else ZERO})
    return poly


def powers_of_two(least: int, greatest: int) -> list[int]:
    return [1 << bit for bit in range(least.bit_length() - 1, greatest.bit_length())]


def round_up_to_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()
