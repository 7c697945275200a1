"""Kernels from real work, as a user would first write them. None is changed to suit the compiler.

A set is `NAME.kl`, and `NAME.py` with a `@case` for each kernel: its sizes, its data and its peer
in PyTorch. A kernel called `K_as_WAY` is another spelling of `K`, and shares its case.
"""

from __future__ import annotations

from typing import NamedTuple

EVERYDAY = "everyday"
HELD_OUT = "held_out"
"""Tells whether work on the other sets is general, so nobody tunes for it or times it early."""
SETS = (
    EVERYDAY,
    "training",
    "serving",
    "vision",
    "images",
    "algebra",
    "science",
    "discrete",
    HELD_OUT,
)

SPELLING = "_as_"


class CorpusRow(NamedTuple):
    """One case, as the process that gives the orders knows it."""

    set: str
    kernel: str
    spellings: tuple[str, ...]
    """The kernels, its own first."""
    peers: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.set}/{self.kernel}"
