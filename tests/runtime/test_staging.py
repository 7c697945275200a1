"""Copies to and from a GPU, against a mock of the driver whose device memory is the host's."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import klc
from klc.runtime.call.arguments import sort_arguments
from klc.runtime.call.binding import bind
from klc.runtime.call.staging import staged
from klc.runtime.devices import cuda
from klc.runtime.python.kernel import internals


class MockGpu:
    services = SimpleNamespace(take_failure=lambda: None, has_memory_pools=True)
    temporary = cuda.CudaDevice.temporary

    def __init__(self):
        self.live, self.capturing = {}, False

    def is_capturing(self, stream):
        return self.capturing

    def holds(self, address, size):
        return any(0 <= address - at <= len(block) - size for at, block in self.live.items())

    def call(self, function, *arguments, stream):
        match function, *arguments:
            case "cuMemAllocAsync", size:
                block = np.full(size + 256, 0xAB, np.uint8)
                block = block[-block.ctypes.data % 256 :][:size]
                self.live[block.ctypes.data] = block
                return block.ctypes.data
            case "cuMemFreeAsync", address:
                del self.live[address]
            case "cuMemcpyHtoDAsync" | "cuMemcpyDtoHAsync", target, source, size:
                assert self.holds(target if "HtoD" in function else source, size)
                ctypes.memmove(target, source, size)
            case _:
                assert function == "cuStreamSynchronize"
        return None


@pytest.fixture
def gpu(monkeypatch):
    mock = MockGpu()
    monkeypatch.setattr(cuda, "gpu", lambda index: mock)
    yield mock
    assert not mock.live


def bound(kernel, *args, **kwargs):
    signature, _ = internals(kernel)
    return bind(signature, sort_arguments(signature, args, {**kwargs, "device": "cuda"}))


@pytest.mark.parametrize(
    "cut",
    [
        lambda whole: whole,
        lambda whole: whole.T[::-1],
        lambda whole: whole[1:, ::-2],
        lambda whole: whole[:, 3],
        lambda whole: whole[:0],
        lambda whole: whole.view(np.uint8)[:, 1:-3].view(np.uint32),
    ],
)
def test_views_go_there_and_back_and_their_gaps_are_spared(ops, gpu, cut):
    x, whole, expected = (np.arange(60, dtype=np.uint32).reshape(6, 10) * k for k in (1, 7, 7))
    cut(expected)[...] = cut(x) + 1
    with staged(bound(ops.plus_one, cut(x), out=cut(whole))) as views:
        for view in views.values():
            low, high = view.reach
            assert view.is_aligned and (low == high or gpu.holds(view.address + low, high - low))
        views["y"].as_bits()[...] = views["x"].as_bits() + 1
    assert_array_equal(whole, expected)


def test_the_very_same_view_is_copied_once(ops, gpu):
    x = np.ones(8, np.float32)
    with staged(bound(ops.add, x, x, out=x)) as views:
        assert views["a"] == views["b"] == views["y"] and len(gpu.live) == 1


def test_a_failed_call_copies_nothing_back(ops, gpu):
    out = np.zeros(8, np.float32)
    with pytest.raises(KeyboardInterrupt), staged(bound(ops.plus_one, np.ones(8, "f4"), out=out)):
        raise KeyboardInterrupt
    assert not out.any()


def test_host_arrays_cannot_be_captured(ops, gpu):
    gpu.capturing = True
    with pytest.raises(klc.DeviceError, match="cannot capture"):
        call = bound(ops.plus_one, np.ones(1, np.float32))
        staged(call).__enter__()
