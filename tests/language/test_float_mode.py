"""Constants, folding and the simulator ignore the floating-point mode that the caller has set."""

import ctypes
import platform
from contextlib import contextmanager

import numpy as np
import pytest

import klc

LIBM = ctypes.CDLL(None)

# Which 32-bit word of `fenv_t` controls the arithmetic, and the bits of each mode in it.
WORD, MODES = {
    "x86_64": (7, {"flush": 0x8040, "upward": 0x4000, "downward": 0x2000}),
    "aarch64": (0, {"flush": 1 << 24, "upward": 1 << 22, "downward": 1 << 23}),
}[platform.machine()]

SOURCE = """
const SMALL = exp(f32(-100))
const THIRDS = f32([1, -1]) / 3

kernel k(w: f64[1], x: f32[2]) -> (a: f64[3], b: f32[7]) {
    a = [w[0] + 1e-310, f64(1e-300) * 1e-10, f64(1) / 3]
    b = [SMALL, THIRDS[0], THIRDS[1], f32(1e-30) * 1e-10, 1e-40, x[0] * 1e-10, x[1] / 3]
}
"""


def control_word():
    LIBM.fegetenv(environment := (ctypes.c_uint32 * 16)())
    return environment[WORD]


@contextmanager
def mode(name):
    saved, changed = (ctypes.c_uint32 * 16)(), (ctypes.c_uint32 * 16)()
    LIBM.fegetenv(saved)
    changed[:] = saved
    changed[WORD] |= MODES[name]
    LIBM.fesetenv(changed)
    try:
        yield
        assert control_word() & MODES[name] == MODES[name], "the caller's mode was not restored"
    finally:
        LIBM.fesetenv(saved)


@pytest.mark.parametrize("name", MODES)
def test_the_first_compile_and_run_give_ieee_results(name, device):
    w, x = np.zeros(1), np.float32([1e-30, 1])
    tiny, third = x[0] * np.float32(1e-10), np.float32(1) / np.float32(3)
    with mode(name):
        # The comment makes it a new source to the cache.
        a, b = klc.compile(f"{SOURCE}# {name} {device}").k(w, x, device=device)
    assert a.tolist() == [1e-310, 1e-300 * 1e-10, 1 / 3]
    assert (
        b.tolist() == np.float32([np.exp(-100), third, -third, tiny, 1e-40, tiny, third]).tolist()
    )
