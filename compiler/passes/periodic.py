"""Gives a periodic subscript such as `(j - 1) % N` an interior, where it is simply `j - 1`.

That is the form of `wrapped`, which the scheduler reads as whole vectors away from the edges.
"""

from __future__ import annotations

from dataclasses import replace

from klc.lang.ir.ops import For, Forall, KernelIR, Load, Op, Opcode
from klc.lang.ir.poly import Poly, Quotient
from klc.lang.ir.rewriter import Rewriter
from klc.lang.ir.traverse import find
from klc.lang.ir.values import Value


def open_periods(kernel: KernelIR) -> KernelIR:
    atoms = (atom for op in find(kernel.body, Load) for at in op.index for atom in at.atoms())
    if not any(isinstance(atom, Quotient) for atom in atoms):
        return kernel
    return _PeriodOpener().kernel(kernel)


class _PeriodOpener(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._periods: dict[Value, Poly] = {}
        """The extent of each parallel loop's last axis."""
        self._taps: set[Value] = set()
        """The indices of the serial loops inside them."""

    def visit(self, op: Op) -> None:
        if isinstance(op, Forall):
            self._periods[op.indices[-1]] = op.extents[-1]
            self._taps |= {each.index for each in find(op.body, For)}
        elif isinstance(op, Load):
            op = replace(op, index=tuple(map(self._opened, op.index)))
        self.copy(op)

    def _opened(self, subscript: Poly) -> Poly:
        builder = self.builder
        for atom in subscript.atoms():
            if isinstance(atom, Quotient) and self._is_a_remainder(atom, subscript):
                dividend, period = self.mapped((atom.numerator, atom.denominator))
                near, remainder = dividend.divide(period)[1], atom.numerator % atom.denominator
                is_inside = builder.relate(Opcode.IN_RANGE, near, period)
                sides = builder.index(near), self._outside(near, period)
                return subscript - remainder + Poly.of(builder.select(is_inside, *sides))
        return subscript

    def _outside(self, near: Poly, period: Poly) -> Value:
        """The remainder of what is out of range. Within one period, it needs no division."""
        builder = self.builder
        if not builder.facts.in_range(near + period, 3 * period):
            return builder.relate(Opcode.MOD, near, period)
        sides = builder.index(near + period), builder.index(near - period)
        return builder.select(builder.relate(Opcode.LT, near, 0), *sides)

    def _is_a_remainder(self, quotient: Quotient, subscript: Poly) -> bool:
        """Of an index that goes once around the period, shifted by a constant or by a tap."""
        dividend, period = quotient.numerator, quotient.denominator
        near = dividend.divide(period)[1]
        return (
            any(self._is_near(near, index) for index, n in self._periods.items() if n == period)
            and subscript.split(quotient)[0] == -period
            and self.builder.facts.cannot_wrap(self.mapped(dividend))
        )

    def _is_near(self, subscript: Poly, index: Value) -> bool:
        shift = subscript - Poly.of(index)
        is_small = shift.constant is not None or not self._taps.isdisjoint(shift.values())
        return is_small and not shift.mentions(index)
