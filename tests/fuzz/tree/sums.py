"""Float sums that round. The order of their terms is the compiler's, so each has an error bound.

If no term passes through more than `d` roundings of relative size `u`, the error is at most
`d * u / (1 - d * u)` times the sum of the terms' magnitudes, whatever the order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fuzz.elements import STORED
from fuzz.tree.expressions import LEAD, Expression, Name
from fuzz.tree.statements import Statement

PAIRWISE_DEPTH = 256
"""What "about as accurate as pairwise summation" allows: a few runs of 64 terms, and a tree."""


class Estimate(NamedTuple):
    value: np.ndarray
    error: np.ndarray
    """No right result is further than this from `value`."""


@dataclass(frozen=True)
class RoundedSum(Statement):
    """Statements that fill a result, which nothing reads, with sums of products of `factors`."""

    template: str
    target: Name
    factors: tuple[Expression, ...]
    function: Callable
    """Of the factors' values. It only adds, multiplies, and divides by a count."""
    terms: int
    """In the longest sum."""
    depth: int
    """The most additions that one term may pass through."""

    def __str__(self):
        return self.template.format(*self.factors, y=self.target)

    def run(self, frame):
        factors = [each.value(frame)[(0,) * LEAD].astype(np.longdouble) for each in self.factors]
        # Two more roundings pay for a product or a quotient, and for the count that it divides by.
        ours = _growth(self.terms + 2, np.longdouble)
        theirs = _growth(min(self.depth, self.terms) + 2, STORED[self.target.elem])
        magnitude = self.function(*map(np.abs, factors)) / (1 - ours)
        frame.values[self.target.name] = Estimate(
            np.asarray(self.function(*factors)), np.asarray((ours + theirs) * magnitude)
        )


def _growth(roundings, dtype):
    error = roundings * np.longdouble(np.finfo(dtype).eps) / 2
    return error / (1 - error)
