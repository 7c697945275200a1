"""The table of kinks and ties in docs/gradients.md."""

import numpy as np
import pytest
from gradient.interpreted import interpret

import klc

KINKS = {
    "where": ("s = sum(where(x > 0, sqrt(x), 0))", [4, 0, -1, np.nan], [0.25, 0, 0, 0]),
    "where, named": ("let r = log(x); s = sum(where(x > 0, r, 0))", [4, 0, -1, 1], [0.25, 0, 0, 1]),
    "if": ("let r = 1 / x[1]; if x[0] > 0 { s = x[0] } else { s = r }", [1, 0, 0, 0], [1, 0, 0, 0]),
    "not taken": ("s = sum(sqrt(x)[:2])", [4, 1, 0, -1], [0.25, 0.5, 0, 0]),
    "two tied": ("s = max(x[0], x[1]) + min(x[2], x[3])", [1, 1, 2, 2], [0.5] * 4),
    "many tied": ("s = 3 * max(x) + min(x)", [5, 5, 1, 5], [1, 1, 1, 1]),
    "tied sums": ("s = max(sum(reshape(x, (2, 2)), axis = 1))", [1, 2, 2, 1], [0.5] * 4),
    "loser": ("s = max(sqrt(x))", [0, 4, 1, 1], [0, 0.25, 0, 0]),
    "zeros": ("s = abs(x[0]) + nn.relu(x[1]) + x[2] ** 0 + hypot(x[3], x[3])", [0] * 4, [0] * 4),
    "power": ("s = x[0] ** x[1] + x[2] ** x[3]", [0, 0, 0, 2], [0] * 4),
    "clamp": ("s = sum(clamp(x, 1, 2))", [0, 1, 2, 3], [0, 1, 1, 0]),
    "equal bounds": ("s = sum(clamp(x[:3], x[3], x[3]))", [0, 0, 2, 1], [0, 0, 0, 3]),
    "steps": ("s = sum(floor(x) + round(x) + sign(x) + (x > 0) + i32(x))", [1] * 4, [0] * 4),
    "casts": ("s = f16(x[0]) + bf16(x[1]) + f32(x[2]) + f8e4m3(x[3])", [0.1] * 4, [1] * 4),
    "prod": ("s = prod(x)", [2, 0, 3, 4], [0, 24, 0, 0]),
    "cumprod": ("s = sum(cumprod(x))", [2, 0, 3, 4], [1, 32, 0, 0]),
    "broadcast": ("s = sum(broadcast(x, (3, 4))) + x[0]", [1] * 4, [4, 3, 3, 3]),
    "clamped": ("s = sum([clamped(x)[i - 2] for i in 7])", [1] * 4, [3, 1, 1, 2]),
    "repeated": ("s = sum(x[[1, 1, 3, 1]])", [1] * 4, [0, 3, 0, 1]),
    "overwritten": ("var t = sqrt(x); t[1] = 5; s = sum(t)", [4, 0, 1, 1], [0.25, 0, 0.5, 0.5]),
    "carried": ("s = 1; for _ in i64(x[1]) { s *= x[0] }", [2, 5, 0, 0], [80, 0, 0, 0]),
}


@pytest.mark.parametrize("name", KINKS)
def test_the_convention(name):
    body, x, wanted = KINKS[name]
    kernel = klc.compile(f"import nn\nkernel k(x: f64[4]) -> (s: f64) {{ {body} }}").k
    [found] = interpret(kernel.gradient(), {"d_s": 1.0, "x": np.float64(x)})
    assert found.tolist() == wanted


def test_narrow_gradients_add_up_in_the_wide_type(device):
    kernel = klc.compile(
        """kernel k(w: f16[1], x: f16[2], at: i64[N]) -> (y: f16[N]) { y = w + x[at] }"""
    ).k
    ones, at = np.ones(4096, np.float16), np.zeros(4096, np.int64)
    d_w, d_x = kernel.gradient()(ones, ones[:1], ones[:2], at, device=device)
    assert (d_w.tolist(), d_x.tolist()) == ([4096], [4096, 0])


def test_only_a_read_that_gets_a_gradient_can_fail():
    kernel = klc.compile(
        """kernel k(x: f32[N], at: i64[M], limit: i64) -> (y: f32[M]) {
            y = where(at < limit, x[at] * x[at], 0)
        }"""
    ).k.gradient()
    ones, at = np.ones(2, np.float32), np.array([1, 9])
    assert kernel(ones, ones, at, 2).tolist() == [0, 2]
    with pytest.raises(klc.KernelError, match=r"index \[9\] is outside `x`"):
        kernel(ones, ones, at, 10)
