"""Statements over the same elements read them once, and short axes need no lanes of their own."""

import numpy as np
import pytest
from schedule.examples import AVX512, GPU, chosen, compiled_with, planned, preferring, scheduled
from schedule.test_mechanisms import accesses

import klc
from klc.compiler.lane import ops as lane

pytestmark = pytest.mark.devices_in_turn

MOMENTS = "kernel k(x: f32[M]) -> (y: f32[3]) { y = [sum(x), sum(x * x), max(x)] }"
BOUNDS = """kernel k(x: f32[M, N]) -> (low: f32[N], where_high: i64[N]) {
    low = min(x, axis = 0)
    where_high = argmax(x, axis = 0)
}"""
BIAS = """kernel k(x: f32[M, N]) -> (y: f32[M, N], total: f32[N], top: f32[N]) {
    y = max(x, 0)
    total = sum(max(x, 0), axis = 0)
    top = max(x, axis = 0)
}"""
RESIDUAL = """kernel k(x: f32[M, N]) -> (y: f32[M, N], z: f32[M, N]) {
    y = x + 1
    z = y - max(y, axis = 1, keepdims = true)
}"""
EXPECTED = {
    BOUNDS: lambda x: (x.min(0), x.argmax(0)),
    BIAS: lambda x: (x.clip(0), x.clip(0).sum(0), x.max(0)),
    RESIDUAL: lambda x: (x + 1, x - x.max(1, keepdims=True)),
}


def integers(*shape):
    return np.random.default_rng(0).integers(-50, 50, shape).astype("f4")


@pytest.mark.parametrize("arch", [GPU, AVX512])
@pytest.mark.parametrize("source", [MOMENTS, *EXPECTED], ids=range(4))
def test_one_launch_reads_the_input(source, arch):
    launches = planned(source, arch, M=100_000, N=256).launches
    assert sum(bool(accesses(launch, lane.Read, "x")) for launch in launches) == 1


def test_several_totals_of_one_vector(device):
    x = integers(5003)
    expected = [x.sum(), (x * x).sum(), x.max()]
    np.testing.assert_array_equal(klc.compile(MOMENTS).k(x, device=device), expected)


@pytest.mark.parametrize("source", EXPECTED, ids=range(3))
@pytest.mark.parametrize("shape", [(331, 70), (4999, 3)])
def test_merged_statements(source, shape, device):
    x = integers(*shape)
    np.testing.assert_equal(klc.compile(source).k(x, device=device), EXPECTED[source](x))


def test_a_reduction_that_needs_another_waits_for_it(device):
    source = """kernel k(mut x: f32[M, N]) -> (y: f32[N]) {
        x -= min(x, axis = 0)
        y = sum(x, axis = 0) - max(x - sum(x, axis = 0), axis = 0)
        x += flip(x, 0)
    }"""
    x = integers(131, 9)
    shifted = x - x.min(0)
    y = klc.compile(source).k(x, device=device)
    np.testing.assert_equal((x, y), (shifted + shifted[::-1], 2 * shifted.sum(0) - shifted.max(0)))


def test_a_merged_statement_may_overwrite_its_input():
    x = integers(331, 70)
    expected = EXPECTED[BIAS](x)
    results = x, np.empty(70, "f4"), np.empty(70, "f4")
    source = BIAS.replace("    y = max(x, 0)\n", "").replace("\n}", "\n    y = max(x, 0)\n}")
    np.testing.assert_equal(klc.compile(source).k(x, out=results), expected)


@pytest.mark.parametrize("arch", [GPU, AVX512])
def test_lanes_lie_along_the_points_and_not_their_coordinates(arch):
    assert chosen(scheduled(BOUNDS, arch, M=100_000, N=3), "jam_channels") == [True]
    assert chosen(scheduled(BOUNDS, arch, M=100_000, N=30), "jam_channels") == []


def test_products_of_coordinates(device):
    source = "kernel k(x: f32[B, M, 3]) -> (y: f32[B, 3, 3]) { y = permute(x, (0, 2, 1)) @ x }"
    x = integers(2, 1031, 3)
    np.testing.assert_array_equal(klc.compile(source).k(x, device=device), x.mT @ x)


def test_the_items_of_a_list_are_made_side_by_side(device):
    source = "kernel k(x: f32[M, N]) -> (y: f32[3, M, N]) { y = [x, flip(x, 0), x * x] }"
    assert chosen(scheduled(source, GPU, M=999, N=999), "jam") == [3]
    x = integers(19, 37)
    np.testing.assert_array_equal(klc.compile(source).k(x, device=device), [x, x[::-1], x * x])


def test_a_cpu_keeps_a_polynomial_in_registers_but_walks_rows_in_turn():
    source = """kernel k(x: f32[M, N], c: f32[M]) -> (y: f32[N]) requires M > 0 {
        for i in M { y = y * x[ROW] + c[i] }
    }"""
    for row, is_moved in (("0", True), ("i", False)):
        schedule = scheduled(source.replace("ROW", row), AVX512, M=100, N=1 << 20)
        assert chosen(schedule, "interchange") == [is_moved]


@pytest.mark.parametrize("split", ["pieces", "bands"])
def test_columns_that_are_split_still_store_each_element(split, device):
    x = integers(203, 37)
    with compiled_with(preferring(split=split), BIAS) as kernels:
        np.testing.assert_equal(kernels.k(x, device=device), EXPECTED[BIAS](x))
