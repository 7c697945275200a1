"""Faults that random programs have found."""

import numpy as np
import pytest
from schedule.examples import AVX2, AVX512, GPU, compiled_with, example, preferring, scheduled

import klc
from klc.compiler import pipeline

PLANES_IN_A_ROW = """
kernel k(x: i32[M, N]) -> (planes: i32[M, N], total: i64[M]) {
    parallel r in M {
        total[r] = sum(x[r])
        elementwise i in N { planes[r, i] = plane_sum(x[r, i]) }
    }
}
"""


@pytest.mark.parametrize("shape", [(100, 1000), (3, 5000)])
def test_a_plane_stays_together_at_the_end_of_a_long_row(device, shape):
    planes, total = klc.compile(PLANES_IN_A_ROW).k(np.ones(shape, np.int32), device=device)
    last = shape[1] % 32
    assert (planes == [32] * (shape[1] - last) + [last] * last).all()
    assert (total == shape[1]).all()


MIXED_STENCILS = """
kernel k(x: f64[M, N]) -> (y: f64[M, N]) {
    let a = [x[i, j - 2] + x[i, j] + x[i - 2, j] for (i, j) in (M, N)]
    let b = [a[i + 2, j] - a[i - 2, j] + a[i, j - 2] for (i, j) in (M, N)]
    let c = [max(max(b[i + 1, j], b[i, j]), b[i, j + 1]) for (i, j) in (M, N)]
    let d = [clamped(c)[i, j - 1] + clamped(c)[i + 1, j] + c[i, j] for (i, j) in (M, N)]
    let e = [d[i, j] - clamped(d)[i, j - 1] + clamped(d)[i, j + 1] for (i, j) in (M, N)]
    let f = [e[i + 1, j] + e[i, j - 1] + e[i, j] for (i, j) in (M, N)]
    elementwise (i, j) in (8..M - 8, 8..N - 8) { y[i, j] = f[i, j] }
}
"""


def test_a_stencil_with_many_taps_is_not_copied_for_many_lanes():
    """At the usual width it is over 20,000 lines, and the driver takes many seconds."""
    assert pipeline.emit(*example(MIXED_STENCILS, GPU, M=49, N=2090), "ptx").count("\n") < 10_000


SCAN_OF_SINES = """
@associative(identity = -2)
fn by_sin(a: f32, b: f32) -> f32 { return b if sin(b) > sin(a) else a }
kernel k(x: f32[M, 8, 3]) -> (y: f32[M, 8, 3]) {
    elementwise i in M { y[i] = scan(by_sin, x[i], axis = 0) }
}
"""


def test_a_costly_operator_is_not_copied_for_each_element():
    assert pipeline.emit(*example(SCAN_OF_SINES, AVX2, M=77), "grids").count("\n") < 2000


def test_a_bulky_loop_is_offered_no_unrolling():
    def offers(sines):
        source = f"kernel k(x: f32[M]) -> (y: f32[M]) {{ y = {'sin(' * sines}x{')' * sines} }}"
        return [choice.site.name for choice in scheduled(source, AVX2, M=7777).choices]

    assert "unroll" in offers(1) and "unroll" not in offers(20)


DEAD_BRANCH = """
kernel k(x: f64[N, K, K], c: bool, z: f64[N, K + 2]) -> (y: f64[N, K, K]) {
    y = max(x, x[:, :, 1][:, :, None]) if (c if bool(K) else c) else max(z[:, 1 : 1 + K, None], x)
}
"""


def test_a_loop_may_vanish_as_its_axes_merge():
    x, z = np.ones((31, 17, 17)), np.zeros((31, 19))
    d_x, d_z = klc.compile(DEAD_BRANCH).k.gradient()(x, x, False, z)
    assert (d_x == 1).all() and not d_z.any()


SHIFTED_PAIRS = "kernel k(a: i64[N, 4], b: u64[N, 2]) -> (y: u64[N, 2]) { y = b >> a[:, 2:4] }"


def test_a_mask_is_not_taken_from_a_register_that_the_instruction_cannot_name():
    """With AVX-512, the last rows were then left unwritten."""
    a = np.arange(4 * 4099).reshape(-1, 4) % 9
    b = np.broadcast_to(np.arange(2 * 4099, dtype=np.uint64)[::2, None], (4099, 2))
    y = klc.compile(SHIFTED_PAIRS).k(a, b, out=np.ones(b.shape, np.uint64))
    np.testing.assert_array_equal(y, b >> a[:, 2:].astype(np.uint64))


def test_the_stack_is_probed_before_any_register_is_in_use():
    text = pipeline.emit(*example("softmax", AVX512, B=4096, N=4099), "asm")
    before, probe, _ = text.partition("movq\t%rsp, %r11")
    assert probe and "(%rsi)" not in before


def test_a_lane_that_loops_over_merged_axes_writes_all_of_its_row(device):
    source = "kernel k(mut y: i64[N, 2, 3], w: i64[N]) { y += w[:, None, None] }"
    y, w = np.arange(300).reshape(50, 2, 3), np.arange(50)
    expected = y + w[:, None, None]
    with compiled_with(preferring(serial_last_axis=True), source) as kernels:
        kernels.k(y, w, device=device)
    np.testing.assert_array_equal(y, expected)


def test_a_product_of_small_integers_that_runs_as_a_loop(device):
    source = """kernel k(a: u8[M, 40], b: bool[40]) -> (y: i64[M]) {
        elementwise i in M { y[i] = i64(a[i]) @ i64(b) }
    }"""
    a, b = np.arange(33 * 40).reshape(33, 40).astype("u1"), np.arange(40) % 3 == 0
    np.testing.assert_array_equal(klc.compile(source).k(a, b, device=device), a.astype("i8") @ b)


BOTH_HALVES = """kernel k(a: bf16[M, N], b: f16[M, N]) -> (y: f32[M]) {
    parallel i in M { y[i] = max(a[i]) + max(b[i]) }
}"""


def test_one_intrinsic_on_both_kinds_of_half():
    ptx = pipeline.emit(*example(BOTH_HALVES, GPU, M=1000, N=4096), "ptx")
    assert "max.NaN.bf16" in ptx
    assert "max.NaN.f16" in ptx
