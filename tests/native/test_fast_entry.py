"""The fast entry must do just what the general path would, or leave the call to it."""

import ctypes
import gc
import math
import pickle
import signal
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from native.calling import python_frames

import klc
from klc.runtime.call.ahead import build_module
from klc.runtime.code.unit import unit_from_text
from klc.runtime.entry import interpreter
from klc.runtime.host import host_arch
from klc.runtime.python.kernel import internals

SOURCE = """
kernel saxpy(a: f32, x: f32[*S], y: f32[*S]) -> (z: f32[*S]) { z = a * x + y }
kernel echo[T: any](a: T) -> (y: T[1]) { y[0] = a }
kernel ramp(n: i64) -> (y: i64[n]) { y = arange(n) }
kernel both(x: f32[N]) -> (up: f32[N], down: f32[N]) { up = x + 1; down = x - 1 }
kernel bump(mut x: f32[N]) { x += 1 }
kernel width[const K](x: f32[M, K]) -> (y: i64) { y = K }
kernel scaled[const K = 1](x: f32[N], by: f32 = 1, seed: u64 = 2 ** 63 + 5) -> (y: f32[N]) {
    y = x * by * K * f32(seed % 8) / 2
}
kernel pick(x: f32[N], k: i64) -> (y: f32) { y = x[k] }
"""


@pytest.fixture
def ops():
    return klc.compile(SOURCE)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def warm(kernel, *args, **kwargs):
    for _ in range(2):
        kernel(*args, **kwargs)


def natively(kernel, *args, **kwargs):
    """The result of a call that must have no Python in it."""
    result, entered = python_frames(kernel, *args, **kwargs)
    assert not entered
    return result


def directly(kernel, *args, **kwargs):
    """The result of a call that must not reach the general path."""
    result, entered = python_frames(kernel, *args, **kwargs)
    assert "_general_call" not in entered
    return result


def rows(count, length=16):
    """Random arrays that are alike in every way, their alignment included."""
    return np.random.default_rng(0).standard_normal((count, 64), np.float32)[:, :length]


def test_new_arrays_and_scalars_are_read(ops):
    x, y, z, other_x, other_z = rows(5)
    warm(ops.saxpy, 2.0, x, y, out=z)
    assert natively(ops.saxpy, 0.3, other_x, y, out=other_z) is other_z
    assert (other_z == np.float32(0.3) * other_x + y).all()


def test_results_are_allocated_afresh(ops):
    x, other = rows(2)
    warm(ops.both, x)
    first, second = natively(ops.both, x), natively(ops.both, other)
    assert (first.up == x + 1).all() and (second.down == other - 1).all()


def test_several_outputs_and_none(ops):
    x, up, down = rows(3)
    warm(ops.both, x, out=(up, down))
    assert natively(ops.both, x, out=(down, up)).up is down
    assert (down == x + 1).all()
    warm(ops.bump, up)
    before = x.copy()
    assert natively(ops.bump, x) is None
    assert (x == before + 1).all()


@pytest.mark.parametrize("elem", ["f8e4m3", "f8e5m2", "f16", "bf16", "f32", "f64"])
def test_floats_round_as_the_general_path_rounds_them(ops, elem):
    form = klc.Elem.parse(elem)
    limits = ml_dtypes.finfo(form.dtype)
    tiny, ulp = float(limits.smallest_subnormal), float(limits.eps)
    warm(ops.echo, 1.0, T=elem)
    ties = [1 + ulp / 2, 1 + 3 * ulp / 2, tiny / 2, 3 * tiny / 2, 2 - ulp / 2]
    for value in [0.0, -0.0, 0.1, -0.25, tiny, 5e-324, float(limits.max), 1e300, -math.inf, *ties]:
        expected = np.array([form.constant(value)], form.dtype)
        assert natively(ops.echo, value, T=elem).tobytes() == expected.tobytes()
    assert np.isnan(natively(ops.echo, math.nan, T=elem)[0])


def test_integers_out_of_range_are_still_refused(ops):
    warm(ops.echo, 1, T="i8")
    assert natively(ops.echo, -128, T="i8")[0] == -128
    for value in (128, -129, 2**70):
        with pytest.raises(klc.ArgumentError):
            ops.echo(value, T="i8")


