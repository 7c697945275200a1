"""PyTorch, JAX and plain DLPack, on the CPU."""

import gc
import weakref

import numpy as np
import pytest

import klc
from klc.runtime.arrays.view import DTYPE_NAMES


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def jax():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


class Foreign:
    """An array that speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldForeign(Foreign):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("wrap", [Foreign, OldForeign])
def test_dlpack_arrays_are_shared_and_then_let_go(ops, wrap):
    x = np.arange(6, dtype=np.float32)
    ops.scale(wrap(x[::-2]))
    assert ops.plus_one(wrap(x)).tolist() == [1, 3, 3, 7, 5, 11]
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_dlpack_says_what_is_read_only_or_elsewhere(ops):
    with pytest.raises(klc.ArgumentError, match="read-only"):
        ops.scale(Foreign(np.frombuffer(bytes(8), np.float32)))
    elsewhere = Foreign(np.zeros(1))
    elsewhere.__dlpack_device__ = lambda: (10, 0)
    with pytest.raises(klc.ArgumentError, match="neither the CPU nor an NVIDIA GPU"):
        ops.copy(elsewhere)


@pytest.mark.parametrize("name", DTYPE_NAMES.values())
def test_every_type_comes_back_as_it_went(ops, torch, jax, name):
    tensor = torch.tensor([0, 1, 1]).to(getattr(torch, name))
    copy = ops.copy_complex if tensor.is_complex() else ops.copy
    y = copy(tensor)
    assert (type(y), y.dtype, y.tolist()) == (torch.Tensor, tensor.dtype, [0, 1, 1])
    assert copy(Foreign(tensor)).tolist() == [0, 1, 1]
    with jax.enable_x64(True):
        y = copy(jax.numpy.asarray(np.array([0, 1, 1]).astype(name)))
    assert isinstance(y, jax.Array)
    assert (y.dtype.name, y.tolist()) == (name, [0, 1, 1])


def test_torch_views_work_on_each_device(ops, torch, device):
    x = torch.arange(12.0).reshape(3, 4).T[1:]
    assert torch.equal(ops.plus_one(x, device=device), x + 1)


def test_a_large_torch_result_is_an_ordinary_tensor(ops, torch):
    y = ops.plus_one(torch.zeros(1024, 1025))
    assert y.is_contiguous() and y._base is None and y.data_ptr() % 64 == 0
    assert torch.equal(y, torch.ones(1024, 1025))


def test_a_large_torch_result_can_be_resized(ops, torch):
    x = torch.zeros(1 << 20)
    for _ in range(4):
        y = ops.plus_one(x).resize_(1 << 21)
        assert torch.equal(y[: 1 << 20], x + 1)


def test_a_gradient_is_never_silently_cut(ops, torch):
    x = torch.ones(3, requires_grad=True)
    with torch.no_grad():
        for _ in range(3):
            assert ops.plus_one(x).tolist() == [2, 2, 2]
    assert ops.plus_one(x).requires_grad
    with pytest.raises(klc.ArgumentError, match="`x` requires grad"):
        ops.plus_one(x, out=torch.ones(3))


def test_autograd_notices_a_write(ops, torch):
    x = torch.ones(3)
    for version in range(1, 5):
        ops.scale(x)
        assert x._version == version
    product = (torch.ones(3, requires_grad=True) * x).sum()
    ops.plus_one(torch.ones(3), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_inference_mode_tensors_can_be_written(ops, torch):
    with torch.inference_mode():
        x = torch.ones(2)
        for _ in range(3):
            ops.scale(x)
    assert x.tolist() == [8, 8]


def test_tensors_that_are_not_what_their_memory_says_are_refused(ops, torch):
    from torch._subclasses.fake_tensor import FakeTensorMode

    strange = {
        "lazily negated": torch.ones(2, dtype=torch.complex64).conj().imag,
        "sparse": torch.ones(2).to_sparse(),
        "is on meta": torch.ones(2, device="meta"),
        "no memory of its own": FakeTensorMode().from_tensor(torch.ones(2)),
    }
    for message, tensor in strange.items():
        with pytest.raises(klc.ArgumentError, match=message):
            ops.plus_one(tensor, out=torch.ones(2))
    with pytest.raises(klc.ArgumentError, match="share their memory"):
        ops.scale(torch.ones(1).expand(3))


def test_operators_pass_pytorchs_own_checks(ops, torch):
    x = torch.arange(6.0)
    checks = ("test_schema", "test_faketensor")
    for kernel, args, kwargs in [
        (ops.add, (x[:, None], x), {}),
        (ops.halves, (x,), {}),
        (ops.scale, (x.clone(),), {}),
        (ops.times, (x.int(),), {"K": 2}),
        (ops.filled, (3, 0.5), {"T": "f64"}),
    ]:
        report = torch.library.opcheck(kernel.as_torch_op(), args, kwargs, test_utils=checks)
        assert set(report.values()) == {"SUCCESS"}


def test_torch_compile_keeps_one_graph_for_every_size(ops, torch):
    from torch._dynamo.testing import CompileCounterWithBackend

    halves, scale, head = (each.as_torch_op() for each in (ops.halves, ops.scale, ops.head))
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def step(x):
        scale(x, 3.0)
        low, high = halves(x + 1)
        return head(low * high, low.shape[0] - 1)

    for size in (8, 20):
        x = torch.arange(float(size))
        low, high = (3 * x + 1).chunk(2)
        assert torch.equal(step(x), (low * high)[:-1])
        assert torch.equal(x, 3 * torch.arange(float(size)))
    assert counter.frame_count == 1


# Dynamo warns of each cached function that it traces, and a call of a kernel meets several.
@pytest.mark.filterwarnings("error:Dynamo")
def test_torch_compile_breaks_its_graph_at_out_and_traces_no_more_of_klc(torch):
    from torch._dynamo.testing import CompileCounter

    source = "kernel double(x: f32[N]) -> (y: f32[N]) { y = (3 - 1) * x }"
    double, out, counter = klc.compile(source).double, torch.empty(3), CompileCounter()
    step = torch.compile(lambda x: double(x + 1, out=out) - 1, backend=counter)
    for _ in range(3):
        assert step(torch.arange(3.0)).tolist() == [1, 3, 5]
    assert counter.frame_count == 2


def test_a_generic_may_be_a_frameworks_dtype(ops, torch, jax):
    for dtype in (np.float16, np.dtype("f2"), torch.float16, jax.numpy.float16):
        assert ops.plus_one([1], T=dtype).dtype == np.float16


def test_a_list_of_tensors_that_require_grad_is_refused(ops, torch):
    with pytest.raises(klc.ArgumentError, match="stack them"):
        ops.plus_one([torch.ones(2, requires_grad=True)] * 2)


def test_jax_arrays_are_never_written(ops, jax):
    x = jax.numpy.ones(3)
    for call in (lambda: ops.scale(x), lambda: ops.plus_one(x, out=x)):
        with pytest.raises(klc.ArgumentError, match="read-only"):
            call()
    assert x.tolist() == [1, 1, 1]


def test_jax_scalars_and_empty_arrays(ops, jax):
    assert ops.total(jax.numpy.ones((2, 3))).item() == 6
    assert ops.plus_one(jax.numpy.ones((0, 3))).shape == (0, 3)


def test_jax_is_not_allowed_to_narrow_a_result(ops, jax):
    with pytest.raises(klc.ArgumentError, match="jax_enable_x64"):
        ops.width(jax.numpy.ones((2, 3)))


def test_a_deleted_jax_array_is_refused(ops, jax):
    x, k = jax.numpy.ones(3), jax.numpy.float32(2)
    x.delete()
    k.delete()
    with pytest.raises(klc.ArgumentError, match="`x` has been deleted"):
        ops.plus_one(x)
    with pytest.raises(klc.ArgumentError, match="`by` has been deleted"):
        ops.scale(np.ones(3, np.float32), k)


@pytest.mark.usefixtures("jax")
def test_a_jax_result_stays_on_its_arguments_device(python):
    printed = python(
        """
        import jax, klc, numpy as np
        double = klc.compile("kernel double(x: f32[N]) -> (y: f32[N]) { y = 2 * x }").double
        x, devices = np.ones(2, "f4"), jax.devices()
        for number in (1, 1, 0, 1):
            y = double(jax.device_put(x, devices[number]))
            print(y.device.id, y.sum())
        try:
            double(jax.device_put(x, jax.NamedSharding(jax.make_mesh((2,), "i"), jax.P("i"))))
        except klc.ArgumentError:
            print("refused")
        """,
        JAX_PLATFORMS="cpu",
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
    )
    assert printed.splitlines() == ["1 4.0", "1 4.0", "0 4.0", "1 4.0", "refused"]
