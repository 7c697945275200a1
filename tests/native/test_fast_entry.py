"""A replayed call must do just what the general path would, or leave the call to it."""

import gc
import signal
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import klc

SOURCE = """
kernel saxpy(a: f32, x: f32[*S], y: f32[*S]) -> (z: f32[*S]) { z = a * x + y }
kernel echo[T: number](a: T) -> (y: T[1]) { y[0] = a }
kernel ramp(n: i64) -> (y: i64[n]) { y = arange(n) }
kernel both(x: f32[N]) -> (up: f32[N], down: f32[N]) { up = x + 1; down = x - 1 }
kernel bump(mut x: f32[N]) { x += 1 }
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


def replayed(kernel, *args, **kwargs):
    """The result of a call that must not reach the general path."""
    entered = []
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code.co_name))
    try:
        result = kernel(*args, **kwargs)
    finally:
        sys.setprofile(None)
    assert "_general_call" not in entered
    return result


def rows(count, length=16):
    """Random arrays that are alike in every way, their alignment included."""
    return np.random.default_rng(0).standard_normal((count, 64), np.float32)[:, :length]


def test_new_arrays_and_scalars_are_replayed(ops):
    x, y, z, other_x, other_z = rows(5)
    warm(ops.saxpy, 2.0, x, y, out=z)
    assert replayed(ops.saxpy, 0.3, other_x, y, out=other_z) is other_z
    assert (other_z == np.float32(0.3) * other_x + y).all()


def test_results_are_allocated_afresh(ops):
    x, other = rows(2)
    warm(ops.both, x)
    first, second = replayed(ops.both, x), replayed(ops.both, other)
    assert (first.up == x + 1).all() and (second.down == other - 1).all()


def test_several_outputs_and_none(ops):
    x, up, down = rows(3)
    warm(ops.both, x, out=(up, down))
    assert replayed(ops.both, x, out=(down, up)).up is down
    assert (down == x + 1).all()
    warm(ops.bump, up)
    before = x.copy()
    assert replayed(ops.bump, x) is None
    assert (x == before + 1).all()


@pytest.mark.parametrize("elem", ["f16", "bf16", "f32", "f64"])
def test_floats_round_as_the_general_path_rounds_them(ops, elem):
    form = klc.Elem.parse(elem)
    limits = ml_dtypes.finfo(form.dtype)
    tiny, ulp = float(limits.smallest_subnormal), float(limits.eps)
    warm(ops.echo, 1.0, T=elem)
    ties = [1 + ulp / 2, 1 + 3 * ulp / 2, tiny / 2, 3 * tiny / 2, 2 - ulp / 2]
    for value in [0.0, -0.0, 0.1, -0.25, tiny, 5e-324, float(limits.max), *ties]:
        expected = np.array([form.constant(value)], form.dtype)
        assert replayed(ops.echo, value, T=elem).tobytes() == expected.tobytes()


def test_integers_out_of_range_are_still_refused(ops):
    warm(ops.echo, 1, T="i8")
    assert replayed(ops.echo, -128, T="i8")[0] == -128
    for value in (128, -129, 2**70):
        with pytest.raises(klc.ArgumentError):
            ops.echo(value, T="i8")


def test_a_scalar_that_sets_a_shape_is_not_patched(ops):
    warm(ops.ramp, 3)
    assert ops.ramp(5).tolist() == [0, 1, 2, 3, 4]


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
    replayed(ops.saxpy, 2.0, x, x, out=memory[32:64])
    warm(ops.saxpy, 2.0, x, y, out=x)
    replayed(ops.saxpy, 2.0, z, y, out=z)
    for out in (memory[16:48], memory[48:80]):
        with pytest.raises(klc.ArgumentError, match="overlaps"):
            ops.saxpy(2.0, x, y, out=out)


def test_buffers_are_replayed(ops):
    x, other = rows(2)
    warm(ops.bump, memoryview(x))
    expected = other + 1
    replayed(ops.bump, memoryview(other))
    assert (other == expected).all()
    with pytest.raises(klc.ArgumentError, match="read-only"):
        ops.bump(memoryview(other).toreadonly())


def test_a_failed_check_is_raised_and_then_forgotten(ops):
    (x,) = rows(1)
    warm(ops.pick, x, 3)
    with pytest.raises(klc.KernelError, match="99"):
        ops.pick(x, 99)
    assert replayed(ops.pick, x, 5) == x[5]


def test_tensors_are_replayed_and_their_versions_bumped(ops, torch):
    x, z = torch.arange(16.0), torch.empty(16)
    warm(ops.saxpy, 2.0, x, x, out=z)
    warm(ops.saxpy, 2.0, x, x)
    versions = x._version, z._version
    replayed(ops.saxpy, 3.0, x, x, out=z)
    assert (x._version, z._version) == (versions[0], versions[1] + 1)
    assert torch.equal(z, 4 * x) and torch.equal(replayed(ops.saxpy, 3.0, x, x), z)


def test_what_dlpack_hides_about_a_tensor_is_noticed(ops, torch):
    x, tracked = torch.ones(16), torch.ones(16, requires_grad=True)
    warm(ops.both, x)
    with torch.no_grad():
        warm(ops.both, tracked)
        replayed(ops.both, tracked)
    for wrong in (tracked, x._neg_view(), x.to("meta"), x.to_sparse()):
        with pytest.raises(klc.Error):
            ops.both(wrong)


def test_threads_may_call_while_records_come_and_go(ops):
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
def test_a_replay_uses_the_current_stream_and_can_be_captured(ops, torch):
    x, z = torch.zeros(2048, device="cuda"), torch.zeros(2048, device="cuda")
    warm(ops.saxpy, 2.0, x, x, out=z)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
        replayed(ops.saxpy, 2.0, x, x, out=z)
    torch.cuda.synchronize()
    assert (z == 3).all()

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed(ops.saxpy, 4.0, x, x, out=z)
    x.fill_(5)
    graph.replay()
    assert (z == 25).all()


@pytest.mark.gpu
def test_cupy_is_replayed_on_each_of_its_streams(ops):
    cupy = pytest.importorskip("cupy")
    x = cupy.zeros(1 << 26, cupy.float32)
    for total in (1, 2):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.cuda.Device().synchronize()
            warm(ops.saxpy, 2.0, x, x)
            x += 1
            assert (replayed(ops.saxpy, 2.0, x, x) == 3 * total).all()
            stream.synchronize()


@pytest.mark.gpu
def test_a_replay_reports_an_earlier_failure(ops, torch):
    x = torch.arange(16.0, device="cuda")
    warm(ops.pick, x, 3)
    with pytest.raises(klc.KernelError):
        ops.pick(x, 99)
        torch.cuda.synchronize()
        ops.pick(x, 3)
    assert replayed(ops.pick, x, 4).item() == 4
