"""Checking and the passes do work in proportion to the source. Work is counted in calls."""

import cProfile

import pytest
from passes.lowering import elaborated

from klc.compiler.passes.sequence import PASSES

LANE = "elementwise i in N {{ var v = x[i]\n{}\ny[i, 0] = v }}"

SHAPES = {
    "clamps": (LANE, "v = min(max(v + 1, s), N - {k})"),
    "checked reads": (LANE, "v += x[i + {k}]"),
    "owned writes": ("elementwise i in N {{ {} }}", "y[i + {k} * N, 0] = x[i]"),
    "diamonds": ("let t = x\n{}\ny[0] = t", "let t = (t + 1) ^ (t >> {k})"),
    "a let that outlives writes": ("let old = y[0, 1:]\n{}", "y[{k} + 1, 0] = old[0]"),
}


def work(frame, line, count):
    body = frame.format("\n".join(line.format(k=k) for k in range(count)))
    with cProfile.Profile() as profile:
        kernel = elaborated(f"kernel f(x: i64[N], s: i64, mut y: i64[M, N]) {{ {body} }}")
        for _, run in PASSES:
            kernel = run(kernel)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", SHAPES)
def test_four_times_the_lines_take_under_five_times_the_work(name):
    work(*SHAPES[name], 1)  # Loads what is loaded once.
    assert work(*SHAPES[name], 160) < 4.8 * work(*SHAPES[name], 40)
