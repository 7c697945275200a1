"""Names a part of a tensor, such as one row, by the subscripts that it holds fixed."""

from __future__ import annotations

from collections.abc import Container, Iterable

from klc.lang.ir.ops import Index
from klc.lang.ir.poly import Poly
from klc.lang.ir.values import Value

Pins = tuple[Poly | None, ...]
"""A subscript for some axes, and None for those that are taken whole."""


def pins_of(indices: Iterable[Index], varying: Container[Value]) -> Pins:
    """The least part that holds all `indices`, whatever the `varying` values are."""
    return tuple(
        first if all(s == first for s in rest) and not _mentions(first, varying) else None
        for first, *rest in zip(*indices, strict=True)
    )


def _mentions(poly: Poly, values: Container[Value]) -> bool:
    return any(value in values for value in poly.values())


def unpinned(index: Index, pins: Pins) -> Index:
    return tuple(each for each, pin in zip(index, pins, strict=True) if pin is None)


def pinned(rest: Index, pins: Pins) -> Index:
    """The index in the tensor of the element at `rest` in the part."""
    positions = iter(rest)
    return tuple(next(positions) if pin is None else pin for pin in pins)
