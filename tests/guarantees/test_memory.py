"""No kernel touches memory outside its arrays, even when a check fails.

On the CPU the arrays lie against guard pages. The simulator checks each access itself.
"""

import functools

import numpy as np
import pytest
from fuzz.arrays import FILLER, Layout, guarded
from fuzz.elements import STORED
from numpy.testing import assert_array_equal

import klc

SOURCE = """
kernel tails[T: number](x: T[N]) -> (mirror: T[N], odd: T[N], top: T, padding: T[N]) {
    mirror = x[::-1]
    elementwise i in N {
        if i % 2 == 1 { odd[i] = x[i] }
    }
    top = max(x)
    padding = padded(x, 7)[1 : N + 1]
}
kernel gather[T: number](x: T[N], at: i64[K]) -> (y: T[K]) { y = padded(x, 7)[at] }
kernel copy[T: number](x: T[N]) -> (y: T[N]) { y = x }

kernel read(x: i32[N], at: i64[K]) -> (y: i32[K]) { y = x[at] }
kernel write(x: i32[N], at: i64[K]) -> (y: i32[N]) { unordered(y)[at] = x[0] }
kernel count(x: i32[N], at: i64[K]) -> (y: atomic[i32][N]) {
    elementwise i in K { y[at[i]] += x[0] }
}
kernel in_a_reduction(x: i32[N], at: i64[K]) -> (y: i64) { y = sum(x[at]) }
kernel in_a_scan(x: i32[N], at: i64[K]) -> (y: i64[K]) { y = cumsum(x[at]) }
kernel in_a_plane(x: i32[N], at: i64[K]) -> (y: i32[K]) {
    elementwise i in K { y[i] = plane_sum(x[at[i]]) }
}
kernel in_a_tile(x: i32[N], at: i64[K]) -> (y: i64[3]) {
    parallel r in 3 {
        var tile = x + i32(r)
        tile += tile[::-1]
        y[r] = sum(tile[at])
    }
}
kernel as_a_slice(x: i32[N], at: i64[K]) -> (y: i64[K]) {
    parallel i in K { y[i] = sum(x[: at[i] + 1]) + x[at[i]] }
}
kernel before_an_endless_loop(x: i32[N], at: i64[K]) -> (y: i32[K]) {
    elementwise i in K {
        while x[at[i]] == 0 { y[i] += 1 }
    }
}
kernel asserted(x: i32[N], at: i64[K]) -> (y: i32[K]) {
    elementwise i in K {
        assert in_bounds(x, at[i]), "outside"
        y[i] = x[at[i]]
    }
}
"""
SIZES = ["u8", "bf16", "f32", "i64"]


@functools.cache
def kernels():
    return klc.compile(SOURCE)


@pytest.mark.parametrize("elem", SIZES)
@pytest.mark.parametrize("at_start", [False, True])
def test_tails(device, elem, at_start):
    for length in 1, 3, 65, 67, 127:
        x = guarded(np.arange(length).astype(STORED[elem]), at_start)
        mirror, odd, padding = (guarded(x, at_start) for _ in range(3))
        top = guarded(x[0, ...], at_start)
        kernels().tails(x, out=(mirror, odd, top, padding), device=device)
        assert mirror.tolist() == x.tolist()[::-1]
        assert odd.tolist() == [i * (i % 2) for i in range(length)]
        assert (top, padding.tolist()) == (length - 1, [*range(1, length), 7])


@pytest.mark.parametrize("elem", SIZES)
@pytest.mark.parametrize("at_start", [False, True])
def test_a_gather_reads_only_its_elements(device, elem, at_start):
    x = guarded(np.arange(5).astype(STORED[elem]), at_start)
    at = guarded(np.array([4, 0, 5, -1, 1 << 32, -(1 << 63), (1 << 63) - 1] * 5), at_start)
    assert kernels().gather(x, at, device=device).tolist() == [4, 0, 7, 7, 7, 7, 7] * 5


@pytest.mark.parametrize("elem", SIZES)
@pytest.mark.parametrize("step", [2, -3])
def test_a_strided_store_spares_the_gaps(device, elem, step):
    x = np.arange(37).astype(STORED[elem])
    y, memory = Layout((0,), (step,)).place(np.zeros_like(x))
    kernels().copy(x, out=y, device=device)
    assert y.tolist() == x.tolist()
    assert (memory != FILLER).sum() == y.nbytes


@pytest.mark.parametrize(
    "name",
    [
        "read",
        "write",
        "count",
        "in_a_reduction",
        "in_a_scan",
        "in_a_plane",
        "in_a_tile",
        "as_a_slice",
        "before_an_endless_loop",
        "asserted",
    ],
)
@pytest.mark.parametrize("count", [5, 20_001])
def test_a_failed_check_touches_nothing_and_leaves_the_device_usable(device, name, count):
    kernel, x = getattr(kernels(), name), guarded(np.arange(1, 8, dtype=np.int32))
    good = np.arange(count) % 7
    wanted = kernel(x, good, device=device)
    for position, index in (0, 7), (count // 2, -1), (count - 1, 1 << 32):
        at = guarded(good)
        at[position] = index
        with pytest.raises(klc.KernelError, match=r"<source>:\d+"):
            kernel(x, at, out=guarded(wanted), device=device)
            klc.synchronize()
    assert_array_equal(kernel(x, good, device=device), wanted)