def test_an_integer_for_a_float_is_rounded_once(ops):
    warm(ops.echo, 1, T="f32")
    assert natively(ops.echo, -(2**24) - 3, T="f32")[0] == -(2**24) - 4
    assert ops.echo(2**60 + 2**36 + 1, T="f32")[0] == 2**60 + 2**37


def test_a_bool_takes_only_zero_or_one(ops):
    for true, false in [(True, False), (1, 0), (1.0, 0.0)]:
        warm(ops.echo, true, T="bool")
        assert [ops.echo(value, T="bool")[0] for value in (true, false)] == [True, False]
    for wrong in (2, -1, 0.5):
        with pytest.raises(klc.ArgumentError, match="true or false"):
            ops.echo(wrong, T="bool")


def test_a_scalar_may_set_a_shape(ops):
    warm(ops.ramp, 100)
    assert natively(ops.ramp, 105).tolist() == list(range(105))
    with pytest.raises(klc.ArgumentError, match="would have the extent"):
        ops.ramp(-1)


@pytest.mark.parametrize(
    "framework",
    [
        "numpy",
        "torch",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cupy", marks=pytest.mark.gpu),
    ],
)
def test_shapes_that_were_never_seen_need_no_python(ops, framework):
    module = pytest.importorskip("torch" if framework == "cuda" else framework)
    place = {"device": "cuda"} if framework == "cuda" else {}

    _, store = internals(ops.saxpy)
    loaded = store.loaded(*(("cpu", None) if framework in ("numpy", "torch") else ("cuda", 0)))
    for turn, shape in enumerate([*((n,) for n in range(100, 200)), (2, 60), (3, 1, 5, 7)]):
        x = module.arange(math.prod(shape), dtype=module.float32, **place).reshape(shape)
        z, count = module.zeros_like(x), len(loaded)
        same, first = python_frames(ops.saxpy, 2, x, x, out=z)
        y, second = python_frames(ops.saxpy, 2.0, x, x)
        assert turn < 2 or len(loaded) > count or not (first or second)
        assert same is z and type(y) is type(x) and y.shape == shape
        assert bool((y == 3 * x).all()) and bool((z == y).all())
    assert len(loaded) < 12


def test_new_arrays_are_like_those_of_the_general_path(ops):
    for shape in [(), (0, 3), (2, 1, 3)]:
        x = np.ones(shape, np.float32)
        warm(ops.saxpy, 2.0, x, x)
        fast, general = natively(ops.saxpy, 2.0, x, x), ops.saxpy.__call__(2.0, x, x)
        assert (fast.shape, fast.dtype, fast.flags) == (shape, general.dtype, general.flags)
        assert fast.ctypes.data % 64 == 0 and (fast == 3).all()


def test_keywords_defaults_and_generics(ops):
    x = np.ones(16, np.float32)
    calls = [({}, 2.5), ({"by": 2}, 5), ({"K": 3}, 7.5), ({"K": 0.5, "device": "cpu"}, 1.25)]
    calls += [({"K": 2.5, "device": "cpu"}, 6.25), ({"K": None, "out": None}, 2.5)]
    for options, _ in calls:
        warm(ops.scaled, x=x, **options)
    for options, value in calls:
        # Keywords and text that are equal need not be the same objects.
        copies = pickle.loads(pickle.dumps(options))
        assert (natively(ops.scaled, x=x, **copies) == value).all()


def test_a_constant_that_a_shape_tells_picks_its_own_code(ops):
    for width in (2, 3, 3):
        ops.width(np.ones((4, width), np.float32))
    assert [natively(ops.width, np.ones((5, w), np.float32)) for w in (3, 2)] == [3, 2]
    assert ops.width(np.ones((5, 7), np.float32)) == 7


def test_a_module_needs_no_python_and_keeps_to_its_choice_of_code(tmp_path):
    source = "kernel total(x: f32[B, N]) -> (y: f32[B]) { y = sum(x, axis = 1) }"
    build_module(unit_from_text(source), tmp_path / "total.klm", [host_arch()])
    total, random = klc.load(tmp_path / "total.klm").total, np.random.default_rng(0)
    shapes = [(3, 5), (3, 5), (9, 4000), (300, 128), (20, 1000), (2, 7)]
    for x in (random.standard_normal(shape, np.float32) for shape in shapes):
        first = total(x)
        assert (first == total.__call__(x)).all() and (first == natively(total, x)).all()


