"""Large private tiles do not overflow the stack of the thread that calls a kernel."""

import shutil
import subprocess
import sys

import pytest

# Each of 64 lanes has 16 KiB.
SOURCE = """kernel look_up(x: i64[N]) -> (y: i64[N]) {
    elementwise i in N simd 64 {
        var t = zeros(i64, 2048)
        t[x[i]] = x[i] + 1
        y[i] = t[x[i]] + t[2047 - x[i]]
    }
}"""

IN_PYTHON = f"""
import threading, klc, numpy
look_up, x = klc.compile({SOURCE!r}).look_up, numpy.arange(1000)
def call():
    print(all((look_up(x) == x + 1).all() for _ in range(4)))
call()
threading.stack_size(256 << 10)
threading.Thread(target=call).start()
"""

IN_C = """
#include <pthread.h>
#include "ops.h"

static void *call(void *wrong) {
    static int64_t in[1000], out[1000], shape[] = {1000};
    DLTensor x = {in, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, shape, 0, 0}, y = x;
    y.data = out;
    for (int i = 0; i < 1000; i++) in[i] = i;
    *(int *)wrong = ops_look_up(&x, &y).code;
    for (int i = 0; i < 1000; i++) *(int *)wrong |= out[i] != i + 1;
    return 0;
}

int main(void) {
    int wrong = 1;
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 128 << 10);
    return pthread_create(&thread, &attributes, call, &wrong) || pthread_join(thread, 0) || wrong;
}
"""


def test_large_tiles_on_a_python_thread_with_a_small_stack():
    printed = subprocess.check_output([sys.executable, "-c", IN_PYTHON], text=True)
    assert printed.split() == ["True", "True"]


def test_large_tiles_on_a_c_thread_with_a_small_stack(tmp_path):
    cc = shutil.which("cc") or pytest.skip("needs a C compiler")
    (tmp_path / "ops.kl").write_text(SOURCE)
    (tmp_path / "main.c").write_text(IN_C)
    for command in (
        [sys.executable, "-m", "klc.cli", "compile", "ops.kl", "--emit", "object", "-o", "ops.o"],
        [cc, "main.c", "ops.o", "-pthread"],
        ["./a.out"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
