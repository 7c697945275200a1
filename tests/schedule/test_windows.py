"""Windows, and rows whose length only data tells, still move whole vectors."""

import numpy as np
import pytest
from schedule.examples import (
    AVX512,
    GPU,
    chosen,
    compiled_with,
    example,
    planned,
    preferring,
    scheduled,
)
from schedule.test_shapes import integers

import klc
from klc.compiler import pipeline
from klc.compiler.lane import ops as lane
from klc.lang.elements import Elem
from klc.lang.ir.traverse import find

pytestmark = pytest.mark.devices_in_turn

POOL = """kernel k[T: bf16 | i16 | f32](x: T[B, H, W]) -> (y: T[B, (H + 1) // 2, (W + 1) // 2]) {
    elementwise (b, i, j) in y.shape {
        y[b, i, j] = max(padded(x, -99)[b, 2 * i - 1 : 2 * i + 2, 2 * j - 1 : 2 * j + 2])
    }
}"""

FILTER = """kernel k(x: i32[H, W]) -> (y: i32[H, W]) {
    elementwise (i, j) in y.shape {
        let p = padded(x, 5)
        y[i, j] = p[i, j - 5] - 2 * p[i + 1, j - 1] + x[i, j] * p[i - 1, j + 2]
    }
}"""

PERIODIC = """kernel k(x: i16[H, W]) -> (y: i32[H, W]) {
    elementwise (i, j) in (H, W) {
        let far = x[(i + 1) % H, (j + W - 3) % W] + clamped(x)[i - 1, j + 2]
        y[i, j] = x[i, (j - 1) % W] - 3 * x[i, (j + 1) % W] + 9 * far
    }
}"""

SPARSE = """kernel k(start: i32[M + 1], value: i64[Z]) -> (y: i64[M]) {
    parallel i in M { y[i] = sum(value[start[i] : start[i + 1]]) }
}"""


@pytest.mark.parametrize(("dtype", "length"), [(np.int16, 48), (np.int16, 24), (np.float32, 77)])
def test_a_pool(device, dtype, length):
    x = integers((3, 7, length)).astype(dtype)
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1)), constant_values=-99)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    np.testing.assert_equal(klc.compile(POOL).k(x, device=device), windows[:, ::2, ::2].max((3, 4)))


@pytest.mark.parametrize("length", [12, 1032])
def test_taps_to_either_side(device, length):
    x = integers((5, length)).astype(np.int32)
    p = np.pad(x, ((1, 1), (5, 2)), constant_values=5)
    expected = p[1:-1, :-7] - 2 * p[2:, 4:-3] + x * p[:-2, 7:]
    np.testing.assert_equal(klc.compile(FILTER).k(x, device=device), expected)


def test_a_window_on_a_small_temporary(device):
    source = """kernel k(x: i32[8, 64]) -> (y: i32[8, 64]) {
        var (a, b) = (x + 1, x * x)
        elementwise (i, j) in y.shape {
            y[i, j] = i32(sum(padded(a)[i, j - 1 : j + 2] - padded(b)[i + 1, j - 1 : j + 2]))
        }
    }"""
    x = integers((8, 64)).astype(np.int32)
    terms = np.pad(x + 1, ((0, 0), (1, 1))) - np.pad(x * x, 1)[2:]
    with compiled_with(preferring(one_group=False, always_mask=True), source) as kernels:
        y = kernels.k(x, device=device)
    np.testing.assert_equal(y, terms[:, :-2] + terms[:, 1:-1] + terms[:, 2:])


def test_a_pool_reads_and_writes_whole_vectors():
    [launch] = planned(POOL, GPU, Elem.BF16, B=4096, H=112, W=112).launches
    accesses = [*find(launch.body, lane.Read), *find(launch.body, lane.Write)]
    assert [op.place.align >= 16 for op in accesses] == [True] * 10
    assert "gather" not in pipeline.emit(*example(POOL, AVX512, B=64, H=112, W=112), "llvm")


