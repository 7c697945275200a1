"""What a kernel's code takes for granted of a call, as formulas over its slots."""

from __future__ import annotations

from dataclasses import dataclass, field

from klc.compiler.abi.slots import Slot
from klc.lang.formula import Formula
from klc.lang.ir.facts import Facts
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Value


@dataclass(frozen=True)
class Guards:
    inputs: dict[Value, Slot] = field(default_factory=dict)
    """The values that stand for slots."""
    needs: dict[Formula, None] = field(default_factory=dict)
    """Without these the code is wrong."""
    prefers: dict[Formula, None] = field(default_factory=dict)
    """Without these the scheduler would have chosen otherwise."""
    nonnegative: list[Poly] = field(default_factory=list)
    multiples: dict[Value, int] = field(default_factory=dict)
    """With `nonnegative`, what `needs` tells the prover."""
    constants: dict[Value, int] = field(default_factory=dict)
    """The inputs that `needs` leaves just one value."""

    def teach(self, facts: Facts) -> None:
        """Adds all that is relied on to the facts of some builder."""
        for poly in self.nonnegative:
            facts.assume_nonnegative(poly)
        for value, divisor in self.multiples.items():
            facts.assume_multiple(value, divisor)
