"""LLVM aborts the process when it is given invalid IR, even if its own optimiser made that."""

import re
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding as llvm

import klc
from klc.compiler.abi.targets import TARGETS
from klc.compiler.llvm import toolchain
from klc.compiler.llvm.writer import Code, LLVMModule, Reg, Type

SUITE = (Path(__file__).parents[2] / "benchmarks" / "suite.kl").read_text()
FILLED_BACKWARD = """
kernel k[T: i32 | i64 | f32](b: T[B, 4, 4]) -> (y: T[B, 4, 4]) {
    elementwise q in B { y[q] = T(cumsum((y[q] + 1) @ b[q], axis = 0, reverse = true)) }
}
"""


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_a_tile_that_is_filled_backward_is_optimised(device, dtype):
    b = np.random.default_rng(0).integers(-9, 9, (37, 4, 4)).astype(dtype)
    expected = (np.ones_like(b) @ b)[:, ::-1].cumsum(1)[:, ::-1]
    np.testing.assert_array_equal(klc.compile(FILLED_BACKWARD).k(b, device=device), expected)


def joining(target):
    """A module that stores the high half of a tile, then the low half, and loads both."""
    code, half = Code(LLVMModule(target)), Type("i64").by(4)
    tile, memory = code.allocate_bytes(64, 16), Reg(Type("ptr"), "%memory")
    high = code.load(half, memory)
    code.store(high, code.advance(tile, 32))
    code.store(code.op("mul", high, high), tile)
    code.store(code.load(half.by(8), tile), memory)
    code.do("ret void")
    code.define(f"void @join({memory})")
    return str(code.module)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_marker_keeps_a_tile_valid_and_in_registers(target):
    assert "alloca" not in toolchain.optimised(target, joining(target))


def test_without_the_marker_the_module_is_compiled_another_way():
    """When this gives no warning, LLVM is mended, and the marker can go."""
    target = TARGETS["x86-64-v3"]
    unmarked = re.sub(r".*llvm\.lifetime.*\n", "", joining(target))
    with pytest.warns(RuntimeWarning, match="does not dominate"):
        assert "join:" in toolchain.assembly(target, unmarked)


def spoil(module, _target):
    """Gives a function a linkage that only a variable may have."""
    function = next(each for each in module.functions if not each.is_declaration)
    function.linkage = llvm.Linkage.common


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("spoiled", [["_optimise"], ["_optimise", "_tidy"]], ids="+".join)
@pytest.mark.parametrize("name", ["softmax", "stencil", "transposed"])
def test_every_other_way_gives_the_same_bits(device, name, spoiled, monkeypatch):
    x = np.random.default_rng(0).standard_normal((70, 203), np.float32)
    expected = getattr(klc.compile(SUITE), name)(x, device=device)
    for pipeline in spoiled:
        monkeypatch.setattr(toolchain, pipeline, spoil)
    with pytest.warns(RuntimeWarning, match="optimises less"):
        result = getattr(klc.compile(f"{SUITE}# Not cached: {spoiled}"), name)(x, device=device)
    np.testing.assert_array_equal(result, expected)
