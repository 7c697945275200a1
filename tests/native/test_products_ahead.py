"""Products in code that was compiled ahead, and in a CUDA graph."""

import ctypes

import numpy as np
import pytest
from native.calling import exported, program_of, python_frames, tensor
from schedule.units import BF16, integers

import klc
from klc.compiler import pipeline
from klc.compiler.abi.build import compile_simulation
from klc.compiler.abi.slots import Address, Stride
from klc.compiler.abi.targets import TARGETS
from klc.compiler.export import variants_of
from klc.compiler.export.function import CFunction
from klc.compiler.schedule.ops import TileProduct
from klc.lang.ir.traverse import contains
from klc.runtime.call.ahead import build_module
from klc.runtime.code.unit import unit_from_text
from klc.runtime.code.variants import holds
from klc.runtime.host import host_arch

SOURCE = """
kernel layer(x: bf16[M, K], w: bf16[N, K], bias: f32[N]) -> (y: f32[M, N]) {
    y = max(x @ w.T + bias, 0)
}
"""
SHAPES = [(130, 72, 136), (33, 40, 0), (1, 17, 1001)]


def assert_layer(layer, shapes=SHAPES):
    """`layer(x, w, bias, y)` gives `y` as a NumPy array."""
    for rows, columns, depth in shapes:
        x, w, bias = integers((rows, depth)), integers((columns, depth)), integers(columns, "f4")
        y = layer(x, w, bias, np.full((rows, columns), np.nan, np.float32))
        np.testing.assert_array_equal(y, np.maximum(x.astype("f8") @ w.astype("f8").T + bias, 0))


def module_for(arch, folder):
    build_module(unit_from_text(SOURCE), folder / "layer.klm", [arch])
    return klc.load(folder / "layer.klm").layer


def test_a_module_on_the_cpu_compiles_nothing(tmp_path):
    layer = module_for(host_arch(), tmp_path)

    def call(x, w, bias, y):
        assert "compile_variant" not in python_frames(layer, x, w, bias, out=y)[1]
        return y

    assert_layer(call, [shape for shape in SHAPES if min(shape) > 0])


def test_an_export_on_the_cpu(cc, tmp_path):
    function = exported(SOURCE, tmp_path)["layer"]

    def call(*arrays):
        assert function(*map(tensor, arrays)).message == b""
        return arrays[-1]

    assert_layer(call)


@pytest.mark.huge
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_variants_of_an_export_for_a_gpu_in_the_simulator(arch):
    program = program_of(SOURCE)
    function = CFunction("layer", program.signatures["layer"], {})
    variants = variants_of(program, function, TARGETS[arch], TARGETS[host_arch()], [])
    assert contains(pipeline.distributed(program, variants[0].request)[0].body, TileProduct)

    def call(x, w, bias, y):
        slots = dict(zip("MNK", (*y.shape, x.shape[1]), strict=True))
        for name, array in {"x": x, "w": w, "bias": bias, "y": y}.items():
            slots |= {Stride(name, axis): stride for axis, stride in enumerate(array.strides)}
            slots[Address(name)] = array.ctypes.data
        compiled = next(each for each in variants if holds(each.variant.needs, slots))
        assert compile_simulation(program, compiled.request).run(slots) is None
        return y

    assert_layer(call)


def on_gpu(array):
    torch = pytest.importorskip("torch")
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).cuda().view(torch.bfloat16)
    return torch.from_numpy(array).cuda()


@pytest.fixture
def gpu_arch():
    from klc.runtime.devices import cuda

    return cuda.gpu(0).arch


@pytest.mark.gpu
def test_a_module_on_a_gpu(gpu_arch, tmp_path):
    layer = module_for(gpu_arch, tmp_path)
    assert_layer(
        lambda *arrays: layer(*map(on_gpu, arrays[:3]), out=on_gpu(arrays[3])).cpu().numpy(),
        [*SHAPES, (4096, 4096, 512)],
    )


@pytest.mark.gpu
def test_an_export_on_a_gpu(cc, gpu_arch, tmp_path):
    function = exported(SOURCE, tmp_path, arch=gpu_arch)["layer"]

    def call(*arrays):
        moved = [*map(on_gpu, arrays)]
        pairs = zip(arrays, moved, strict=True)
        tensors = [tensor(like, data=each.data_ptr(), device_type=2) for like, each in pairs]
        assert function(*tensors, ctypes.c_void_p()).message == b""
        return moved[-1].cpu().numpy()

    assert_layer(call, [*SHAPES, (4096, 4096, 512)])


@pytest.mark.gpu
def test_a_graph_replays_a_product_on_new_values():
    torch = pytest.importorskip("torch")
    layer = klc.compile(SOURCE).layer

    def call(*arrays):
        *inputs, y = (torch.zeros_like(on_gpu(each)) for each in arrays)
        layer(*inputs, out=y)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            layer(*inputs, out=y)
        for each, values in zip(inputs, arrays, strict=False):
            each.copy_(on_gpu(values))
        graph.replay()
        return y.cpu().numpy()

    # The second splits its depth, and so needs scratch.
    assert_layer(call, [(2048, 2048, 512), (128, 128, 65536)])
