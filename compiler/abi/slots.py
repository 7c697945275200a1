"""The 64-bit *slots* that a call is flattened to, and that guards are formulas over.

A dimension, the whole length of a batch and a scalar parameter go by their names. A scalar is its
number in a formula, and its bits (at the low end) in memory.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from klc.lang.elements import Number
from klc.lang.formula import Quantity


@dataclass(frozen=True)
class Address(Quantity):
    """Of a tensor's first element."""

    tensor: str

    def __str__(self) -> str:
        return f"{self.tensor}.data"


@dataclass(frozen=True)
class Stride(Quantity):
    """In bytes. The axes that the tensor's batch has in this call come first, then its own."""

    tensor: str
    axis: int

    def __str__(self) -> str:
        return f"{self.tensor}.{self.axis}"


@dataclass(frozen=True)
class BatchExtent(Quantity):
    """Of one of the axes that a batch has in this call, outermost first."""

    batch: str
    axis: int

    def __str__(self) -> str:
        return f"{self.batch}.{self.axis}"


Slot: TypeAlias = str | Address | Stride | BatchExtent
Slots: TypeAlias = Mapping[Slot, Number]
