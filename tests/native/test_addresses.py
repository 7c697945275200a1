"""Code that was compiled ahead gives the same bits wherever its tensors lie."""

import ctypes

import numpy as np
import pytest
from native.calling import exported, program_of, tensor

import klc
from klc.compiler.abi.build import compile_simulation
from klc.compiler.abi.slots import Address, Stride
from klc.compiler.abi.targets import TARGETS
from klc.compiler.export import variants_of
from klc.compiler.export.function import CFunction
from klc.runtime.call.ahead import build_module
from klc.runtime.code.unit import unit_from_text
from klc.runtime.code.variants import holds
from klc.runtime.host import host_arch

SOURCE = """
kernel weigh(x: f32[B, N]) -> (y: f32[B, N]) {
    parallel b in B { y[b] = x[b] * sum(x[b]) }
}
"""
SHIFTS = [(0, 0), (0, 1), (1, 0), (2, 4)]
"""Of the input and the output, in elements from a cache line."""


def placed(values, shift):
    memory = np.empty(values.size + 32, np.float32)
    moved = memory[-memory.ctypes.data % 64 // 4 + shift :][: values.size].reshape(values.shape)
    moved[...] = values
    return moved


def assert_same_bits(weigh, shape, place=placed):
    """`weigh(x, y)` gives `y` as a NumPy array."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    first = None
    for x_shift, y_shift in SHIFTS:
        y = weigh(place(x, x_shift), place(np.zeros_like(x), y_shift))
        first = y if first is None else first
        assert np.array_equal(y, first), (x_shift, y_shift)
    assert np.allclose(first[:99], x[:99] * x[:99].sum(1, np.float64)[:, None], atol=1e-3)


def module_for(arch, folder):
    build_module(unit_from_text(SOURCE), folder / "weigh.klm", [arch])
    return klc.load(folder / "weigh.klm").weigh


def test_a_module_on_the_cpu(tmp_path):
    weigh = module_for(host_arch(), tmp_path)
    assert_same_bits(lambda x, y: weigh(x, out=y), (65536, 128))


def test_the_variants_of_an_export_for_a_gpu_in_the_simulator():
    program = program_of(SOURCE)
    function = CFunction("weigh", program.signatures["weigh"], {})
    variants = variants_of(program, function, TARGETS["sm_80"], TARGETS[host_arch()], [])
    chosen = set()

    def weigh(x, y):
        slots = dict(zip("BN", x.shape, strict=True))
        for name, array in {"x": x, "y": y}.items():
            slots |= {Stride(name, axis): stride for axis, stride in enumerate(array.strides)}
            slots[Address(name)] = array.ctypes.data
        compiled = next(each for each in variants if holds(each.variant.needs, slots))
        chosen.add(compiled.symbol)
        assert compile_simulation(program, compiled.request).run(slots) is None
        return y

    assert_same_bits(weigh, (2, 2048))
    assert len(chosen) > 1


def placed_on_gpu(values, shift):
    torch = pytest.importorskip("torch")
    moved = torch.empty(values.size + shift, device="cuda")[shift:].view(values.shape)
    return moved.copy_(torch.from_numpy(values))


@pytest.mark.gpu
def test_a_module_on_a_gpu(tmp_path):
    weigh = module_for("sm_80", tmp_path)
    for shape in [(65536, 128), (4096, 4096), (50, 1000)]:
        assert_same_bits(lambda x, y: weigh(x, out=y).cpu().numpy(), shape, placed_on_gpu)


@pytest.mark.gpu
def test_an_export_on_a_gpu(cc, tmp_path):
    function = exported(SOURCE, tmp_path, arch="sm_80")["weigh"]

    def weigh(x, y):
        like = np.empty(x.shape, np.float32)
        tensors = [tensor(like, data=each.data_ptr(), device_type=2) for each in (x, y)]
        assert function(*tensors, ctypes.c_void_p()).message == b""
        return y.cpu().numpy()

    assert_same_bits(weigh, (500, 2048), placed_on_gpu)
