"""How many CPUs kernels use and how little stack they need, in Python and in C."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from klc.runtime import host

DOUBLE = "kernel double(x: f32[N]) -> (y: f32[N]) { y = 2 * x }"

IN_PYTHON = f"""
import os, klc, numpy
double, x = klc.compile({DOUBLE!r}).double, numpy.ones(1 << 22, "f4")
before = set(os.listdir("/proc/self/task"))
assert all(double(x)[-1] == 2 for _ in range(4))
workers = set(os.listdir("/proc/self/task")) - before
assert len(workers) + 1 == klc.get_num_threads()
print(len(workers) + 1, *(len(os.sched_getaffinity(int(worker))) for worker in workers))
"""

IN_C = """
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include "ops.h"

static float in[1 << 22], out[1 << 22];

static void *call(void *_) {
    int64_t shape[] = {1 << 22};
    DLTensor x = {in, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0}, y = x;
    y.data = out;
    in[shape[0] - 1] = 1;
    if (ops_double(&x, &y).code || out[shape[0] - 1] != 2) exit(1);
    struct dirent **tasks;
    int count = scandir("/proc/self/task", &tasks, NULL, NULL);
    printf("%d", count - 3); /* Less the main thread, "." and "..". */
    for (int k = 0; k < count; k++) {
        cpu_set_t mask;
        int task = atoi(tasks[k]->d_name);
        if (!task || task == getpid() || task == gettid()) continue;
        if (!sched_getaffinity(task, sizeof mask, &mask))
            printf(" %d", CPU_COUNT(&mask));
    }
    return NULL;
}

int main(void) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    /* Ignored where the least stack is larger. */
    pthread_attr_setstacksize(&attributes, 32 << 10);
    return pthread_create(&thread, &attributes, call, NULL) || pthread_join(thread, NULL);
}
"""


def output_of(*command, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "KLC_NUM_THREADS"}
    done = subprocess.run(command, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [int(word) for word in done.stdout.split()]


@pytest.fixture(scope="module")
def link(cc, tmp_path_factory):
    """Builds a C program that calls a kernel from a thread with a stack of 32 KiB."""
    folder = tmp_path_factory.mktemp("program")
    (folder / "ops.kl").write_text(DOUBLE)
    (folder / "main.c").write_text(IN_C)
    command = ["compile", "ops.kl", "--emit", "object", "-o", "ops.o"]
    subprocess.run([sys.executable, "-m", "klc.cli", *command], cwd=folder, check=True)

    def link(*options):
        subprocess.run([cc, "main.c", "ops.o", "-pthread", *options], cwd=folder, check=True)
        return folder / "a.out"

    return link


@pytest.fixture(scope="module")
def mock_host(cc, tmp_path_factory):
    library = tmp_path_factory.mktemp("host") / "host.so"
    source = Path(__file__).with_name("mock_host.c")
    subprocess.run([cc, "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    return str(library)


def version_1(group, quota, period=100_000):
    return {f"cpu{group}/cpu.cfs_quota_us": quota, f"cpu{group}/cpu.cfs_period_us": period}


CONTROL_GROUPS = [
    (3, "0::/\n", {"cpu.max": "300000 100000"}),
    (2, "0::/a/b\n", {"a/b/cpu.max": "75000 50000"}),
    (1, "0::/a\n", {"a/cpu.max": "1000 100000"}),
    (4, "0::/a/b\n", {"a/b/cpu.max": "max 100000", "a/cpu.max": "400000 100000"}),
    (5, "0::/a:b %s\n", {"a:b %s/cpu.max": "500000 100000", "cpu.max": "900000 100000"}),
    (64, "0::/a\n", {"a/cpu.max": "max 100000"}),
    (64, "0::/a\n", {"a/cpu.max": "10000000 100000"}),
    (6, "3:cpuset:/b\n2:cpu,cpuacct:/a\n0::/\n", version_1("/a", 600_000) | version_1("/b", 1)),
    (7, "2:cpuacct,cpu:/docker/seen-as-root\n", version_1("", 700_000)),
    (64, "1:cpu:/\n", version_1("", -1)),
    (64, "1:cpu:/\n", version_1("", 5, period=0)),
    (64, "nonsense\n\n:\n0::/" + "long" * 1000, {}),
    (64, None, {}),
]


def lay_out(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": membership}.items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    return str(root)


def test_the_default_number_of_threads_obeys_every_form_of_quota(mock_host, tmp_path):
    roots = [lay_out(tmp_path / str(k), *case[1:]) for k, case in enumerate(CONTROL_GROUPS)]
    script = (
        "import klc, os, sys\n"
        "for os.environ['MOCK_ROOT'] in sys.argv[1:]: print(klc.get_num_threads())"
    )
    counts = output_of(sys.executable, "-c", script, *roots, LD_PRELOAD=mock_host)
    assert counts == [count for count, _, _ in CONTROL_GROUPS]


def test_the_pool_keeps_within_a_quota_unless_told_otherwise(mock_host, link, tmp_path):
    host = {"LD_PRELOAD": mock_host, "MOCK_ROOT": lay_out(tmp_path, *CONTROL_GROUPS[0][1:])}
    for program in ([sys.executable, "-c", IN_PYTHON], [link()]):
        assert output_of(*program, **host)[0] == 3
        assert output_of(*program, **host, KLC_NUM_THREADS="5")[0] == 5


@pytest.fixture
def two_cpus():
    """Narrows this process, and so its children, to two CPUs that its quota allows."""
    before = os.sched_getaffinity(0)
    if output_of(sys.executable, "-c", "import klc; print(klc.get_num_threads())") == [1]:
        pytest.skip("needs two CPUs")
    os.sched_setaffinity(0, sorted(before)[:2])
    yield
    os.sched_setaffinity(0, before)


@pytest.mark.usefixtures("two_cpus")
def test_openmp_binding_pytorchs_main_thread_does_not_bind_the_pool():
    pytest.importorskip("torch")
    script = "import os, torch; print(len(os.sched_getaffinity(0)))" + IN_PYTHON
    assert output_of(sys.executable, "-c", script, OMP_PROC_BIND="true") == [1, 2, 2]


@pytest.mark.usefixtures("two_cpus")
def test_openmp_binding_a_c_programs_main_thread_does_not_bind_the_pool(link):
    program = link("-Wl,--no-as-needed", "-fopenmp")
    assert output_of(program, OMP_PROC_BIND="true") == [2, 2]
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    assert output_of(program, OMP_PROC_BIND="true") == output_of(program) == [1]


def test_a_kernel_is_compiled_and_called_on_a_python_thread_with_a_small_stack(tmp_path):
    script = f"""
import threading, klc, numpy
def call():
    double, x = klc.compile({DOUBLE!r}).double, numpy.ones(1 << 22, "f4")
    print(*(int(double(x)[-1]) for _ in range(4)))
threading.stack_size(256 << 10)
threading.Thread(target=call).start()
"""
    assert output_of(sys.executable, "-c", script, KLC_CACHE_DIR=str(tmp_path)) == [2] * 4


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86-64 has levels")
@pytest.mark.parametrize(
    "table", [{}, {"__cpu_features__": {"AVX": True}}, {"__cpu_features__": 3}]
)
def test_the_cpu_is_known_whatever_becomes_of_numpys_private_table(monkeypatch, table):
    assert host._features_from_numpy() == host._features_from_linux()
    expected = host._detected_arch()
    monkeypatch.setitem(sys.modules, "numpy._core._multiarray_umath", SimpleNamespace(**table))
    assert host._detected_arch.__wrapped__() == expected