def test_a_subclass_of_ndarray_is_read_through_python(ops, tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=64)
    warm(ops.bump, x[:20])
    directly(ops.bump, x[20:52])
    assert x.tolist() == [2] * 20 + [1] * 32 + [0] * 12
    with pytest.raises(klc.ArgumentError, match="masked"):
        ops.bump(np.ma.zeros(16, np.float32))


@pytest.mark.parametrize("change", ["layout", "version"])
def test_a_numpy_that_has_changed_is_not_read_in_place(ops, monkeypatch, request, change):
    class Shifted(ctypes.Structure):
        _fields_ = [("new", ctypes.c_int64), *interpreter.NumpyArray._fields_]

    assert interpreter.knows_numpy()
    request.addfinalizer(interpreter.knows_numpy.cache_clear)
    interpreter.knows_numpy.cache_clear()
    monkeypatch.setattr(
        interpreter,
        *{"layout": ("NumpyArray", Shifted), "version": ("_NUMPY_ABI", 3 << 24)}[change],
    )
    x, other = rows(2, 32)
    warm(ops.both, x[:20])
    (up, _), entered = python_frames(ops.both, other)
    assert (up == other + 1).all()
    assert "view" in entered and "_general_call" not in entered


def test_numbers_that_stand_for_tensors_are_read_afresh(ops):
    (x,) = rows(1, 2)
    for value in (1.0, 2.0, 3.0, 4.0):
        for stand_in in (value, (value, value), np.float32(value), np.array(value, np.float32)):
            assert (ops.saxpy(2.0, x, stand_in) == 2 * x + value).all()


def test_any_change_of_description_is_noticed(ops):
    x, y, z = rows(3, 32)
    warm(ops.saxpy, 2.0, x[:16], y[:16], out=z[:16])
    for view in (x[::2], x[1:17], x[15::-1], x[:1]):
        assert (ops.saxpy(2.0, view, y[:16], out=z[:16]) == 2 * view + y[:16]).all()
    frozen = z[:16]
    frozen.flags.writeable = False
    for left, out in [(x[:16].view(np.int32), z[:16]), (x[:16], z[:15]), (x[:16], frozen)]:
        with pytest.raises(klc.ArgumentError):
            ops.saxpy(2.0, left, y[:16], out=out)


def test_overlap_is_checked_on_every_call(ops):
    memory = np.ones(256, np.float32)
    x, y, z = memory[:32], memory[64:96], memory[128:160]
    warm(ops.saxpy, 2.0, x, y, out=z)
    natively(ops.saxpy, 2.0, x, x, out=memory[32:64])
    warm(ops.saxpy, 2.0, x, y, out=x)
    natively(ops.saxpy, 2.0, z, y, out=z)
    warm(ops.saxpy, 2.0, memory[:48:2], y[:24], out=memory[1:48:2])
    natively(ops.saxpy, 2.0, memory[1:40:2], y[:20], out=memory[:40:2])
    for out in (memory[16:48], memory[48:80]):
        with pytest.raises(klc.ArgumentError, match="overlaps"):
            ops.saxpy(2.0, x, y, out=out)


def test_buffers_are_read(ops):
    x, other = rows(2)
    warm(ops.bump, memoryview(x))
    expected = other + 1
    natively(ops.bump, memoryview(other))
    assert (other == expected).all()
    with pytest.raises(klc.ArgumentError, match="read-only"):
        ops.bump(memoryview(other).toreadonly())


def test_a_failed_check_is_raised_and_then_forgotten(ops):
    (x,) = rows(1)
    warm(ops.pick, x, 3)
    with pytest.raises(klc.KernelError, match="99"):
        ops.pick(x, 99)
    assert natively(ops.pick, x, 5) == x[5]


def test_tensors_are_read_and_their_versions_bumped(ops, torch):
    x, z = torch.arange(16.0), torch.empty(16)
    warm(ops.saxpy, 2.0, x, x, out=z)
    warm(ops.saxpy, 2.0, x, x)
    versions = x._version, z._version
    natively(ops.saxpy, 3.0, x, x, out=z)
    assert (x._version, z._version) == (versions[0], versions[1] + 1)
    assert torch.equal(z, 4 * x) and torch.equal(natively(ops.saxpy, 3.0, x, x), z)


