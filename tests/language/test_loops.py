"""Dependent domains, `@unroll`, tiles, indexed reductions, and race proofs that are not linear."""

from itertools import product

import numpy as np
import pytest

import klc

X = np.random.default_rng(0).integers(-9, 9, (13, 37)).astype(np.float32)

LOOPS = klc.compile("""
    fn scaled[const K](x: f32) -> f32 { return x * K }

    kernel domains(x: f32[M, N]) -> (lower: f32[M, M], sums: f32[M], count: i64, steps: f32) {
        elementwise (i, j) in (M, i + 1) { lower[i, j] = x[i, j] + plane_sum(1) }
        parallel (i, j) in (M, i..M) { sums[i] += sum(x[j]) }
        for (i, j, k) in (M, i, j..i) {
            if i == 7 { break }
            count += k
        }
        @unroll
        for (k, m) in (1..9 step 2, k) {
            if x[0, 0] + k > 5 + x[0, 0] { break }
            if m == 1 { continue }
            steps += scaled[K = m](sum(x[0, :k] * arange(k)))
        }
    }

    kernel tiles(x: f32[M, N], k: i32) -> (y: f32[M], counts: i32[M, 18]) {
        elementwise i in M {
            var t = zeros(f32, (N + k,))
            for j in N { t[(j * 5 + i) % N] += x[i, j] }
            y[i] = sum(t * arange(N + k))
        }
        parallel i in M {
            var low: atomic[i32][9] = 0
            var high = zeros(atomic[i32], (9,))
            elementwise j in N {
                let v = i64(x[i, j])
                if v < 0 { low[v + 9] += 1 } else { high[v] += 1 }
            }
            counts[i] = concat((low, high))
        }
    }

    kernel marginals(x: f32[M, N]) -> (
        rows: f32[M], columns: f32[N], some: f32[3], gram: f32[M, M],
        moments: f32[M, 3], top: f32[2]
    ) {
        elementwise (i, j) in (M, N) {
            rows[i] += x[i, j]
            columns[j] -= x[i, j]
        }
        parallel (i, j) in (M, N) {
            if j < 2 { padded(some)[2 * j : 2 * j + 2] += x[i, 2 * j : 2 * j + 2] }
            top[1] = max(top[1], x[i, j])
        }
        parallel (j, i) in (N, M) {
            gram[i, :] += x[i, j] * x[:, j]
            for p in 3 { moments[i, p] += x[i, j] * p }
        }
    }

    kernel column_sums[T: float](x: T[M, N], mut y: T[K]) {
        parallel (i, j) in (M, N) { y[j] += x[i, j] }
    }

    kernel proved(mut u: f32[M, N], colour: i64, c: i64) -> (y: f32[N], z: f32[N]) {
        elementwise (i, j) in (1..M - 1, 1..N - 1) {
            if (i + j) % 2 == colour { u[i, j] = u[i - 1, j] + u[i, j + 1] }
        }
        elementwise (i, h) in (1..M - 1, (N - 2) // 2) {
            let j = 1 + 2 * h + (i + colour) % 2
            u[i, j] = u[i + 1, j] - u[i, j - 1]
        }
        parallel s in M { y[min(s * c, N) : min((s + 1) * c, N)] = s }
        parallel p in cdiv(N, 16) {
            let offsets = p * 16 + arange(16)
            padded(z)[offsets] += padded(u)[0, offsets] + p
        }
    }
""")


def test_dependent_domains_and_unrolling(device):
    lower, sums, count, steps = LOOPS.domains(X, device=device)
    np.testing.assert_array_equal(lower, np.tril(X[:, :13] + np.arange(1, 14)[:, None]))
    np.testing.assert_array_equal(sums, X.sum(1)[::-1].cumsum()[::-1])
    assert count == sum(k for i in range(7) for j in range(i) for k in range(j, i))
    assert steps == sum(m * X[0, :k] @ np.arange(k) for k in (1, 3, 5) for m in range(2, k))


def test_lane_tiles_of_any_size_and_atomic_tiles(device):
    x, columns = X, X.shape[1]
    y, counts = LOOPS.tiles(x, 1, device=device)
    places = (np.arange(columns) * 5 + np.arange(13)[:, None]) % columns
    np.testing.assert_array_equal(y, (x * places).sum(1))
    np.testing.assert_array_equal(counts, (x[:, :, None] == np.arange(-9, 9)).sum(1))


def test_reductions_into_elements_and_slices(device):
    rows = X.sum(1)
    expected = rows, -X.sum(0), X.sum(0)[:3], X @ X.T, np.outer(rows, range(3)), [0, X.max()]
    for got, wanted in zip(LOOPS.marginals(X, device=device), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_an_indexed_reduction_rounds_once_and_checks_its_subscripts(device):
    x, y = np.full((300, 3), 8.5, np.float16), np.float16([0, 2, 4])
    LOOPS.column_sums(x, y, device=device)
    assert y.tolist() == [2550, 2552, 2554]
    with pytest.raises(klc.KernelError, match=r"index \[2\] is outside `y`"):
        LOOPS.column_sums(x, y[:2], device=device)
        klc.synchronize()


@pytest.mark.parametrize("colour", [0, 1])
def test_red_black_chunks_and_offsets(colour, device):
    u, expected = X.copy(), X.copy()
    y, z = LOOPS.proved(u, colour, 5, device=device)
    for i, j in product(range(1, 12), range(1, 36)):
        if (i + j) % 2 == colour:
            expected[i, j] = expected[i - 1, j] + expected[i, j + 1]
    for i, h in product(range(1, 12), range(17)):
        j = 1 + 2 * h + (i + colour) % 2
        expected[i, j] = expected[i + 1, j] - expected[i, j - 1]
    np.testing.assert_array_equal(u, expected)
    np.testing.assert_array_equal(y, np.arange(37) // 5)
    np.testing.assert_array_equal(z, X[0] + np.arange(37) // 16)
    with pytest.raises(klc.KernelError, match="could overflow"):
        LOOPS.proved(u, colour, 1 << 62, device=device)
        klc.synchronize()
