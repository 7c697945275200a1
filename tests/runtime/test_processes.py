"""Threads, `fork`, pickles and long runs."""

import gc
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import klc
from klc.runtime.python.timing import time_calls

DOUBLE = "kernel double(x: f32[N]) -> (y: f32[N]) { y = 2 * x }"


def test_many_threads_call_one_fresh_kernel(own_cache):
    double = klc.compile(DOUBLE).double

    def work(number):
        x = np.full((10, 300_000)[number % 2], number, np.float32)
        return all((double(x) == 2 * number).all() for _ in range(10))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(16)))


def test_a_failure_reaches_only_its_own_thread(ops):
    x = np.ones(4, np.float32)

    def fails(index):
        try:
            ops.gather(x, np.full(50_000, index, np.int32))
        except klc.KernelError:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fails, [0, 9] * 20)) == [False, True] * 20


def test_a_child_runs_and_compiles_though_forked_during_a_compile(python, own_cache):
    printed = python(f"""
        import os, signal, threading, numpy, klc
        klc.set_num_threads(2)
        double, x = klc.compile({DOUBLE!r}).double, numpy.ones(1 << 20, "f4")
        double(x)
        busy = threading.Thread(target=lambda: [double(x[::step]) for step in (2, -1)])
        busy.start()
        if os.fork() == 0:
            signal.alarm(60)
            other = klc.compile({DOUBLE.replace("2 *", "3 *")!r}).double
            os._exit(int(double(x).min() + other(x).min()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert printed == "5"


def test_a_pickle_carries_its_sources(tmp_path, python):
    (tmp_path / "two.kl").write_text("const TWO = 2")
    (tmp_path / "main.kl").write_text("from two import TWO\n" + DOUBLE.replace("2 *", "TWO *"))
    data = pickle.dumps(klc.load(tmp_path / "main.kl").double)
    for file in tmp_path.glob("*.kl"):
        file.unlink()
    assert python(f"import pickle; print(pickle.loads({data!r})([4]))") == "[8.]"
    assert pickle.loads(data) is pickle.loads(data)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_a_million_calls_leak_nothing(ops):
    x, out = np.ones(16, np.float32), np.ones(16, np.float32)

    def calls(count):
        for _ in range(count):
            ops.square_plus(x, out=out)
            ops.square_plus(x)
        for size in range(count // 500):
            ops.square_plus(np.ones(size % 100 + 1, np.float32)[:16])
            ops.square_plus([1.0] * 16)
        gc.collect()
        # CPython keeps up to 4096 names alive in its cache of attributes.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        return sys.getrefcount(x), sys.getallocatedblocks(), resident_bytes()

    references, blocks, resident = calls(50_000)
    later_references, later_blocks, later_resident = calls(500_000)
    assert later_references == references
    assert later_blocks - blocks < 200
    assert later_resident - resident < 2 << 20


def test_timing_counts_what_moves(ops):
    x = np.zeros(1000, np.float32)
    assert time_calls(ops.halves, {"x": x}, "cpu", seconds=0).moved == 8000
    assert time_calls(ops.scale, {"x": x}, "cpu", seconds=0).moved == 8000


def test_without_a_gpu_the_error_says_so(python):
    printed = python(
        f"""
        import klc
        try:
            klc.compile({DOUBLE!r}).double([1], device="cuda")
        except klc.DeviceError as error:
            print(error)
        klc.synchronize()
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    assert "NVIDIA driver" in printed


SPIN = """kernel spin(step: i64[N]) -> (y: i64[N]) {
    elementwise i in N { var k = 0; while k < 5 { k += step[i] }; y[i] = k }
}"""


def test_ctrl_c_stops_a_repeated_call_just_after_the_handler_was_changed_and_restored(python):
    printed = python(f"""
        import asyncio, os, signal, threading, numpy as np, klc
        signal.signal(signal.SIGINT, signal.default_int_handler)
        spin, steps = klc.compile({SPIN!r}).spin, np.ones(4, np.int64)
        [spin(steps) for _ in range(3)]

        async def call():
            spin(steps)

        def ignore_for_a_call():
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            spin(steps)
            signal.signal(signal.SIGINT, handler)

        for change in (lambda: asyncio.run(call()), ignore_for_a_call) * 2:
            steps[:] = 1
            change()
            steps[:] = 0
            signal.alarm(20)
            try:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                spin(steps)
            except KeyboardInterrupt:
                print("stopped", end=" ")
    """)
    assert printed.split() == ["stopped"] * 4


def test_a_programs_own_handler_of_ctrl_c_lets_the_kernel_finish(python):
    printed = python(f"""
        import os, signal, threading, time, numpy as np, klc
        signal.signal(signal.SIGINT, signal.default_int_handler)
        spin, steps = klc.compile({SPIN!r}).spin, np.ones(4, np.int64)
        [spin(steps) for _ in range(3)]
        signal.signal(signal.SIGINT, lambda *_: print("heard"))
        count = klc.compile(
            "kernel count(n: i64) -> (y: u64) {{ var k = 0; var h = u64(1); "
            "while k < n {{ h = h * h + 1; k += 1 }}; y = h }}"
        ).count
        expected = count(200_000_000)
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
        is_same = count(200_000_000) == expected
        time.sleep(0.1)
        print(is_same)
    """)
    assert printed.split() == ["heard", "True"]