def test_what_dlpack_hides_about_a_tensor_is_noticed(ops, torch):
    x, tracked = torch.ones(16), torch.ones(16, requires_grad=True)
    warm(ops.both, x)
    with torch.no_grad():
        warm(ops.both, tracked)
        natively(ops.both, tracked)
    assert ops.both(tracked)[0].requires_grad and ops.both(x.to("meta"))[0].is_meta
    for wrong in (x._neg_view(), x.to_sparse()):
        with pytest.raises(klc.Error):
            ops.both(wrong)


def test_threads_may_call_while_it_learns(ops):
    def call(length):
        x = np.full(length, length, np.float32)
        return all((ops.saxpy(2.0, x, x) == 3 * length).all() for _ in range(5))

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(call, [*range(20, 20 + 128)] * 2))


def test_nothing_leaks_and_no_array_is_kept(ops):
    x, z = rows(2)
    warm(ops.both, x)
    warm(ops.saxpy, 2.0, x, x, out=z)
    counts = sys.getrefcount(x), sys.getrefcount(z)
    tracemalloc.start()
    for _ in range(5000):
        ops.both(x)
        ops.saxpy(2.0, x, x, out=z)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 20_000
    assert counts == (sys.getrefcount(x), sys.getrefcount(z))
    watched = weakref.ref(z)
    del z
    gc.collect()
    assert watched() is None


SPINNER = """
import os, signal, threading, time, numpy as np, klc

spin = klc.compile('''kernel spin(step: i64[N]) -> (y: i64[N]) {
    elementwise i in N { var k = 0; while k < 5 { k += step[i] }; y[i] = k }
}''').spin
steps = np.ones(100_000, np.int64)
spin(steps)
for round in range(4):
    if round == 3:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        time.sleep(0.05)
    steps[:] = 0
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        spin(steps)
    except KeyboardInterrupt:
        steps[:] = 1
        print(spin(steps).min(), end=" ")
"""


def test_ctrl_c_stops_a_kernel_that_never_ends():
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [sys.executable, "-c", SPINNER]
    assert subprocess.check_output(command, timeout=60, preexec_fn=as_in_a_terminal) == b"5 5 5 5 "


@pytest.mark.gpu
def test_it_uses_the_current_stream_and_can_be_captured(ops, torch):
    x, z = torch.zeros(2048, device="cuda"), torch.zeros(2048, device="cuda")
    warm(ops.saxpy, 2.0, x, x, out=z)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
        natively(ops.saxpy, 2.0, x, x, out=z)
    torch.cuda.synchronize()
    assert (z == 3).all()

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        natively(ops.saxpy, 4.0, x, x, out=z)
    x.fill_(5)
    graph.replay()
    assert (z == 25).all()


@pytest.mark.gpu
def test_cupy_runs_on_each_of_its_streams(ops):
    cupy = pytest.importorskip("cupy")
    x = cupy.zeros(1 << 26, cupy.float32)
    for total in (1, 2):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.cuda.Device().synchronize()
            warm(ops.saxpy, 2.0, x, x)
            x += 1
            assert (natively(ops.saxpy, 2.0, x, x) == 3 * total).all()
            stream.synchronize()


@pytest.mark.gpu
def test_it_reports_an_earlier_failure(ops, torch):
    x = torch.arange(16.0, device="cuda")
    warm(ops.pick, x, 3)
    with pytest.raises(klc.KernelError):
        ops.pick(x, 99)
        torch.cuda.synchronize()
        ops.pick(x, 3)
    assert natively(ops.pick, x, 4).item() == 4


@pytest.mark.gpu
def test_a_given_stream_is_used_and_its_arguments_are_kept(ops, torch):
    side, z = torch.cuda.Stream(), torch.zeros(2048, device="cuda")
    x = torch.full((2048,), 1.0, device="cuda")
    # Loading PyTorch's kernels later would wait for the sleep.
    assert (z != 5).all()
    warm(ops.saxpy, 2.0, x, x, out=z, stream=side)
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
    directly(ops.saxpy, 4.0, x, x, out=z, stream=side)
    del x
    others = [torch.full((2048,), 9.0, device="cuda") for _ in range(8)]
    assert (z != 5).all()
    torch.cuda.synchronize()
    assert (z == 5).all() and others
