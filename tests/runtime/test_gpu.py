"""Arrays that live on a GPU: streams, graphs and late errors."""

import threading
import time
import weakref

import numpy as np
import pytest

import klc
from klc.runtime.python.kernel import Kernel
from klc.runtime.python.timing import copy_bandwidth, time_calls

pytestmark = pytest.mark.gpu

SLOW = 200_000_000
"""GPU cycles: far longer than a call takes."""


@pytest.fixture(scope="module")
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    return torch


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def jax():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        jax = pytest.importorskip("jax")
        if jax.default_backend() != "gpu":
            pytest.skip("this build of JAX has no CUDA")
        yield jax


def test_torch_results_stay_on_the_gpu(ops, torch):
    x = torch.arange(12.0, device="cuda").reshape(3, 4).T[1:].bfloat16()
    for _ in range(4):
        y = ops.plus_one(x)
        assert y.device == x.device and torch.equal(y, x + 1)
    assert ops.plus_one(x[:0]).shape == (0, 3)


def test_a_call_joins_the_current_stream_and_does_not_wait(ops, torch):
    x, side = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    for fill in range(4):
        ops.plus_one(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW)
            x.fill_(fill)
            y = ops.plus_one(x)
            assert fill == 0 or not side.query()
            assert y.tolist() == [fill + 1] * 1000


def test_stream_overrides_the_current_one(ops, torch):
    x, side = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    ops.plus_one(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW)
        x.fill_(4)
    results = [ops.plus_one(x, stream=stream) for stream in (side, side.cuda_stream)]
    side.synchronize()
    assert [y.tolist() for y in results] == [[5] * 1000] * 2


@pytest.mark.parametrize("has_out", [False, True])
def test_torch_arguments_outlive_their_names_on_a_given_stream(ops, torch, has_out):
    side, size = torch.cuda.Stream(), 3 << 20
    for _ in range(5):
        x, out = torch.ones(size, device="cuda"), torch.empty(size, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW)
        y = ops.plus_one(x, out=out if has_out else None, stream=side)
        ops.plus_one(x, out=torch.empty_like(x) if has_out else None, stream=side)
        x.set_()
        others = [torch.full((size,), 7.0, device="cuda") for _ in range(4)]
        side.synchronize()
        assert (y == 2).all() and all((other == 7).all() for other in others)
        del others


def test_cupy_arguments_outlive_their_names_on_a_given_stream(ops, torch, cupy):
    side, size = cupy.cuda.Stream(non_blocking=True), 3 << 20
    for out in (None, cupy.empty(size, "f4")) * 4:
        x = cupy.ones(size, "f4")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
            torch.cuda._sleep(SLOW)
        y = ops.plus_one(x, out=out, stream=side)
        ops.plus_one(x, stream=side)
        del x
        others = [cupy.full(size, 7, "f4") for _ in range(4)]
        side.synchronize()
        assert (y == 2).all() and all((other == 7).all() for other in others)
        del others


def test_held_memory_is_let_go_with_no_further_call_and_spoils_no_capture(ops, torch):
    side, other, graph = torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    x, out = torch.ones(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
    counter = torch.zeros(1, device="cuda").add_(0)
    ops.plus_one(x, out=out)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW)
    ops.plus_one(x, out=out, stream=side)
    held = weakref.ref(x.untyped_storage())
    del x
    assert held() is not None
    with torch.cuda.stream(other):
        graph.capture_begin()
        counter.add_(1)
        deadline = time.monotonic() + 30
        while held() is not None and time.monotonic() < deadline:
            time.sleep(0.01)
        graph.capture_end()
    graph.replay()
    assert held() is None and counter.item() == 1


def test_arguments_outlive_their_names_in_a_branch_of_a_graph(ops, torch):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    y = ops.plus_one(torch.ones(1 << 20, device="cuda"))
    with torch.cuda.graph(graph):
        x = torch.full_like(y, 4)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW)
        ops.plus_one(x, out=y, stream=side)
        del x
        other = torch.full_like(y, 7)
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert (y == 5).all() and (other == 7).all()


@pytest.mark.usefixtures("jax")
def test_a_call_waits_on_its_own_stream_when_cuda_python_has_one_for_each_thread(python):
    printed = python(
        """
        import jax, klc, numpy
        slow = klc.compile('''kernel slow(x: u32[N], n: i64) -> (y: u32[N]) {
            elementwise i in N { var h = x[i]; for _ in n { h = h * 69069 + (h >> 7) }; y[i] = h }
        }''').slow
        for seed in (1, 2, 3):
            x = numpy.full(4, seed, "u4")
            expected = slow(x, 20_000_000).tolist()
            print(slow(jax.numpy.asarray(x), 20_000_000).tolist() == expected)
            print(slow(x, 20_000_000, device="cuda").tolist() == expected)
        """,
        CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1",
    )
    assert printed.split() == ["True"] * 6


