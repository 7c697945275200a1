"""Tensors that a call may leave out, from KL, Python, a module and the command line."""

import inspect

import numpy as np
import pytest

import klc
from klc.runtime.call.ahead import build_module
from klc.runtime.code import variants
from klc.runtime.code.unit import unit_from_text
from klc.runtime.host import host_arch

SOURCE = """
fn shifted(x: f32[N], by: f32[N] = None, extra: f32[K] = None) {
    return (x if by is None else x + by) + K
}

kernel affine(x: f32[N], bias: f32[N] = None, mut copy: f32[M] = None) -> (y: f32[N]) {
    y = shifted(2 * x, bias) + 100 * M
    if copy is not None { copy = x[0] }
}
"""
X = np.arange(1, 12, dtype=np.float32)


@pytest.fixture(scope="module")
def affine():
    return klc.compile(SOURCE).affine


def test_every_form_of_call_agrees_with_numpy(affine, device):
    for _ in range(3):  # The later rounds take the native entry.
        copy = np.zeros(3, np.float32)
        for args, kwargs, expected in [
            ((X,), {}, 2 * X),
            ((X, X[::-1]), {}, 2 * X + X[::-1]),
            ((X, None), {}, 2 * X),
            ((X,), {"bias": None}, 2 * X),
            ((X,), {"bias": X}, 3 * X),
            ((X, None, copy), {}, 2 * X + 300),
            ((X, X, None), {}, 3 * X),
        ]:
            np.testing.assert_array_equal(affine(*args, **kwargs, device=device), expected)
        np.testing.assert_array_equal(copy, [1, 1, 1])


def test_one_that_is_given_is_checked_and_a_required_one_is_required(affine):
    with pytest.raises(klc.ArgumentError, match=r"`bias` must have shape \[N\]"):
        affine(X, X[1:])
    with pytest.raises(klc.ArgumentError, match="`x` must be an array"):
        affine(None)
    assert inspect.signature(affine).parameters["bias"].default is None


def test_a_module_has_code_with_and_without_it(tmp_path, monkeypatch):
    source = "kernel k(x: f32[1], b: f32[1] = None) -> (y: f32[1]) { y = x if b is None else b }"
    build_module(unit_from_text(source), tmp_path / "k.klm", [host_arch()])
    monkeypatch.delattr(variants, "compile_variant")
    k = klc.load(tmp_path / "k.klm").k
    assert (k(X[:1])[0], k(X[:1], X[1:2])[0]) == (1, 2)
