"""A loop's own total, with ascending positions or in 32 bits, gives what the reduction would."""

import numpy as np
import pytest
from schedule.examples import AVX2, GPU, at_random, chosen, compiled_with, scheduled

import klc
from klc.lang.elements import Elem
from klc.lang.ir.ops import Accumulate
from klc.lang.ir.traverse import find

pytestmark = pytest.mark.devices_in_turn

POSITIONS = """
kernel k(x: f32[M, N]) -> (across: i64[M], down: i64[N], whole: i64) {
    across = argmax(x, axis = 1)
    down = argmin(x, axis = 0)
    whole = argmax(x)
}
"""


def with_ties(shape):
    """Some rows and columns hold only the worst value, and some have NaNs."""
    x = np.random.default_rng(0).integers(-2, 3, shape).astype("f4")
    x[::3], x[:, ::5] = -np.inf, np.inf
    x[3::6], x[4::7, 6::4] = -np.inf, np.nan
    return x


@pytest.mark.parametrize(("seed", "shape"), list(enumerate([(37, 301), (4200, 10), (9, 4099)])))
def test_the_first_best_wins(device, seed, shape):
    with compiled_with(at_random(seed, lambda _: seed % 2), POSITIONS) as module:
        for x in with_ties(shape), np.full(shape, -np.inf, "f4"):
            found = module.k(x, device=device)
            np.testing.assert_equal(found, (x.argmax(1), x.argmin(0), x.argmax()))


def test_no_element_has_no_position(device):
    across, _, whole = klc.compile(POSITIONS).k(np.zeros((3, 0), "f4"), device=device)
    assert [*across, whole] == [-1] * 4


@pytest.mark.huge("sim")
def test_a_sum_of_small_integers_may_pass_32_bits(device):
    squares = klc.compile("kernel k(x: u8[M, N]) -> (y: i64[M]) { y = sum(x * x, axis = 1) }").k
    for length in 33_025, 33_026, 70_000:
        x = np.full((70, length), 255, "u1")
        np.testing.assert_array_equal(squares(x, device=device), 255 * 255 * length)


def totals(term, arch, length):
    source = f"kernel k(x: u8[M, N]) -> (y: i64[M]) {{ y = {term} }}"
    updates = find(scheduled(source, arch, M=4096, N=length).kernel.body, Accumulate)
    return updates[0].operator.elems


@pytest.mark.parametrize("arch", [GPU, AVX2])
def test_totals_are_narrow_while_they_fit(arch):
    assert totals("sum(x, axis = 1)", arch, 1 << 23) == (Elem.I32,)
    assert totals("sum(x, axis = 1)", arch, 1 << 24) == (Elem.I64,)
    assert totals("argmax(x, axis = 1)", arch, 1 << 24) == (Elem.I32, Elem.U32)
    assert totals("argmax(x, axis = 1)", arch, 1 << 32) == (Elem.I32, Elem.U64)


def test_a_mask_has_no_more_lanes_than_a_register_has_bytes():
    source = "kernel k(x: u8[M, N]) -> (y: bool[M]) { y = any(x == 7, axis = 1) }"
    assert chosen(scheduled(source, AVX2, M=4096, N=4096), "width") == [32]


@pytest.mark.parametrize(("length", "mapping"), [(10, "lanes"), (1000, "groups")])
def test_each_lane_finds_the_best_of_a_short_row(length, mapping):
    source = "kernel k(x: f32[M, N]) -> (y: i64[M]) { y = argmax(x, axis = 1) }"
    assert chosen(scheduled(source, AVX2, M=1 << 20, N=length), "mapping") == [mapping]
