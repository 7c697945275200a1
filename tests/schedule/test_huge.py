"""Very long kernels take cheaper roads through the compiler, to the same results."""

from pathlib import Path

import numpy as np
import pytest

import klc
from klc.compiler import limits
from klc.compiler.llvm import toolchain
from klc.compiler.schedule.policy import Policy

SUITE = (Path(__file__).parents[2] / "benchmarks" / "suite.kl").read_text()


@pytest.mark.parametrize("name", ["softmax", "stencil", "transposed", "column_sum"])
def test_the_quick_pipeline_gives_the_same_bits(device, name, monkeypatch):
    x = np.random.default_rng(0).integers(-9, 9, (70, 203)).astype(np.float32)
    if name == "softmax":
        x[:] = x > 0
        x[x == 0] = -np.inf
    expected = getattr(klc.compile(SUITE), name)(x, device=device)
    monkeypatch.setattr(toolchain, "HUGE_FUNCTION", 0)
    monkeypatch.setattr(Policy, "bulky_body", 0)
    result = getattr(klc.compile(SUITE + "# Not in the cache."), name)(x, device=device)
    np.testing.assert_array_equal(result, expected)


def test_too_many_operations_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPERATIONS", 10)
    kernels = klc.compile("kernel too_long(x: f32[N]) -> (y: f32[N]) { y = exp(x) }")
    with pytest.raises(klc.CompileError, match="program-limit"):
        kernels.too_long(np.ones(100, np.float32))


def test_the_longest_loop_still_fails_its_check():
    source = "kernel k(x: f32[N], n: i64) -> (y: f32[N]) { elementwise i in n { y[i] = x[i] } }"
    with pytest.raises(klc.KernelError):
        klc.compile(source).k(np.ones(5, np.float32), 2**63 - 1)


def test_countless_empty_rows_take_no_time(device):
    kernels = klc.compile(
        "kernel k(x: f32[M, N]) -> (y: f32[M, N], s: f32) { y = x + 1; s = sum(x) }"
    )
    y, s = kernels.k(np.zeros((2**40, 0), np.float32), device=device)
    assert (y.shape, s) == ((2**40, 0), 0)
