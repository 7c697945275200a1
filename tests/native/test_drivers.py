"""Whole calls through cuda-python, on stand-ins for old drivers and lesser GPUs."""

import re
import subprocess
import sys
import textwrap

import pytest

from klc.compiler.abi.structures import DRIVER_VERSION
from klc.compiler.abi.targets import TARGETS
from klc.compiler.llvm import toolchain
from klc.runtime.devices.cuda import FIRST_CUDA

CENTRE = "kernel centre(x: f32[N]) -> (y: f32[N]) { y = x - mean(x) }"
PRELUDE = f"""
import klc, numpy
centre, x = klc.compile({CENTRE!r}).centre, numpy.ones(1 << 20, "f4")
"""


@pytest.fixture
def on_mock(mock_driver):
    """Runs a script, and gives the lines that it and the driver printed."""

    def run(script, **environment):
        command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(script)]
        done = subprocess.run(
            command, env=mock_driver | environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0 and not done.stderr, done.stderr
        return done.stdout.splitlines()

    return run


def test_launches_are_timed_on_the_oldest_driver(on_mock):
    script = """
        from klc.runtime.python.timing import time_calls
        from klc.runtime.native.tracing import trace
        with trace() as spans:
            centre(x, device="cuda")
        timing = time_calls(centre, {"x": x}, "cuda", seconds=0)
        print({span.duration_us for span in spans}, timing.median * timing.calls / 3)
    """
    assert on_mock(script, MOCK_VERSION="12000")[-1] == "{250.0} 0.00025"


@pytest.mark.parametrize(
    ("version", "answer"),
    [
        ("11080", "version 525 or later"),
        ("12000", "sm_89"),
        ("12010", "sm_90"),
    ],
)
def test_a_driver_gets_ptx_that_it_can_read(on_mock, version, answer):
    script = """
        from klc.runtime.devices import cuda
        try:
            print(cuda.gpu(0).arch)
        except klc.DeviceError as error:
            print(error)
    """
    (line,) = on_mock(script, MOCK_VERSION=version)
    assert answer in line


@pytest.mark.parametrize("arch", [arch for arch, target in TARGETS.items() if target.is_gpu])
def test_the_first_driver_for_an_architecture_is_that_of_its_ptx(arch):
    # PTX 8.0 came with CUDA 12.0. Only 8.6 and 8.7 matter beyond 8.1: they came with 12.7 and 12.8.
    introduced = {"8.1": 12010, "8.6": 12070, "8.7": 12080}
    version = re.search(r"\.version (\S+)", toolchain.assembly(TARGETS[arch], ""))[1]
    needed = DRIVER_VERSION if float(version) <= 8 else introduced[version]
    assert FIRST_CUDA.get(arch, DRIVER_VERSION) == needed


def assert_plain_memory_is_freed_after_its_use(lines):
    words = [line.split()[0] for line in lines]
    assert "launch" in words and not {"pool", "allocate", "free"} & set(words)
    assert words.count("malloc") == words.count("mfree") > 0
    assert all(words[k - 1] == "wait" for k, word in enumerate(words) if word == "mfree")


def test_a_gpu_without_memory_pools_from_python(on_mock):
    lines = on_mock('for _ in range(3): centre(x, device="cuda")', MOCK_NO_POOLS="1")
    assert_plain_memory_is_freed_after_its_use(lines)


CALLER = """
#include "ops.h"
int main(void) {
    int64_t shape[] = {1 << 20};
    DLTensor x = {(void *)(1 << 28), {kDLCUDA, 0}, 1, {kDLFloat, 32, 1}, shape, 0, 0}, y = x;
    y.data = (void *)(1 << 29);
    return ops_centre(&x, &y, (void *)9).code || ops_centre(&x, &y, (void *)9).code;
}
"""


def test_a_gpu_without_memory_pools_and_the_oldest_driver_from_c(cc, mock_driver, tmp_path):
    (tmp_path / "ops.kl").write_text(CENTRE)
    (tmp_path / "main.c").write_text(CALLER)
    options = ["--target", "cuda", "--arch", "sm_80", "--emit", "object", "-o", "ops.o"]
    for command in (
        [sys.executable, "-m", "klc.cli", "compile", "ops.kl", *options],
        [cc, "main.c", "ops.o", "-pthread", "-ldl"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    environment = mock_driver | {"MOCK_NO_POOLS": "1", "MOCK_VERSION": "12000"}
    printed = subprocess.check_output(tmp_path / "a.out", env=environment, text=True)
    assert_plain_memory_is_freed_after_its_use(printed.splitlines())


def test_all_work_is_on_one_stream_whatever_cuda_python_takes_0_for(on_mock):
    script = """
        from klc.runtime.python.timing import copy_bandwidth
        from klc.runtime.devices import cuda
        centre(x, device="cuda")
        copy_bandwidth("cuda", seconds=0)
        cuda.gpu(0).order(0, 0)
    """
    log = "\n".join(on_mock(script, CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1"))
    assert "wait for 0" in log and set(re.findall(r" (?:on|for) (\d+)", log)) == {"0"}


def test_memory_is_held_until_a_foreign_stream_has_passed_it(on_mock):
    script = """
        import os, threading, time, weakref
        from klc.runtime.arrays.numpy import NUMPY
        from klc.runtime.call.retention import retain

        def is_held(stream):
            alive = weakref.ref(array := numpy.ones(1))
            retain(0, stream, [array])
            del array
            time.sleep(0.05)
            return lambda: alive() is not None

        NUMPY.current_stream = lambda gpu: 5
        for _ in range(2):
            os.environ["MOCK_BUSY"] = "1"
            own, foreign = is_held(5), is_held(9)
            print(own(), foreign())
            del os.environ["MOCK_BUSY"]
            for thread in set(threading.enumerate()) - {threading.main_thread()}:
                thread.join()
            print(foreign())
    """
    assert on_mock(script) == ["record on 9", "False True", "False"] * 2
