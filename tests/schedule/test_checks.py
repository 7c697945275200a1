"""Checks leave inner loops, and still fail just when the program needs what is not there."""

import numpy as np
import pytest
from schedule.examples import GPU, scheduled

import klc
from klc.compiler.schedule.loops import tiles_in
from klc.compiler.schedule.ops import LaneLoop
from klc.lang.elements import Elem
from klc.lang.ir.ops import Check
from klc.lang.ir.traverse import contains, find

SEGMENTS = """kernel k(x: f32[N], start: i64[B + 1]) -> (y: f32[B]) {
    parallel b in B { y[b] = sum(x[start[b] : start[b + 1]]) }
}"""

PAGED = """kernel k(q: f32[B, 4, D], pages: f32[P, 8, D], table: i64[B], seen: i64[B])
    -> (y: f32[B, 4, 8]) {
    parallel b in B {
        y[b] = where(arange(8) < seen[b], q[b] @ transpose(pages[table[b]]), -1)
    }
}"""


def test_a_slice_that_data_bounds_is_checked_at_its_ends(device):
    kernel, x = klc.compile(SEGMENTS).k, np.arange(100, dtype="f4")
    assert kernel(x, np.array([0, 3, 3, 100]), device=device).tolist() == [3, 0, 4947]
    assert kernel(x, np.array([200, 200]), device=device).tolist() == [0]
    for ends in [0, 101], [-1, 5]:
        with pytest.raises(klc.KernelError, match="outside `x`"):
            kernel(x, np.array(ends), device=device)
    loops = find(scheduled(SEGMENTS, GPU, N=1 << 20, B=1 << 10).kernel.body, LaneLoop)
    assert loops and not contains(tuple(loops), Check)


def test_a_missing_page_matters_only_if_it_is_seen(device):
    numbers, kernel = np.random.default_rng(0), klc.compile(PAGED).k
    q, pages = (numbers.integers(-3, 4, s).astype("f4") for s in ((2, 4, 19), (3, 8, 19)))
    found = kernel(q, pages, np.array([2, 9]), np.array([5, 0]), device=device)
    np.testing.assert_array_equal(found[0, :, :5], q[0] @ pages[2, :5].T)
    assert (found[0, :, 5:] == -1).all() and (found[1] == -1).all()
    with pytest.raises(klc.KernelError, match=r"\[9, 0, 0\] is outside `pages`"):
        kernel(q, pages, np.array([2, 9]), np.array([5, 1]), device=device)


def test_a_tile_that_can_fail_in_one_way_keeps_no_records():
    tiles = tiles_in(scheduled(PAGED, GPU, B=64, D=64, P=64).kernel.body)
    assert {tile.elem for tile in tiles} == {Elem.F32}
