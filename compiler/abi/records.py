"""What Python tells the fast entry: how to read arguments, and the calls that it has accepted.

The arguments of a call are flattened to *leaves*, a tuple being followed by its items. Each leaf
has a *value* (an array's address, or a number's bits) and adds all else about it to the *key*.
A call may be replayed from a `Record` with the same key whose rules its values satisfy.
Leaf 0 stands for nothing, and has the value 0.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum

from klc.compiler.abi.structures import words

MAX_LEAVES = 64


class Kind(IntEnum):
    """How to read an object. Those whose exact type has no kind are left to Python."""

    NUMPY = 1
    TORCH = 2
    FLOAT = 3
    INTEGER = 4
    TUPLE = 5
    CONSTANT = 6
    """Known by its identity."""
    FOREIGN = 7
    """An array whose `reader`, a Python function, gives a tuple: its address, then its key."""


class KindOfType(ctypes.Structure):
    _fields_ = words("type", "kind", "reader")


class Interpreter(ctypes.Structure):
    """One for the process. A *table*, like `kinds`, is a count of rows followed by the rows."""

    _fields_ = words(
        *("kinds", "none", "true", "exception", "open_traces"),
        *("interrupt", "watch_for_interrupts", "watched_at"),
        *("exchange_api", "requires_grad", "is_neg", "is_grad_enabled", "increment_version"),
    )


class Rule(ctypes.Structure):
    """`(low <= (value of leaf - value of origin) & mask <= high) == inside`."""

    _fields_ = words("leaf", "origin", "mask", "low", "high", "inside")


class Patch(ctypes.Structure):
    """A slot takes a leaf's value; unless `size` is 0, that is an `f64` to round to this format."""

    _fields_ = words("slot", "leaf", "size", "precision", "min_exponent")


class Item(ctypes.Structure):
    _fields_ = words("value")


class Record(ctypes.Structure):
    """An accepted call. These are tables of `Item`, but for `rules` and `patches`:

    key, slots    as that call had them
    allocators    Python functions, whose results become further leaves
    fresh_key     what those leaves must add to the key
    versioned     the leaves that are PyTorch tensors and get written
    results       the leaves to return, through the Python function `pack` if there are several

    `fail(status, failure record)` is Python too, and raises. `pending` is a GPU's failure record.
    PyTorch's current stream is used if `ordinal` is that of a GPU, and `stream` if it is -1.
    """

    _fields_ = words(
        *("key", "rules", "slots", "patches", "allocators", "fresh_key", "versioned", "results"),
        *("executable", "pack", "fail", "pending", "ordinal", "stream"),
    )
