"""Strided accesses that lie side by side move as whole vectors."""

import numpy as np
import pytest
from schedule.examples import AVX2, GPU, chosen, planned, scheduled

import klc
from klc.compiler.lane import ops as lane
from klc.lang.ir.ops import If
from klc.lang.ir.traverse import blocks, find

SQUARES = "kernel k(x: c64[N]) -> (y: c64[N]) { y = x * x }"
TURNS = """kernel k[T: number, const K](x: T[N, K]) -> (y: T[N, K]) {
    elementwise i in N {
        @unroll
        for c in K { y[i, c] = T(x[i, (c + 1) % K] + c) }
    }
}"""


@pytest.mark.parametrize("arch", [GPU, AVX2])
def test_complex_numbers_move_in_whole_vectors(arch):
    [launch] = planned(SQUARES, arch, N=1 << 20).launches
    interior, _ = blocks(find(launch.body, If)[0])
    reads, writes = find(interior, lane.Read), find(interior, lane.Write)
    assert {op.place.stride.constant for op in (*reads, *writes)} == {4}
    assert max(op.result.lanes for op in reads) >= 4 <= max(op.lanes for op in writes)


@pytest.mark.parametrize(("dtype", "fields"), [("u1", 3), ("f4", 4), ("i8", 9)])
def test_records_with_a_tail_and_with_gaps(dtype, fields, device):
    kernel = klc.compile(TURNS).k
    wide = np.random.default_rng(0).integers(0, 100, (531, fields + 1)).astype(dtype)
    for x in wide[:, 1:].copy(), wide[:, 1:]:
        expected = np.roll(x, -1, 1) + np.arange(fields)
        np.testing.assert_array_equal(kernel(x, device=device), expected)


MIRROR = "kernel k[T: number](x: T[H, W, 3]) -> (y: T[H, W, 3]) { y = flip(x, 1) }"
MIRRORED_STORE = "kernel k[T: number](x: T[H, W, 3]) -> (y: T[H, W, 3]) { y[:, ::-1] = x }"
QUARTER_TURN = """kernel k[T: number](x: T[H, W, 3]) -> (y: T[W, H, 3]) {
    y = flip(permute(x, (1, 0, 2)), 0)
}"""


def test_records_that_run_backward_move_in_whole_vectors():
    [launch] = planned(MIRROR, AVX2, H=1000, W=1024).launches
    assert {op.place.stride.constant for op in find(launch.body, lane.Read)} == {4}


@pytest.mark.parametrize("arch", [GPU, AVX2])
def test_records_are_transposed_through_tiles(arch):
    assert chosen(scheduled(QUARTER_TURN, arch, H=1000, W=1000), "stage") == [True]


@pytest.mark.parametrize(("dtype", "width"), [("u1", 80), ("u1", 77), ("f8", 77)])
def test_pictures_that_are_mirrored_and_turned(dtype, width, device):
    x = np.random.default_rng(0).integers(0, 256, (67, width, 3)).astype(dtype)
    for source, expected in (
        (MIRROR, x[:, ::-1]),
        (MIRRORED_STORE, x[:, ::-1]),
        (QUARTER_TURN, np.rot90(x)),
    ):
        np.testing.assert_array_equal(klc.compile(source).k(x, device=device), expected)


def test_a_read_is_not_moved_over_a_write(device):
    source = """kernel k(mut x: i32[N, 2]) {
        elementwise i in N {
            x[i, 1] = x[i, 0] + 1
            x[i, 0] = x[i, 1] * 2
        }
    }"""
    x = np.arange(2 * 67, dtype=np.int32).reshape(-1, 2)
    expected = (x[:, :1] + 1) * [2, 1]
    klc.compile(source).k(x, device=device)
    np.testing.assert_array_equal(x, expected)
