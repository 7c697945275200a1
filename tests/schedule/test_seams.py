"""Tests and quotients that all of a vector's lanes share, but at a few places in a row."""

import numpy as np
import pytest
from schedule.examples import AVX2, chosen, compiled_with, planned, preferring, scheduled

from klc.compiler.lane.ops import Read
from klc.lang.ir.traverse import find

pytestmark = pytest.mark.devices_in_turn

LEAST, GREATEST = -(2**63), 2**63 - 1


def kernel(term):
    return f"""kernel k(x: i16[N], s: i64, n: i64) -> (y: i16[N]) {{
        elementwise i in N {{ y[i] = i16({term}) }}
    }}"""


def wrapped(number):
    return (number - LEAST) % 2**64 + LEAST


def assert_terms(term, reference, scalars, device):
    x = np.arange(1, 302, dtype="i2")
    with compiled_with(preferring(seams=True), kernel(term)) as module:
        for s, n in scalars:
            expected = [reference(x, i, s, n) for i in range(len(x))]
            np.testing.assert_array_equal(module.k(x, s, n, device=device), expected, f"{s}, {n}")


TERMS = {
    "x[i] if i < s else x[N - 1 - i]": lambda x, i, s, n: x[i] if i < s else x[-1 - i],
    "roll(x, s)[i]": lambda x, i, s, n: x[(i - s) % len(x)],
    "wrapped(x)[i + s]": lambda x, i, s, n: x[(i + s) % len(x)],
    "padded(x)[i + s]": lambda x, i, s, n: x[i + s] if 0 <= i + s < len(x) else 0,
    "x[(i + s) % N]": lambda x, i, s, n: x[(i + s) % len(x)],
    "x[i // n] - x[i % n]": lambda x, i, s, n: x[i // n] - x[i % n],
}


@pytest.mark.parametrize("term", TERMS)
def test_a_seam_may_lie_anywhere(device, term):
    scalars = [(150, 100), (0, 301), (128, 128), (-77, 99), (300, 1000), (1000, 1)]
    assert_terms(term, TERMS[term], scalars, device)


@pytest.mark.parametrize("term", TERMS)
def test_between_the_seams_loads_are_whole(term):
    [launch] = planned(kernel(term), AVX2, N=10_000, s=5000, n=1000).launches
    first = next(op for op in find(launch.body, Read) if op.result.lanes > 1)
    assert (first.mask, first.place.offset.lanes) == (None, 1)


def test_a_comparison_that_wraps_within_a_vector(device):
    def reference(x, i, s, n):
        return x[i] if wrapped(i + s) < n else 0

    assert_terms("x[i] if i + s < n else 0", reference, [(GREATEST - 68, LEAST + 2)], device)


def test_a_quotient_that_wraps_or_has_a_negative_divisor(device):
    def reference(x, i, s, n):
        return x[abs(wrapped(i + s) % n)]

    scalars = [(GREATEST - 68, 299), (5, -299), (-40, 299)]
    assert_terms("x[abs((i + s) % n)]", reference, scalars, device)


@pytest.mark.parametrize("term", ["roll(x, 1)[i]", "clamped(x)[i + s]", "padded(x)[2 * i - 3]"])
def test_the_edge_of_a_row_is_no_seam(term):
    assert chosen(scheduled(kernel(term), AVX2, N=10_000), "seams") == []
