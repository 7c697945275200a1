"""Evaluates a linear layout for a thread or a step that only the run knows."""

from __future__ import annotations

from collections.abc import Iterator

from klc.compiler.schedule.extents import high_part, low_part
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.linear import Basis
from klc.lang.ir.builder import Builder
from klc.lang.ir.poly import ZERO, Poly


def thread_position(builder: Builder, layout: LoopLayout, axis: int, thread: Poly) -> Poly:
    """Where along `axis` a thread's first element lies, within a patch."""
    return _position(builder, layout.patch.threads, axis, thread)


def vector_position(builder: Builder, layout: LoopLayout, axis: int, number: Poly) -> Poly:
    """How far along `axis` a thread's turn or step `number` lies from its first."""
    later = layout.patch.registers[layout.width.bit_length() - 1 :]
    bases, count = tuple(basis for basis in later if basis.axis == axis), layout.vectors(axis)
    if count == 1:
        return number * layout.patch.extent(axis)
    patch, within = high_part(builder, number, count), low_part(builder, number, count)
    return patch * layout.patch.extent(axis) + _position(builder, bases, axis, within)


def _position(builder: Builder, bases: tuple[Basis, ...], axis: int, number: Poly) -> Poly:
    """`number` has one bit for each of `bases`."""
    position, limit = ZERO, 1 << len(bases)
    for low, high, stride in _runs(bases, axis):
        # The mask tells the prover how large the shifted number can be.
        below_high = number if (low, high) == (1, limit) else low_part(builder, number, high)
        position += high_part(builder, below_high, low) * stride
    return position


def _runs(bases: tuple[Basis, ...], axis: int) -> Iterator[tuple[int, int, int]]:
    """The runs of bits that count evenly along `axis`: from what value, below what, and how far."""
    bit = 0
    while bit < len(bases):
        first, start, bit = bases[bit], bit, bit + 1
        while bit < len(bases) and bases[bit] == (first.axis, first.stride << bit - start):
            bit += 1
        if first.axis == axis:
            yield 1 << start, 1 << bit, first.stride
