"""Axes that are split, nested across a reduction, or taken whole by a chunk."""

import numpy as np
import pytest
from schedule.examples import AVX512, GPU, compiled_with, planned, preferring
from schedule.test_shapes import integers

from klc.compiler.lane.ops import Write
from klc.lang.ir.ops import For
from klc.lang.ir.traverse import contains, find

PATCHES = """kernel k(x: i64[C, 4 * H, 4 * W]) -> (y: i64[H * W, 16 * C]) {
    y = reshape(permute(reshape(x, (C, H, 4, W, 4)), (1, 3, 0, 2, 4)), y.shape)
}"""

BITS = """kernel k(x: i64[M, W]) -> (y: i64[2 * M, 32 * W], total: i64) {
    elementwise (i, j) in y.shape {
        y[i, j] = x[i // 2, j // 32] >> j % 32 & 1
        total += y[i, j] * j
    }
}"""

CENTRED = """kernel k(x: i64[B, C, S]) -> (y: i64[B, C, S], top: i64[B, S]) {
    top = max(x, axis = 1)
    let c = x - top[:, None]
    y = c * sum(c, axis = 1, keepdims = true)
}"""


@pytest.mark.parametrize(("h", "w"), [(3, 5), (2, 0)])
def test_patches(device, h, w):
    x = integers((3, 4 * h, 4 * w))
    expected = x.reshape(3, h, 4, w, 4).transpose(1, 3, 0, 2, 4).reshape(h * w, 48)
    with compiled_with(preferring(), PATCHES) as kernels:
        np.testing.assert_equal(kernels.k(x, device=device), expected)


def test_packed_bits(device):
    x = integers((5, 3))[::-1]
    bits = (x[..., None] >> np.arange(32) & 1).reshape(5, -1).repeat(2, 0)
    with compiled_with(preferring(), BITS) as kernels:
        np.testing.assert_equal(
            tuple(kernels.k(x, device=device)), (bits, (bits * range(96)).sum())
        )


@pytest.mark.parametrize("arch", [AVX512, GPU])
def test_packed_bits_are_not_gathered(arch):
    assert not any("gather" in note.text for note in planned(BITS, arch, M=512, W=512).notes)


def test_columns_are_reduced_and_used_in_one_loop(device):
    x = integers((3, 5, 37)) % 100
    c = x - x.max(1, keepdims=True)
    with compiled_with(preferring(nest_columns=True), CENTRED) as kernels:
        results = tuple(kernels.k(x, device=device))
    np.testing.assert_equal(results, (c * c.sum(1, keepdims=True), x.max(1)))


@pytest.mark.parametrize("arch", [AVX512, GPU])
@pytest.mark.parametrize(("columns", "is_one_launch"), [(4096, True), (4, False)])
def test_only_many_columns_are_nested(arch, columns, is_one_launch):
    plan = planned(CENTRED, arch, B=256, C=96, S=columns)
    assert (len(plan.launches) == 1) == is_one_launch


RECURRENCE = """kernel k(x: i64[T, N], a: i64[T], mut h: i64[N]) -> (y: i64[T, N]) {
    for t in T {
        h = a[t] * h + x[t]
        y[t] = h
    }
}"""

EDGES = """kernel k(start: i64[V + 1], source: i64[E], x: i64[V, D]) -> (y: i64[V, D]) {
    parallel v in V {
        for e in start[v]..start[v + 1] { y[v] += e * x[source[e]] }
    }
}"""


def test_a_recurrence_over_whole_tensors(device):
    x, a, h = integers((5, 37)), integers((5,)) % 3, np.arange(37)
    expected = [h.copy()]
    for t in range(5):
        expected.append(a[t] * expected[-1] + x[t])
    with compiled_with(preferring(interchange=True), RECURRENCE) as kernels:
        np.testing.assert_equal(kernels.k(x, a, h, device=device), expected[1:])
    np.testing.assert_equal(h, expected[-1])


@pytest.mark.parametrize(("carried", "is_repeated"), [("h", False), ("flip(h)", True)])
def test_a_recurrence_is_one_launch_if_lanes_keep_to_themselves(carried, is_repeated):
    plan = planned(RECURRENCE.replace("* h", f"* {carried}"), GPU, T=100, N=4096)
    assert contains(plan.body, For) == is_repeated


@pytest.mark.parametrize("length", [0, 37, 64])
def test_rows_added_along_edges(device, length):
    start, source, x = np.array([0, 3, 3, 5]), np.array([2, 0, 2, 1, 1]), integers((3, length))
    terms = np.arange(5)[:, None] * x[source]
    with compiled_with(preferring(), EDGES) as kernels:
        y = kernels.k(start, source, x, device=device)
    np.testing.assert_equal(y, [each.sum(0) for each in np.split(terms, start[1:-1])])


@pytest.mark.parametrize(
    "body",
    [
        "parallel i in M { y[i, 0::2] = x[i, :N]\ny[i, 1::2] = x[i, N:] }",
        "elementwise (i, j) in y.shape { y[i, j] = x[i, j % 2 * N + j // 2] }",
    ],
)
def test_interleaved_halves_are_stored_as_vectors(device, body):
    source = f"kernel k(x: f32[M, 2 * N]) -> (y: f32[M, 2 * N]) {{ {body} }}"
    x = np.arange(3 * 74, dtype=np.float32).reshape(3, 74)
    with compiled_with(preferring(), source) as kernels:
        np.testing.assert_equal(
            kernels.k(x, device=device), np.dstack(np.hsplit(x, 2)).reshape(3, -1)
        )
    [launch] = planned(source, GPU, M=4096, N=4096).launches
    assert all(op.place.stride.constant == 4 for op in find(launch.body, Write))


def test_two_sums_down_a_few_columns_are_each_split():
    source = """kernel k(x: f32[N, D]) -> (spread: f32[D]) {
        spread = sum((x - mean(x, axis = 0)) ** 2, axis = 0)
    }"""
    loads = [
        note.text for note in planned(source, GPU, N=1 << 21, D=50).notes if "`x`" in note.text
    ]
    assert loads and all(text.startswith("vector load") for text in loads)
