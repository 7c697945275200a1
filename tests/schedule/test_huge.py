"""Very long kernels take cheaper roads through the compiler, to the same results."""

from pathlib import Path

import numpy as np
import pytest

import klc
from klc.compiler import pipeline
from klc.compiler.llvm import toolchain
from klc.compiler.schedule import loops

SUITE = (Path(__file__).parents[2] / "programs" / "suite.kl").read_text()


@pytest.mark.parametrize("name", ["softmax", "stencil", "transposed", "column_sum"])
def test_the_quick_pipeline_gives_the_same_bits(device, name, monkeypatch):
    x = np.random.default_rng(0).integers(-9, 9, (70, 203)).astype(np.float32)
    if name == "softmax":
        x[:] = x > 0
        x[x == 0] = -np.inf
    expected = getattr(klc.compile(SUITE), name)(x, device=device)
    monkeypatch.setattr(toolchain, "HUGE_FUNCTION", 0)
    monkeypatch.setattr(loops, "_BULKY", 0)
    result = getattr(klc.compile(SUITE + "# Not in the cache."), name)(x, device=device)
    np.testing.assert_array_equal(result, expected)


def test_too_many_operations_are_refused(monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_OPERATIONS", 10)
    kernels = klc.compile("kernel too_long(x: f32[N]) -> (y: f32[N]) { y = exp(x) }")
    with pytest.raises(klc.CompileError, match="program-limit"):
        kernels.too_long(np.ones(100, np.float32))
