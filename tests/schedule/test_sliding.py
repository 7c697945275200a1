"""Windows whose taps an inner loop walks, with no test for each while they lie in their row."""

import numpy as np
import pytest
from schedule.examples import AVX2, GPU, chosen, compiled_with, planned, preferring, scheduled

from klc.compiler.lane.ops import Read
from klc.lang.ir.traverse import find

pytestmark = pytest.mark.devices_in_turn


def kernel(statement):
    return f"""kernel k(x: i32[N], r: i64, s: i64) -> (y: i64[N]) {{
        elementwise i in N {{ {statement} }}
    }}"""


def padded(x, at):
    return x[at] if 0 <= at < len(x) else 0


CLIPPED = "y[i] = sum(x[max(i - r, 0) : min(i + r + 1, N)])"
WINDOWS = {
    "for a in r { y[i] += padded(x)[i + s - a] * a }": lambda x, i, r, s: sum(
        padded(x, i + s - a) * a for a in range(r)
    ),
    "y[i] = sum(clamped(x)[i + s : i + s + r])": lambda x, i, r, s: sum(
        x[min(max(i + s + a, 0), len(x) - 1)] for a in range(r)
    ),
    "for a in -r..r + 1 { if 0 <= i + 3 * a < N { y[i] += x[i + 3 * a] } }": lambda x, i, r, s: sum(
        padded(x, i + 3 * a) for a in range(-r, r + 1)
    ),
    "for a in min(r, i + 1) { y[i] += x[i - a] }": lambda x, i, r, s: sum(x[i::-1][:r]),
    "for a in min(r, N) { y[i] += x[(i - a) % N] }": lambda x, i, r, s: sum(
        np.roll(x, ~i)[::-1][:r]
    ),
    CLIPPED: lambda x, i, r, s: sum(x[max(i - r, 0) : i + r + 1]),
}


@pytest.mark.parametrize("statement", WINDOWS)
def test_windows_of_any_length_and_place(device, statement):
    x = np.random.default_rng(0).integers(100, size=301, dtype="i4")
    chooser = preferring(sliding=True, mapping="lanes", width=4, windows=False)
    with compiled_with(chooser, kernel(statement)) as module:
        for r, s in (4, 0), (0, 0), (19, -7), (9, 250), (320, 3):
            expected = [WINDOWS[statement](x, i, r, s) for i in range(len(x))]
            np.testing.assert_array_equal(module.k(x, r, s, device=device), expected, f"{r}, {s}")


@pytest.mark.parametrize("statement", WINDOWS)
def test_within_the_row_each_tap_is_a_whole_load(statement):
    [launch] = planned(kernel(statement), AVX2, N=1 << 20, r=4).launches
    first = next(op for op in find(launch.body, Read) if op.place.is_read_only_global)
    assert first.result.lanes > 1
    assert (first.mask, first.place.offset.lanes) == (None, 1)


def test_taps_whose_last_has_wrapped_back_into_the_row(device):
    statement = "for a in r { y[i] += padded(x)[i + 4 * a]; if a == s { break } }"
    x = np.arange(301, dtype="i4")
    with compiled_with(preferring(sliding=True, width=4), kernel(statement)) as module:
        found = module.k(x, 2**62 + 1, 20, device=device)
    np.testing.assert_array_equal(found, [x[i::4][:21].sum() for i in range(len(x))])


@pytest.mark.parametrize("arch", [AVX2, GPU])
def test_each_lane_takes_a_clipped_window(arch):
    assert chosen(scheduled(kernel(CLIPPED), arch, N=1 << 20, r=4), "mapping") == ["lanes"]
