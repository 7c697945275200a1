"""The thread pool, scratch memory, the floating-point mode and tracing."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from klc.compiler.abi.entry import FailureField, Status
from klc.compiler.abi.structures import EntryContext
from klc.compiler.native import processor
from klc.compiler.native.words import (
    StructView,
    atomic,
    atomic_load,
    each,
    give_if,
    loop,
    routine,
    when,
)
from klc.lang.errors import DeviceError
from klc.runtime.native import tracing
from klc.runtime.native.executable import CpuExecutable


def launching(task, ascending=0):
    """An entry that runs `slots[0]` tasks, and lets them see all its slots."""
    return lambda context, slots: StructView(EntryContext, context).launch(
        context, 0, task.address, slots[0], slots, 3, ascending
    )


@routine
def tally(context, captures, number, worker):
    """Row `number` counts its runs and notes its worker. Task `captures[2]` fails."""
    row = captures[1] + 16 * number
    atomic("add", row, 1)
    row[1] = worker
    with when(number == captures[2]):
        failure = StructView(EntryContext, context).failure
        failure[FailureField.VALUES], failure[FailureField.SITE] = number, 77
        atomic("xchg", failure, 1)


@pytest.fixture(scope="module")
def run_tally(variant_of):
    executable = CpuExecutable(variant_of(launching(tally), "count", "rows", "failing"))

    def run(count, failing=-1):
        rows = np.zeros((count, 2), np.int64)
        failure = executable.run({"count": count, "rows": rows.ctypes.data, "failing": failing})
        return rows[:, 0], rows[:, 1], failure

    return run


def test_every_task_runs_once_on_an_allowed_worker(run_tally, set_threads):
    for threads in (16, 1, 3, 30, 2):
        set_threads(threads)
        for count in (0, 1, 2, 5, 1000, 50_000) * 5:
            runs, workers, failure = run_tally(count)
            assert failure is None
            assert (runs == 1).all()
            assert ((workers >= 0) & (workers < threads)).all()


def test_every_worker_takes_part(variant_of, set_threads):
    @routine
    def meet(context, captures, number, worker):
        captures[1][number] = worker
        atomic("add", captures + 16, 1)
        with loop() as leave_if:
            leave_if(atomic_load(captures + 16) == captures[0])

    set_threads(7)
    executable = CpuExecutable(variant_of(launching(meet), "count", "workers", "arrived"))
    for _ in range(3):
        workers = np.zeros(7, np.int64)
        executable.run({"count": 7, "workers": workers.ctypes.data, "arrived": 0})
        assert sorted(workers) == list(range(7))


def test_each_worker_starts_on_a_share_of_its_own(variant_of, set_threads):
    @routine
    def note_first(context, captures, number, worker):
        with when(captures[1][worker] < 0):
            captures[1][worker] = number
            atomic("add", captures + 16, 1)
        with loop() as leave_if:
            leave_if(atomic_load(captures + 16) == 4)

    set_threads(4)
    firsts = np.full(4, -1, np.int64)
    executable = CpuExecutable(variant_of(launching(note_first), "count", "firsts", "arrived"))
    executable.run({"count": 102, "firsts": firsts.ctypes.data, "arrived": 0})
    assert list(firsts) == [0, 26, 52, 77]


def test_a_task_may_wait_for_the_one_before(variant_of, set_threads):
    @routine
    def relay(context, captures, number, worker):
        with loop() as leave_if:
            leave_if(atomic_load(captures[1]) == number)
        atomic("add", captures[1], 1)

    set_threads(2)
    baton = np.zeros(1, np.int64)
    executable = CpuExecutable(variant_of(launching(relay, ascending=1), "count", "baton"))
    executable.run({"count": 200, "baton": baton.ctypes.data})
    assert baton[0] == 200


def test_many_callers_share_the_pool(run_tally, set_threads):
    set_threads(4)
    with ThreadPoolExecutor(6) as callers:
        for runs, _, _ in callers.map(run_tally, [3, 20_000, 100] * 100):
            assert (runs == 1).all()


def test_no_task_starts_after_a_failure(run_tally, set_threads):
    set_threads(1)
    runs, _, failure = run_tally(100, failing=10)
    assert failure[:2] == (77, 10)
    assert runs.sum() == 11
    assert run_tally(100)[2] is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_pool_starts_again_after_fork(run_tally, set_threads):
    set_threads(4)
    run_tally(1000)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        is_right = (run_tally(100_000)[0] == 1).all()
        os._exit(0 if is_right and len(os.listdir("/proc/self/task")) == 4 else 1)  # noqa: PTH208
    assert os.waitpid(child, 0)[1] == 0


@pytest.fixture(scope="module")
def allocate(variant_of):
    def entry(address, slots):
        context = StructView(EntryContext, address)
        with each(slots[0]) as index:
            slots[2][index] = memory = context.allocate(address, slots[1])
            give_if(memory == 0, Status.OUT_OF_MEMORY)

    executable = CpuExecutable(variant_of(entry, "count", "size", "addresses"))

    def run(count, size):
        addresses = np.zeros(count, np.int64)
        executable.run({"count": count, "size": size, "addresses": addresses.ctypes.data})
        return addresses

    return run


@pytest.mark.parametrize("size", [0, 1, 1000, 5 << 20])
def test_scratch_is_aligned_disjoint_and_reused(allocate, size):
    first = allocate(9, size)
    assert (first % 64 == 0).all()
    assert (np.diff(np.sort(first)) >= max(size, 1)).all()
    assert (allocate(9, size)[:4] == first[:4]).all()


@pytest.mark.parametrize("size", [-1, 1 << 50, 2**63 - 1])
def test_too_much_scratch_is_a_device_error(allocate, size):
    with pytest.raises(DeviceError, match="out of memory"):
        allocate(1, size)


def test_tasks_keep_subnormals_and_the_caller_its_mode(variant_of, set_threads):
    torch = pytest.importorskip("torch")

    @routine
    def note_mode(context, captures, number, worker):
        captures[1][number] = processor._float_mode()

    set_threads(3)
    executable = CpuExecutable(variant_of(launching(note_mode), "count", "modes"))
    modes, tiny = np.zeros(50_000, np.int64), np.float32(1e-40)
    torch.set_flush_denormal(True)
    try:
        executable.run({"count": len(modes), "modes": modes.ctypes.data})
        flushed = (tiny * np.float32(2)).view(np.uint32)
    finally:
        torch.set_flush_denormal(False)
    assert flushed == 0
    assert set(modes) <= set(processor.IEEE_MODES.values())


def test_a_trace_has_a_span_for_each_launch(run_tally):
    with tracing.trace() as spans:
        run_tally(10)
        run_tally(10_000)
    run_tally(10)
    assert [(span.label, span.device) for span in spans] == [("first", "cpu")] * 2
    assert 0 == spans[0].start_us < spans[0].duration_us < spans[1].start_us
