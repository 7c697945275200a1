"""Small tensors stay in the registers of one lane, whatever walks them."""

import numpy as np
import pytest
from schedule.examples import (
    AVX512,
    GPU,
    chosen,
    compiled_with,
    planned,
    preferring,
    scheduled,
    spaces,
)
from schedule.test_shapes import integers

import klc
from klc.compiler.lane import ops as lane
from klc.lang.ir.ops import For
from klc.lang.ir.traverse import find

pytestmark = pytest.mark.devices_in_turn

PIVOTS = """kernel k(x: i64[B, 4, 3]) -> (y: i64[B, 4, 3]) {
    elementwise b in B {
        var a = x[b]
        for k in 3 {
            let p = k + argmax(a[k:, k])
            (a[k], a[p]) = (a[p], a[k])
            for i in k + 1..4 { a[i] = a[i] * a[k, k] - a[k] }
        }
        y[b] = a
    }
}"""

SWEEPS = """kernel k(x: i64[B, K], mut y: i64[B, K]) {
    var kept = zeros(i64, (B, K))
    elementwise b in B {
        var last = 0
        for k in K {
            last = x[b, k] - last
            kept[b, k] = last
            y[b, k] += last
        }
        for k in K - 2..-1 step -1 { y[b, k] -= kept[b, k] * y[b, k + 1] }
    }
}"""

WINDOWS = """kernel k(x: i64[H, W]) -> (y: i64[(H + 1) // 2, (W + 1) // 2]) {
    elementwise (i, j) in y.shape {
        y[i, j] = max(padded(x, -99)[2 * i - 1 : 2 * i + 2, 2 * j - 1 : 2 * j + 2])
    }
}"""

NEAREST = """kernel k(x: i64[N, D], centres: i64[K, D]) -> (y: i64[N]) {
    parallel i in N { y[i] = argmin([sum(abs(x[i] - centres[c])) for c in K]) }
}"""


def test_rows_that_data_picks(device):
    for x in integers((37, 4, 3)), integers((3, 4, 70)).T:
        expected = x.copy()
        for a in expected:
            for k in range(3):
                p = k + a[k:, k].argmax()
                a[[k, p]] = a[[p, k]]
                a[k + 1 :] = a[k + 1 :] * a[k, k] - a[k]
        np.testing.assert_equal(klc.compile(PIVOTS).k(x, device=device), expected)


def test_sweeps_along_rows_of_each_length(device):
    with compiled_with(preferring(fix_extents=True), SWEEPS) as kernels:
        for length in 5, 6, 40:
            x, whole = integers((71, length)), integers((71, length + 3))
            expected, signs = whole.copy(), (-1) ** np.arange(length)
            kept = (x * signs).cumsum(1) * signs
            expected[:, 1:-2] += kept
            for k in reversed(range(length - 1)):
                expected[:, k + 1] -= kept[:, k] * expected[:, k + 2]
            kernels.k(x, whole[:, 1:-2], device=device)
            np.testing.assert_equal(whole, expected)


def test_a_row_that_is_written_in_part_keeps_the_rest(device):
    source = """kernel k(mut y: i64[B, 5]) {
        elementwise b in B { for k in 5 { if y[b, k] > 0 { y[b, k] = y[b, 0] - k } } }
    }"""
    y = integers((45, 5))
    expected = y.copy()
    for k in range(5):
        expected[:, k] = np.where(expected[:, k] > 0, expected[:, 0] - k, expected[:, k])
    klc.compile(source).k(y, device=device)
    np.testing.assert_equal(y, expected)


def test_strided_windows(device):
    x = integers((23, 77))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1, constant_values=-99), (3, 3))
    np.testing.assert_equal(klc.compile(WINDOWS).k(x, device=device), windows[::2, ::2].max((2, 3)))


def test_a_row_that_is_read_many_times(device):
    x, centres = integers((4099, 11)), integers((40, 11))
    expected = abs(x[:, None] - centres).sum(2).argmin(1)
    np.testing.assert_equal(klc.compile(NEAREST).k(x, centres, device=device), expected)


@pytest.mark.parametrize("arch", [GPU, AVX512])
@pytest.mark.parametrize(
    ("source", "extents"),
    [
        (PIVOTS, {"B": 1 << 20}),
        (SWEEPS, {"B": 1 << 20, "K": 20}),
        (WINDOWS, {"H": 999, "W": 999}),
        (NEAREST, {"N": 1 << 20, "D": 16, "K": 100}),
    ],
    ids=["pivots", "sweeps", "windows", "nearest"],
)
def test_each_iteration_gets_a_lane_and_no_memory(arch, source, extents):
    schedule = scheduled(source, arch, **extents)
    assert "groups" not in chosen(schedule, "mapping")
    assert not spaces(schedule)
    assert not find(planned(source, arch, **extents).body, lane.Reserve)


def test_only_a_long_loop_gets_code_for_one_size():
    assert find(planned(SWEEPS, GPU, B=100, K=20).launches[0].body, For)
    assert not find(planned(SWEEPS, GPU, B=1 << 20, K=20).launches[0].body, For)


def test_a_gpu_thread_takes_one_matrix_in_whole_vectors():
    [launch] = planned(PIVOTS, GPU, B=1 << 20).launches
    assert [op.result.lanes for op in find(launch.body, lane.Read)] == [2] * 6


LONG_ROWS = """kernel k(x: i32[B, N]) -> (y: i32[B, N]) {
    elementwise b in B {
        var last = i32(0)
        for n in N - 1..-1 step -1 {
            last = x[b, n] - 2 * last
            y[b, n] = last
        }
    }
}"""


@pytest.mark.parametrize("length", [48, 77])
def test_walks_along_long_rows(device, length):
    x = integers((37, length)).astype(np.int32)
    expected = x.copy()
    for n in reversed(range(length - 1)):
        expected[:, n] -= 2 * expected[:, n + 1]
    np.testing.assert_equal(klc.compile(LONG_ROWS).k(x, device=device), expected)


@pytest.mark.parametrize(("arch", "lanes"), [(GPU, 4), (AVX512, 16)])
def test_a_walk_moves_whole_vectors(arch, lanes):
    [launch] = planned(LONG_ROWS, arch, B=1 << 18, N=1024).launches
    walk = next(op for op in find(launch.body, For) if not find(op.body, For))
    moves = [*find(walk.body, lane.Read), *find(walk.body, lane.Write)]
    assert {op.place.stride.constant for op in moves} == {4}
    assert {op.result.lanes for op in find(walk.body, lane.Read)} == {lanes}


def test_pixels_that_data_picks(device):
    source = """kernel k(x: f32[M, 3], at: i64[N]) -> (y: f32[N]) {
        elementwise i in N { y[i] = x[at[i], 0] - x[at[i], 1] * x[at[i], 2] }
    }"""
    x, at = integers((19, 3)).astype(np.float32), integers((131,)) + 9
    expected = x[at, 0] - x[at, 1] * x[at, 2]
    np.testing.assert_equal(klc.compile(source).k(x, at, device=device), expected)
