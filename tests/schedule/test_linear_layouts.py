"""A linear layout says where each element lies, and lowering puts it just there."""

from itertools import product

import numpy as np
import pytest
from schedule.examples import GPU, compiled_with, example, preferring, spaces

from klc.compiler import pipeline
from klc.compiler.schedule.layout.layouts import LoopLayout
from klc.compiler.schedule.layout.linear import (
    COLUMN,
    ROW,
    LinearLayout,
    blocked,
    fragment,
    interleaved,
)
from klc.compiler.schedule.lower.positions import thread_position, vector_position
from klc.lang.ir.builder import Builder
from klc.lang.ir.poly import Poly

LAYOUTS = [
    LoopLayout(blocked(8), width=8),
    LoopLayout(blocked(4, columns=16, rows=8), width=4),
    LoopLayout(blocked(16, columns=64), width=2),
    LoopLayout(interleaved(4, columns=128, rows=2), width=4),
    LoopLayout(interleaved(2, columns=8, rows=4), width=2),
    LoopLayout(fragment(warps=4).in_registers(COLUMN, 4).in_registers(ROW, 2), width=2),
]


def positions(patch):
    return product(range(1 << len(patch.registers)), range(1 << len(patch.threads)))


@pytest.mark.parametrize(
    "patch",
    [
        *(layout.patch for layout in LAYOUTS),
        LinearLayout(3).in_registers(2, 2).in_threads(0, 4).in_threads(2, 8).in_registers(1, 4),
    ],
)
def test_each_element_is_held_once(patch):
    held = [patch.element(r, thread % 32, thread // 32) for r, thread in positions(patch)]
    assert sorted(held) == list(np.ndindex(patch.shape))


def test_the_fragment_is_that_of_the_tensor_cores():
    """The PTX ISA gives this for the totals of `mma.m16n8k16`, and of `wgmma` across four warps."""
    patch = fragment(warps=4).in_registers(COLUMN, 32)
    assert patch.shape == (64, 256)
    for register, lane, warp in product(range(128), range(32), range(4)):
        row = 16 * warp + lane // 4 + 8 * (register // 2 % 2)
        column = 8 * (register // 4) + 2 * (lane % 4) + register % 2
        assert patch.element(register, lane, warp) == (row, column)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lowering_visits_what_the_layout_gives_each_thread(layout):
    builder, patch = Builder(), layout.patch

    def along(axis, thread):
        first = thread_position(builder, layout, axis, Poly.of(thread))
        numbers = map(Poly.of, range(layout.vectors(axis)))
        return [(first + vector_position(builder, layout, axis, n)).constant for n in numbers]

    for thread in range(1 << len(patch.threads)):
        places = product(along(ROW, thread), along(COLUMN, thread), range(layout.width))
        visited = [(row, column + lane * layout.lane_stride) for row, column, lane in places]
        registers = range(1 << len(patch.registers))
        assert sorted(visited) == sorted(
            patch.element(r, thread % 32, thread // 32) for r in registers
        )


SCALED_TILE = """kernel k(x: i32[B, 60, 23], by: i32[60], times: i64) -> (y: i32[B, 60, 23]) {
    parallel b in B {
        var t = x[b] + by[:, None]
        for _ in times { t = t * by[:, None] + i32(arange(23)) }
        y[b] = t - by[:, None]
    }
}"""


@pytest.mark.parametrize("fragments", [False, True])
def test_a_tile_of_two_axes_stays_in_registers(device, fragments):
    chooser = preferring(
        threads=128, width=8, rows_in_turn=False, hold_tiles=True, fragments=fragments
    )
    schedule = pipeline.schedule(*example(SCALED_TILE, GPU, B=3), chooser)
    [grid] = schedule.layouts.values()
    assert spaces(schedule) == {"t": "registers"}
    assert all((loop.patch == fragment(4)) == fragments for loop in grid.loops.values())

    rng = np.random.default_rng(0)
    x, by = rng.integers(-9, 9, (3, 60, 23), np.int32), rng.integers(-9, 9, 60, np.int32)
    expected = x + by[:, None]
    for _ in range(3):
        expected = expected * by[:, None] + np.arange(23)
    with compiled_with(chooser, SCALED_TILE) as kernels:
        np.testing.assert_equal(kernels.k(x, by, 3, device=device), expected - by[:, None])
