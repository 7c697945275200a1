"""Host memory by address: the caller's tensors, and the regions that the simulator owns."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from klc.lang.elements import Elem
from klc.lang.ir import ops
from klc.lang.ir.arithmetic import Array, evaluate, storage

POISON = 0xFF
"""Every byte of unset memory: a NaN in each float type, and -1 in each integer."""

_ALIGNMENT = 64


class Region:
    """Aligned memory that starts unset. `skew` moves it off any boundary larger than that."""

    def __init__(self, size: int, skew: int = 0) -> None:
        self._bytes = np.full(size + 2 * _ALIGNMENT, POISON, np.uint8)
        start = self._bytes.ctypes.data
        self.address: int = start + -start % _ALIGNMENT + skew
        self.size = size


def load(addresses: Array, elem: Elem) -> Array:
    window, positions = _window(addresses, _stored(elem))
    found: Array = window[positions]
    return found != 0 if elem is Elem.BOOL else found


def store(addresses: Array, values: Array, elem: Elem) -> None:
    window, positions = _window(addresses, _stored(elem))
    window[positions] = values


def update(kind: ops.AtomicKind, addresses: Array, args: list[Array], elem: Elem) -> Array:
    """Makes the updates one after another, and gives the value that each found."""
    match kind:
        case "load":
            return load(addresses, elem)
        case "cas":
            return _compare_and_swap(addresses, args[0], args[1], elem)
    order = np.argsort(addresses, kind="stable")
    addresses, totals = addresses[order], args[0][order]
    is_first = np.r_[True, addresses[1:] != addresses[:-1]]
    initial = load(addresses, elem)
    if kind not in ("swap", "store"):
        # A running total for each address, in as many steps as it takes to double up to its count.
        opcode, distance = ops.Opcode(kind), 1
        totals = np.where(is_first, evaluate(opcode, [initial, totals], elem, elem), totals)
        while (is_same := addresses[distance:] == addresses[:-distance]).any():
            combined = evaluate(opcode, [totals[:-distance], totals[distance:]], elem, elem)
            totals[distance:] = np.where(is_same, combined, totals[distance:])
            distance *= 2
    is_last = np.roll(is_first, -1)
    store(addresses[is_last], totals[is_last], elem)
    found = np.empty_like(totals)
    found[order] = np.where(is_first, initial, np.roll(totals, 1))
    return found


def _compare_and_swap(addresses: Array, expected: Array, desired: Array, elem: Elem) -> Array:
    """In each round all that would fail go first, and then one winner for each address."""
    bits = np.dtype(f"u{elem.size}")
    found, pending = np.empty_like(expected), np.arange(len(addresses))
    while len(pending):
        found[pending] = load(addresses[pending], elem)
        pending = pending[found[pending].view(bits) == expected[pending].view(bits)]
        winners = np.unique(addresses[pending], return_index=True)[1]
        store(addresses[pending[winners]], desired[pending[winners]], elem)
        pending = np.delete(pending, winners)
    return found


def _stored(elem: Elem) -> np.dtype[Any]:
    return storage(Elem.U8 if elem is Elem.BOOL else elem)


def _window(addresses: Array, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """An array with an element at every byte that `addresses` span, and their places in it."""
    if not addresses.size:
        return np.empty(0, dtype), addresses
    low, high = int(addresses.min()), int(addresses.max())
    layout = {"shape": (high - low + 1,), "strides": (1,), "typestr": dtype.str, "version": 3}
    window = np.asarray(SimpleNamespace(__array_interface__={"data": (low, False), **layout}))
    return window, addresses - low