def test_periodic_subscripts(device):
    kernel = klc.compile(PERIODIC).k
    for shape in (3, 201), (4, 2), (1, 1):
        x = integers(shape).astype(np.int16)
        far = np.roll(x, (-1, 3), (0, 1)) + np.pad(x, ((1, 0), (0, 2)), "edge")[:-1, 2:]
        expected = np.roll(x, 1, 1) - 3 * np.roll(x, -1, 1) + 9 * far
        np.testing.assert_equal(kernel(x, device=device), expected)


def test_a_period_has_an_interior():
    [launch] = planned(PERIODIC, AVX512, H=4096, W=4096).launches
    plain = [op for op in find(launch.body, lane.Read) if op.mask is None]
    assert [op.place.stride.constant for op in plain] == [2] * 4


def test_sparse_rows(device):
    lengths = abs(integers((301,))) * (np.arange(301) % 100 == 0).choose([1, 30])
    start = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    value = integers((int(start[-1]),))
    expected = np.diff(np.concatenate([[0], value.cumsum()])[start])
    np.testing.assert_equal(klc.compile(SPARSE).k(start, value, device=device), expected)


@pytest.mark.parametrize(("mean", "threads"), [(9, 4), (50, 16), (5000, 32)])
def test_a_group_suits_the_mean_row(mean, threads):
    assert chosen(scheduled(SPARSE, GPU, M=100_000, Z=100_000 * mean), "threads") == [threads]


def test_scratch_follows_the_tiles_that_a_call_has(device):
    source = """kernel k(x: i64[S], start: i64[B + 1]) -> (y: i64[B]) {
        parallel b in B {
            let row = x[start[b] : start[b + 1]]
            var pairs = row[:, None] * row[None, 1:]
            pairs[0] -= 1
            y[b] = sum(pairs)
        }
    }"""
    # Room for the square of this length would be 32 TiB.
    x, start = np.broadcast_to(3, (1 << 21,)), np.array([0, 5, 45, 47, 60])
    lengths = np.diff(start)
    y = klc.compile(source).k(x, start, device=device)
    np.testing.assert_equal(y, (9 * lengths - 1) * (lengths - 1))


def test_the_taps_of_an_unfolded_image_share_their_loads(device):
    source = """kernel k(x: i16[H, W]) -> (y: i16[H, 3, 3, W]) {
        elementwise (i, r, s, j) in y.shape { y[i, r, s, j] = padded(x)[i + r - 1, j + s - 1] }
    }"""
    x = integers((5, 56)).astype(np.int16)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1), (3, 56))
    np.testing.assert_equal(klc.compile(source).k(x, device=device), windows.transpose(0, 2, 1, 3))
    [launch] = planned(source, GPU, H=1 << 16, W=56).launches
    reads, writes = find(launch.body, lane.Read), find(launch.body, lane.Write)
    assert sum(op.result.lanes for op in reads) < sum(op.lanes for op in writes)


def test_threads_lie_along_the_mean_row_of_a_ragged_square():
    source = """kernel k(x: f32[S], start: i32[B + 1]) -> (y: f32[B]) {
        parallel b in B {
            let row = x[start[b] : start[b + 1]]
            y[b] = max(abs(row[:, None] - row))
        }
    }"""
    schedule = pipeline.schedule(*example(source, GPU, S=1 << 20, B=1 << 16), preferring(jam=1))
    assert (chosen(schedule, "threads"), chosen(schedule, "columns")) == ([64], [16])


LIFE = """kernel k(x: u8[H, W]) -> (y: i64[H, W]) {
    elementwise (i, j) in (H, W) { y[i, j] = sum(wrapped(x)[i - 1 : i + 2, j - 1 : j + 2]) }
}"""


@pytest.mark.parametrize("width", [16, 48, 1040, 37])
def test_a_window_that_wraps(device, width):
    x = np.random.default_rng(0).integers(0, 256, (3, width), np.uint8)
    expected = sum(np.roll(x.astype("i4"), (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))
    np.testing.assert_array_equal(klc.compile(LIFE).k(x, device=device), expected)


def test_taps_that_wrap_come_from_aligned_vectors_but_at_the_edges():
    [layout] = scheduled(LIFE, GPU, H=4096, W=4096).layouts.values()
    [loop] = layout.loops.values()
    assert loop.windowed and loop.edge_width < loop.width
