"""What the runtime leaves for the handler that XLA's foreign function interface calls.

A compiled computation holds only a *key*, which names the code and the numbers of a call. So it
is the same in every process, and one that outlives its process meets an error, not a wild pointer.
"""

from __future__ import annotations

import ctypes

from klc.compiler.abi.structures import words

BUCKETS = 1024
MESSAGE_BYTES = 4096
ON_THE_CPU = -1


class XlaCall(ctypes.Structure):
    """Code for the calls with this `key` on this `gpu`, whose buffers all lie at multiples of
    `alignment`.

    `slots` is a table of the entry's slots, and `addresses` one of those among them that each call
    fills in. `failure` is the GPU's failure record.
    """

    _fields_ = words(
        "key", "gpu", "alignment", "next", "executable", "slots", "addresses", "failure"
    )


class XlaAddress(ctypes.Structure):
    """`buffer` counts the operands, and then the results."""

    _fields_ = words("slot", "buffer")


class XlaCalls(ctypes.Structure):
    """A hash table, by the low bits of the keys. A call is tried before those that are older.

    `explain(XlaCall *, Status, i64 *failure, char *message)` words a failure.
    """

    _fields_ = words("explain") + words("buckets", count=BUCKETS)
