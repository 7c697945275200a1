"""Which kernels treat the items of a batch alike, and apart from each other."""

import pytest

import klc
from klc.lang.analysis.separability import is_separable
from klc.lang.machine import Machine

CALLEE = "kernel twice(x: f32[*B, N]) -> (y: f32[*B, N]) { y = 2 * x }"
HEADER = "kernel k(x: f32[*B, N], w: f32[N]) -> (y: f32[*B, N])"

BODIES = {
    "y = exp(x) * w / sum(w)": True,
    "y = twice(x + 1)": True,
    "parallel b in B { y[b, :] = cumsum(x[b, :]) / sum(x[b, :]) }": True,
    "elementwise (b, n) in (B, N) { y[b, n] = x[b, i64(w[n])] }": True,
    "for step in 3 { y += x }": True,
    "y = x / sum(x)": False,
    "y = x / f32(B)": False,
    "y = x - x[0, :]": False,
    "y = x[::-1, :]": False,
    "y[0, :] = w": False,
    "parallel b in B { y[b, :] = x[b, :] + f32(b) }": False,
    "parallel b in B { y[b, :] = x[b, :] + f32(B) }": False,
    "parallel b in B { y[b, :] = x[b, :] + x[0, :] }": False,
    "parallel b in B { y[b, :] = x[b, b] }": False,
    "parallel b in B { y[b, :] = x[b, :] + sum(x[:, 0]) }": False,
    "y[:, 0] = cumsum(x[:, 0])": False,
    "elementwise b in B { y[b, 0] = plane_sum(x[b, 0]) }": False,
}


@pytest.mark.parametrize(("body", "expected"), BODIES.items())
def test_separability(body, expected):
    program = vars(klc.compile(f"{CALLEE}\n{HEADER} {{ {body} }}"))["__unit__"].program
    assert is_separable(program.instantiate("k", {}, Machine()), "B") == expected
