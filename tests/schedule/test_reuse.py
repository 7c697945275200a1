"""All-pairs work loads each operand once for several results."""

import numpy as np
import pytest
from schedule.examples import AVX512, GPU, chosen, compiled_with, planned, preferring, scheduled
from schedule.test_shapes import integers

import klc
from klc.compiler.schedule.ops import TileProduct
from klc.lang.elements import Elem
from klc.lang.ir.ops import Compute, Opcode
from klc.lang.ir.traverse import find

pytestmark = pytest.mark.devices_in_turn

DISTANCES = """kernel k(x: f32[N, D], y: f32[M, D]) -> (d: f32[N, M], total: f32) {
    elementwise (i, j) in (N, M) {
        d[i, j] = sum(abs(x[i] - y[j]))
        total += d[i, j]
    }
}"""

NEAREST = """kernel k(x: f32[N, D], y: f32[M, D]) -> (at: i64[N]) {
    parallel i in N { at[i] = argmin([sum(abs(x[i] - y[j])) for j in M]) }
}"""

FORCES = """kernel k(x: f64[N, 3]) -> (f: f64[N, 3]) {
    let d = x[None, :, :] - x[:, None, :]
    f = sum(d * sqrt(sum(d * d, axis = 2))[:, :, None], axis = 1)
}"""

CONVOLUTION = """kernel k[T: bf16 | f32](x: T[C, H, W], w: T[O, C, 3, 3]) -> (y: T[O, H, W]) {
    elementwise (o, i, j) in y.shape {
        y[o, i, j] = sum(w[o] * padded(x)[:, i - 1 : i + 2, j - 1 : j + 2])
    }
}"""


def floats(*shape):
    return (integers(shape) % 7 - 3).astype(np.float32)


@pytest.mark.parametrize("mapping", ["lanes", "groups"])
def test_rows_that_are_left_over(device, mapping):
    x, y = floats(7, 41), floats(41, 37)[::-1].T
    expected = abs(x[:, None] - y).sum(2)
    chooser = preferring(jam=4, transpose=mapping == "lanes", mapping=mapping, split="none")
    with compiled_with(chooser, DISTANCES) as kernels:
        np.testing.assert_equal(tuple(kernels.k(x, y, device=device)), (expected, expected.sum()))


def test_an_inner_loop_keeps_the_first_of_equals(device):
    x, y = floats(45, 35), np.tile(floats(7, 35), (5, 1))
    expected = abs(x[:, None] - y).sum(2).argmin(1)
    with compiled_with(preferring(jam=4, transpose=True), NEAREST) as kernels:
        np.testing.assert_equal(kernels.k(x, y, device=device), expected)


def test_forces(device):
    x = floats(70, 3).astype(np.float64)
    d = x[None] - x[:, None]
    expected = (d * np.linalg.norm(d, axis=2, keepdims=True)).sum(1)
    with compiled_with(preferring(jam=3, mapping="lanes"), FORCES) as kernels:
        np.testing.assert_allclose(kernels.k(x, device=device), expected, rtol=1e-12, atol=1e-11)


@pytest.mark.parametrize("mode", ["", "@fast\n"])
def test_convolutions(device, mode):
    x, w = floats(3, 2, 29), floats(9, 3, 3, 3)
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.einsum("cijrs,ocrs->oij", windows, w)
    with compiled_with(preferring(jam=2, mapping="lanes"), mode + CONVOLUTION) as kernels:
        np.testing.assert_equal(kernels.k(x, w, device=device), expected)


@pytest.mark.parametrize("arch", [GPU, AVX512])
def test_distances_read_a_transposed_copy_for_several_rows(arch):
    for source in DISTANCES, NEAREST:
        schedule = scheduled(source, arch, N=1 << 14, M=1 << 12, D=100)
        assert (chosen(schedule, "transpose"), chosen(schedule, "jam")[0]) == ([True], 8)
        assert "groups" not in chosen(schedule, "mapping")[:1]
    assert True not in chosen(scheduled(DISTANCES, arch, N=4, M=4, D=1000), "transpose")


def test_the_components_of_a_force_share_one_root():
    launches = planned(FORCES, GPU, N=10000).launches
    opcodes = [op.opcode for each in launches for op in find(each.body, Compute)]
    assert opcodes.count(Opcode.SQRT) == 1


@pytest.mark.parametrize("arch", [GPU, AVX512])
def test_only_a_fast_convolution_is_a_product(arch):
    extents = {"C": 64, "H": 200, "W": 56, "O": 64}
    strict, fast = (scheduled(m + CONVOLUTION, arch, Elem.BF16, **extents) for m in ("", "@fast\n"))
    assert chosen(strict, "jam") == [8] and not find(strict.kernel.body, TileProduct)
    assert find(fast.kernel.body, TileProduct)


def test_rows_that_lie_across_their_results(device):
    source = """kernel k(x: f32[M, N]) -> (y: f32[N, M]) {
        parallel j in N { y[j] = x[:, j] - max(x[:, j]) }
    }"""
    x = floats(45, 70)
    np.testing.assert_equal(klc.compile(source).k(x, device=device), (x - x.max(0)).T)
    assert chosen(scheduled(source, AVX512, M=4096, N=4096), "transpose") == [True]
    assert chosen(scheduled(source, AVX512, M=1 << 16, N=1 << 16), "transpose") == [False]


def test_a_quotient_is_not_taken_again_for_each_edge(device):
    source = """kernel k(start: i64[N + 1], to: i64[E], a: f32[N], b: f32[N]) -> (y: f32[N]) {
        let share = a / b
        elementwise v in N { for e in start[v]..start[v + 1] { y[v] += share[to[e]] } }
    }"""
    a, b, to = floats(19), np.full(19, 4, np.float32), integers((57,)) + 9
    y = klc.compile(source).k(np.arange(0, 58, 3), to, a, b, device=device)
    np.testing.assert_equal(y, (a / b)[to].reshape(19, 3).sum(1))
    *_, edges = planned(source, GPU, N=1 << 20, E=1 << 24).launches
    assert Opcode.DIV not in [op.opcode for op in find(edges.body, Compute)]


def test_only_a_fast_sum_fuses_its_products(device):
    source = "kernel k(x: f32[N], y: f32[N]) -> (total: f32) { total = sum(x * y) }"
    x, y = floats(2, 1001)
    assert klc.compile("@fast\n" + source).k(x, y, device=device) == x @ y
    for mode in "", "@fast\n":
        [launch] = planned(mode + source, AVX512, N=1001).launches
        assert (Opcode.FMA in [op.opcode for op in find(launch.body, Compute)]) == bool(mode)
