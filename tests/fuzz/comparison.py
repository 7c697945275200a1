"""Says how an array differs from what it should be."""

import numpy as np

from fuzz.tree.sums import Estimate


def difference(got, wanted):
    """None if there is none. Arrays must have the same bits, except that every NaN is the same."""
    if isinstance(wanted, Estimate):
        return _excess(got, wanted)
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{got.shape} is not {wanted.dtype}{wanted.shape}"
    word = f"u{got.itemsize}"
    with np.errstate(invalid="ignore"):
        differs = (got.view(word) != wanted.view(word)) & ((got == got) | (wanted == wanted))
    return _first(differs, lambda at: f"{got[at]} is not {wanted[at]}")


def _excess(got, wanted):
    value, error = wanted
    if got.shape != value.shape:
        return f"{got.shape} is not {value.shape}"
    with np.errstate(invalid="ignore"):
        is_right = (abs(got - value) <= error) | (np.isnan(got) & np.isnan(value))
    return _first(~is_right, lambda at: f"{got[at]} is not within {error[at]:.3g} of {value[at]}")


def _first(differs, describe):
    if not differs.any():
        return None
    at = tuple(np.argwhere(differs)[0].tolist())
    return f"{differs.sum()} of {differs.size} differ; at {at}, {describe(at)}"
