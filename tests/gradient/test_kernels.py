"""A gradient as a kernel: its signature, and the ways to reach and run it."""

import pickle

import numpy as np
import pytest
from typer.testing import CliRunner

import klc
from klc.cli.main import app

SOURCE = """
import nn

kernel scale[T: float, const K = 2](x: T[*B, N], d_y: T[N], a: wide(T) = 3) -> (y: T[*B, N], n: i64)
    requires N >= K {
    y = K * a * x * x * d_y
    n = N
}

kernel back = gradient(scale, wrt = (a, x))
kernel of_library = gradient(nn.softmax)
"""
X, W = np.float32([[1, 2], [3, 4]]), np.float32([1, 10])


def test_the_signature():
    assert klc.compile(SOURCE).back.__doc__.splitlines()[0] == (
        "kernel back[T: float, const K = 2](d_y_: T[*B, N], x: T[*B, N], d_y: T[N], a: wide(T) = 3)"
        " -> (d_a: wide(T), d_x: T[*B, N]) requires N >= K"
    )


def test_from_python_and_through_a_pickle():
    scale = klc.compile(SOURCE).scale
    assert scale.gradient("x") is scale.gradient(("x",))
    second = pickle.loads(pickle.dumps(scale.gradient("x").gradient("x")))
    ones = np.ones_like(X)
    assert second(ones, ones, X, W).tolist() == [[12, 120]] * 2


@pytest.mark.parametrize("wrt", ["z", (), ("x", 3)])
def test_a_wrong_name_is_refused(wrt):
    with pytest.raises(klc.ArgumentError, match="must name some of"):
        klc.compile(SOURCE).scale.gradient(wrt)


def test_a_refusal_comes_before_any_call():
    kernel = klc.compile("kernel k(x: f32[N]) -> (y: f32[N]) { y = bitcast(i32, x) }").k
    with pytest.raises(klc.CompileError, match=r"not-differentiable(.|\n)*<source>:1:42"):
        kernel.gradient()


def test_from_the_command_line_and_a_module(tmp_path):
    source, module = tmp_path / "ops.kl", tmp_path / "ops.klm"
    source.write_text(SOURCE)

    def run(*words):
        result = CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return result.output

    assert "y = K * a" in run("inspect", source, "back", "-D", "T=f32")
    assert "parallel b in B" in run("inspect", source, "of_library", "-D", "T=f32")
    run("compile", source, "-k", "back", "-D", "T=f32", "--emit", "object", "-o", tmp_path / "b.o")
    assert "d_x" in (tmp_path / "b.h").read_text()
    run("compile", source, "-k", "scale", "-D", "T=f32", "-o", module)
    d_a, d_x = klc.load(module).scale.gradient(("a", "x"))(np.ones_like(X), X, W)
    assert (d_a, d_x.tolist()) == (420, [[12, 240], [36, 480]])


def test_with_nothing_to_differentiate(device):
    back = klc.compile(SOURCE).back
    d_a, d_x = back(X[:0], X[:0], W, device=device)
    assert (d_a, d_x.shape) == (0, (0, 2))
