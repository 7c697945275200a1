"""Operators of reductions and scans that call the library or read constant tensors."""

import functools
import itertools

import numpy as np
import pytest

import klc

SOURCE = """
@associative(identity = -inf)
@commutative
fn log_add(p: f32, q: f32) -> f32 { return log(exp(p) + exp(q)) }

# Composition of the six permutations of three things, which does not commute.
const THEN = [
    [0, 1, 2, 3, 4, 5], [1, 0, 4, 5, 2, 3], [2, 3, 0, 1, 5, 4],
    [3, 2, 5, 4, 0, 1], [4, 5, 1, 0, 3, 2], [5, 4, 3, 2, 1, 0],
]
@associative(identity = 0)
fn then(p: i64, q: i64) -> i64 { return clamped(THEN)[p, q] }

kernel composed(x: i64[B, N]) -> (rows: i64[B], columns: i64[N], runs: i64[B, N]) {
    (rows, columns, runs) = (reduce(then, x, axis = 1), reduce(then, x, axis = 0), scan(then, x))
}

kernel log_rows(x: f32[B, N]) -> (y: f32[B]) { y = reduce(log_add, x, axis = 1) }

kernel looped(x: f32[N]) -> (total: f32) {
    total = -inf
    elementwise i in N { total = log_add(total, x[i]) }
}
"""

THEN = np.array(
    [
        [int(digit) for digit in row]
        for row in ["012345", "104523", "230154", "325401", "451032", "543210"]
    ]
)


@functools.cache
def module():
    return klc.compile(SOURCE)


def test_the_library_along_rows(device):
    x = np.random.default_rng(0).normal(size=(3, 301)).astype(np.float32)
    expected = np.logaddexp.reduce(x.astype(float), axis=1)
    np.testing.assert_allclose(module().log_rows(x, device=device), expected, rtol=1e-6)


def test_a_table_along_rows_and_columns_and_in_a_scan(device):
    def compose(line):
        return list(itertools.accumulate(line, lambda p, q: THEN[p, q]))

    x = np.random.default_rng(0).integers(6, size=(3, 301))
    rows, columns, runs = module().composed(x, device=device)
    assert runs.tolist() == [compose(row) for row in x]
    assert rows.tolist() == [compose(row)[-1] for row in x]
    assert columns.tolist() == [compose(column)[-1] for column in x.T]


def test_the_table_is_associative():
    assert np.array_equal(THEN[THEN], THEN[:, THEN])


def test_the_library_in_a_loop_that_reduces(device):
    x = np.random.default_rng(0).normal(size=1001).astype(np.float32)
    expected = np.logaddexp.reduce(x.astype(float))
    assert module().looped(x, device=device) == pytest.approx(expected, rel=1e-6)