def test_an_operator_refuses_to_lose_a_derivative(ops, torch):
    w = torch.ones(2, device="cuda", requires_grad=True)
    with pytest.raises(klc.ArgumentError, match="autograd cannot follow"):
        ops.scale.as_torch_op()(w * 2)
    with pytest.raises(klc.ArgumentError, match="tangent"):
        torch.func.jvp(ops.plus_one.as_torch_op(), (w.detach(),), (w.detach(),))


@pytest.mark.parametrize("warm_ups", [1, 3])
def test_a_graph_replays_calls(ops, torch, warm_ups):
    x, graph = torch.zeros(100_000, device="cuda"), torch.cuda.CUDAGraph()
    plus_one, add, total = (Kernel(ops.__unit__, name) for name in ("plus_one", "add", "total"))
    for _ in range(warm_ups):
        total(add(plus_one(x), 2.0))
    with torch.cuda.graph(graph):
        y = plus_one(x)
        s = total(add(y, 2.0))
    for value in (5, 7):
        x.fill_(value)
        graph.replay()
        assert (y[-1].item(), s.item()) == (value + 1, (value + 3) * 100_000)


def test_a_failed_check_is_reported_later_and_once(ops, torch):
    x = torch.ones(4, device="cuda")
    bad, good = (torch.tensor([index], dtype=torch.int32, device="cuda") for index in (77, 1))
    for _ in range(3):
        ops.gather(x, bad)
        with pytest.raises(klc.KernelError, match="77"):
            klc.synchronize()
        ops.gather(x, bad)
        torch.cuda.synchronize()
        with pytest.raises(klc.KernelError, match="77"):
            ops.plus_one(x)
        assert ops.gather(x, good).tolist() == [1]
        klc.synchronize()


def test_arrays_are_moved_only_on_request(ops, torch):
    x, host = torch.ones(2, device="cuda"), np.ones(2, np.float32)
    with pytest.raises(klc.ArgumentError, match="`b` is on the CPU, but `a` is on cuda:0"):
        ops.add(x, host)
    with pytest.raises(klc.ArgumentError, match="`a` is on cuda:0, but `device` says cpu"):
        ops.add(x, x, device="cpu")
    assert ops.add(host, x, device="cuda").is_cuda
    assert ops.add(x, [1, 2]).tolist() == [2, 3]
    with pytest.raises(klc.DeviceError, match="there is no cuda:99"):
        ops.add(host, host, device="cuda:99")


def test_a_new_thread_needs_no_set_up(ops):
    results = []
    thread = threading.Thread(target=lambda: results.append(ops.add(1, [2], device="cuda")))
    thread.start()
    thread.join()
    assert results[0].tolist() == [3]


def test_running_out_of_memory_leaves_the_gpu_usable(ops, torch):
    with pytest.raises(klc.DeviceError, match="out of memory"):
        ops.plus_one(torch.ones(1, device="cuda").expand(2**40))
    assert ops.add(1, [2], device="cuda").tolist() == [3]


def test_an_operator_compiles_into_one_graph(ops, torch):
    plus_one, x = ops.plus_one.as_torch_op(), torch.arange(8.0, device="cuda")
    compiled = torch.compile(lambda x: plus_one(x * 2) * 3, fullgraph=True)
    assert torch.equal(compiled(x), (x * 2 + 1) * 3)


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_cupy(ops, cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.arange(1 << 22, dtype=cupy.float32)[::-2]
        y = ops.plus_one(x)
        assert isinstance(y, cupy.ndarray) and bool((y == x + 1).all())
    z = ops.plus_one(y, stream=stream)
    stream.synchronize()
    assert bool((z == x + 2).all())


def test_two_frameworks_on_two_streams_are_ordered(ops, torch, cupy):
    a, b, side = (
        cupy.ones(1000, cupy.float32),
        torch.zeros(1000, device="cuda"),
        torch.cuda.Stream(),
    )
    ops.add(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW)
        b.fill_(4)
        assert ops.add(a, b).tolist() == [5] * 1000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax(ops, jax, dtype):
    x = jax.numpy.arange(6, dtype=dtype).reshape(2, 3) * 2
    y = ops.plus_one(x)
    assert isinstance(y, jax.Array) and y.devices() == x.devices() and y.dtype == x.dtype
    assert (y * 2).tolist() == [[2, 6, 10], [14, 18, 22]]
    assert ops.plus_one(x[:0]).shape == (0, 3)


def test_an_unknown_framework_gets_a_dlpack_array(ops, torch):
    class Foreign:
        tensor = torch.arange(3.0, device="cuda")
        __dlpack__, __dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    assert torch.from_dlpack(ops.plus_one(ops.plus_one(Foreign()))).tolist() == [2, 3, 4]


def test_timing_runs_on_resident_data(ops):
    timing = time_calls(ops.plus_one, {"x": np.zeros(1000, np.float32)}, "cuda", seconds=0)
    assert timing.moved == 8000 and timing.median > 0
    assert copy_bandwidth("cuda", seconds=0) > 0
