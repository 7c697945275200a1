"""Chains of lazy stencils give NumPy's values, with work and code in proportion to their length."""

import cProfile
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from passes.lowering import elaborated

import klc
from klc.compiler.passes.sequence import PASSES
from klc.lang.ir.traverse import walk

pytestmark = pytest.mark.devices_in_turn


def shifted(a, down, right, mode):
    """`a[i + down, j + right]`, with the edge that `np.pad` calls `mode`."""
    return np.pad(a, 1, mode)[1 + down :, 1 + right :][: a.shape[0], : a.shape[1]]


def total(mode, *taps):
    return lambda a: sum(shifted(a, *tap, mode) for tap in taps)


ROW = (0, -1), (0, 0), (0, 1)
CROSS = (-1, 0), (1, 0), (0, -1), (0, 1)
STAGES = {
    "clamped": ("clamped(a)[i, j - 1] + a[i, j] + clamped(a)[i, j + 1]", total("edge", *ROW)),
    "padded": ("padded(a)[i, j - 1] + a[i, j] + padded(a)[i, j + 1]", total("constant", *ROW)),
    "2-D": (
        " + ".join(f"clamped(a)[i + {down}, j + {right}]" for down, right in CROSS),
        total("edge", *CROSS),
    ),
    "window": ("sum(padded(a)[i, j - 1 : j + 2])", total("constant", *ROW)),
    "periodic": ("a[i, (j + 1) % N] + a[(i + M - 1) % M, j]", total("wrap", (0, 1), (-1, 0))),
    "branch": (
        "a[i, j - 1] + a[i, j + 1] if 0 < j < N - 1 else 0",
        lambda a: np.pad(a[:, :-2] + a[:, 2:], ((0, 0), (1, 1))),
    ),
}
CHAINS = {name: [text] for name, (text, _) in STAGES.items()}
CHAINS["mixed"] = [text for text, _ in STAGES.values()]
CHAINS["checked"] = ["a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1]"]
CHAINS["gathered"] = ["a[i, j] + a[i, x[0, j]]"]


def chain(elements, length, in_place=False):
    stages = itertools.islice(itertools.cycle(elements), length)
    lets = "".join(f"let a = [{each} for (i, j) in (M, N)]\n" for each in stages)
    if in_place:
        return f"kernel f(mut x: i64[M, N]) {{\nlet a = x\n{lets}x = a\n}}"
    return f"kernel f(x: i64[M, N]) -> (y: i64[M, N]) {{\nlet a = x\n{lets}y = a\n}}"


def after_passes(kernel):
    for _, run in PASSES:
        kernel = run(kernel)
    return kernel


@pytest.mark.parametrize("name", CHAINS)
def test_the_code_for_a_stage_is_bounded(name):
    kernel = after_passes(elaborated(chain(CHAINS[name], 50)))
    assert len(list(walk(kernel.body))) < 50 * 200


def calls(source):
    kernel = elaborated(source)
    with cProfile.Profile() as profile:
        after_passes(kernel)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(("name", "in_place"), [("clamped", False), ("mixed", True)])
def test_three_times_the_stages_take_under_four_times_the_work(name, in_place):
    short, long = (calls(chain(CHAINS[name], length, in_place)) for length in (18, 54))
    assert long < 4 * short


@pytest.mark.parametrize(("names", "length"), [(["clamped"], 14), (list(STAGES), 7)])
def test_a_chain_gives_the_right_values(names, length, device):
    expected = x = np.random.default_rng(0).integers(-9, 10, (5, 19))
    for name in itertools.islice(itertools.cycle(names), length):
        expected = STAGES[name][1](expected)
    kernel = klc.compile(chain([STAGES[name][0] for name in names], length)).f
    assert_array_equal(kernel(x, device=device), expected)
