"""Linear layouts: which element of a tile each register of each thread holds.

Each bit of a register's or a thread's number moves some way along one axis of the tile, and the
moves add up. The low five bits of a thread's number are its lane, and the rest its warp.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from klc.compiler.abi.targets import WARP

ROW, COLUMN = 0, 1
"""The axes of a lane loop's layout. A loop's leading axes are flattened into its rows."""


class Basis(NamedTuple):
    """What one bit adds to an element's index."""

    axis: int
    stride: int


@dataclass(frozen=True)
class LinearLayout:
    """Built up from a single element, by repeating what there is so far along an axis."""

    rank: int
    registers: tuple[Basis, ...] = ()
    threads: tuple[Basis, ...] = ()
    """One for each bit, the lowest first."""

    def in_registers(self, axis: int, count: int) -> LinearLayout:
        return replace(self, registers=self.registers + self._bases(axis, count))

    def in_threads(self, axis: int, count: int) -> LinearLayout:
        return replace(self, threads=self.threads + self._bases(axis, count))

    def extent(self, axis: int) -> int:
        return count_along(axis, self.registers + self.threads)

    def run(self, axis: int) -> int:
        """How many neighbours along `axis` one thread holds."""
        length = 1
        while Basis(axis, length) in self.registers:
            length *= 2
        return length

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(self.extent, range(self.rank)))

    def element(self, register: int, lane: int, warp: int = 0) -> tuple[int, ...]:
        index = [0] * self.rank
        for number, bases in (register, self.registers), (warp * WARP + lane, self.threads):
            for bit, basis in enumerate(bases):
                index[basis.axis] += (number >> bit & 1) * basis.stride
        return tuple(index)

    def _bases(self, axis: int, count: int) -> tuple[Basis, ...]:
        assert count.bit_count() == 1, "each bit doubles the tile"
        return tuple(Basis(axis, self.extent(axis) << bit) for bit in range(count.bit_length() - 1))


def count_along(axis: int, bases: tuple[Basis, ...]) -> int:
    """How many different positions along `axis` some bits tell apart."""
    return math.prod(2 for basis in bases if basis.axis == axis)


def blocked(neighbours: int, columns: int = 1, rows: int = 1) -> LinearLayout:
    """Each of `rows` by `columns` threads holds a run of neighbours, for one wide access."""
    run = LinearLayout(2).in_registers(COLUMN, neighbours)
    return run.in_threads(COLUMN, columns).in_threads(ROW, rows)


def interleaved(registers: int, columns: int, rows: int) -> LinearLayout:
    """Neighbours go to the lanes of a warp, so that narrow accesses still coalesce."""
    lanes = min(columns, WARP)
    warp = LinearLayout(2).in_threads(COLUMN, lanes).in_registers(COLUMN, registers)
    return warp.in_threads(COLUMN, columns // lanes).in_threads(ROW, rows)


def fragment(warps: int) -> LinearLayout:
    """As tensor cores leave a product: 16 rows by 8 columns in each warp."""
    quad = LinearLayout(2).in_registers(COLUMN, 2).in_threads(COLUMN, 4)
    return quad.in_threads(ROW, 8).in_registers(ROW, 2).in_threads(ROW, warps)
