"""The rules for memory that a call writes. Overlap is decided exactly, not by bounds alone."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from klc.runtime.arrays.view import ArrayView
from klc.runtime.errors import Misfit

_MAX_WORK = 100_000
"""Exact overlap is a knapsack problem. Views that take more steps count as overlapping."""


def find_aliases(
    views: Mapping[str, ArrayView], mutable: Collection[str], outs: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """For each of `outs`, the read-only parameters that are the very same view.

    Refuses any other overlap with something written, and outputs that cannot be written.
    """
    aliases: dict[str, tuple[str, ...]] = {}
    written = [name for name in views if name in mutable or name in outs]
    for name in written:
        view = views[name]
        called = f"the output for `{name}`" if name in outs else f"`{name}`"
        if not view.writable:
            raise Misfit(f"{called} is written, but the array is read-only")
        if _overlaps_itself(view):
            raise Misfit(f"{called} is written, but some of its elements share their memory")
        for other_name, other in views.items():
            if other_name == name or not _overlap(view, other):
                continue
            if name in outs and other_name not in written and view.identity == other.identity:
                aliases[name] = (*aliases.get(name, ()), other_name)
            else:
                raise Misfit(f"{called} is written, but overlaps `{other_name}`; pass a copy")
    return aliases


def _overlap(first: ArrayView, second: ArrayView) -> bool:
    (first_low, first_high), (second_low, second_high) = first.reach, second.reach
    distance = second.address - first.address
    if max(first_low, distance + second_low) >= min(first_high, distance + second_high):
        return False
    try:
        return bool(np.shares_memory(first.as_bits(), second.as_bits(), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlaps_itself(view: ArrayView) -> bool:
    """Two elements that collide first differ on some axis, where one can be moved to index 0."""
    if not view.size:
        return False
    for axis, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if extent > 1:
            first = ArrayView(
                view.address, view.elem, view.shape[axis + 1 :], view.strides[axis + 1 :]
            )
            rest = ArrayView(
                view.address + stride, view.elem, (extent - 1, *first.shape), view.strides[axis:]
            )
            if _overlap(first, rest):
                return True
    return False
