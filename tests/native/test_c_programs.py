"""Whole programs in C, C++ and Rust that link exported kernels."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from klc.compiler import pipeline
from klc.compiler.abi.type_codes import dlpack_code
from klc.compiler.abi.variant import Request
from klc.compiler.export import export
from klc.lang.imports import search_path, source_from_text
from klc.lang.program import Program
from klc.runtime.arrays.view import DTYPE_NAMES
from klc.runtime.host import host_arch

SAMPLE = Path(__file__).parents[2] / "samples" / "c"
SOFTMAX = "0.0900 0.2447 0.6652\n0.3333 0.3333 0.3333\n"
STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]


@pytest.fixture
def run(tmp_path):
    """Runs a command in a copy of the sample's folder, and gives what it printed."""
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)

    def run(*command, status=0, **options):
        if command[0] == "klc":
            command = (sys.executable, "-m", "klc.cli", *command[1:])
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def test_the_sample_on_the_cpu(run, cc):
    run("klc", "compile", "rows.kl", "--emit", "object", "-o", "rows.o")
    run(cc, "-std=c99", *STRICT, "on_cpu.c", "rows.o", "-pthread")
    assert run("./a.out") == SOFTMAX + "refused: requires `temperature > 0`, which is false\n"


def test_the_header_names_the_code_of_every_element_type():
    prelude = (SAMPLE.parents[1] / "compiler" / "export" / "prelude.h").read_text()
    codes = re.search(r"([^{]*)\} DLDataTypeCode", prelude)[1]
    assert set(map(int, re.findall(r"= (\d+)", codes))) == set(map(dlpack_code, DTYPE_NAMES))


FOR_CUDA = ("klc", "compile", "rows.kl", "--target", "cuda", "--arch", "sm_80", "--emit", "object")


@pytest.mark.gpu
def test_the_sample_on_a_gpu(run, cc):
    run(*FOR_CUDA, "-o", "rows.o")
    run(cc, "on_cuda.c", "rows.o", "-pthread", "-ldl", "-l:libcuda.so.1")
    assert run("./a.out") == SOFTMAX


ON_MOCK = """
#include <stdio.h>
#include "rows.h"
static void show(KLStatus status) { printf("%d %s\\n", status.code, status.message); }
int main(void) {
    int64_t shape[] = {2, 3};
    DLTensor x = {(void *)4096, {kDLCUDA, 1}, 2, {kDLFloat, 32, 1}, shape, NULL, 0}, y = x;
    y.data = (void *)8192;
    show(rows_softmax(&x, 1, &y, (void *)9));
    show(rows_softmax(&x, 1, &y, (void *)9));
    show(rows_synchronize(1, (void *)9));
    y.device.device_id = 0;
    show(rows_softmax(&x, 1, &y, NULL));
}
"""


def test_cuda_code_loads_once_and_launches_on_the_given_stream(run, cc, mock_driver, tmp_path):
    run(*FOR_CUDA, "-o", "rows.o")
    run(cc, *STRICT, "-fsyntax-only", "on_cuda.c")
    (tmp_path / "main.c").write_text(ON_MOCK)
    run(cc, "main.c", "rows.o", "-pthread", "-ldl")
    lines = run("./a.out", env=mock_driver).splitlines()
    launches = [line for line in lines if line.startswith("launch")]
    assert lines[:2] == ["pool 1 0 1 1", "load"] and lines.count("load") == 1
    assert len(launches) >= 2 and all(" on 9 " in line for line in launches)
    assert lines.count("0 ") == 3
    assert b"ld.global.nc.v4" in (tmp_path / "rows.o").read_bytes()
    assert lines[-3:] == ["wait for 9", "0 ", "1 `y` is on GPU 0, but `x` is on GPU 1"]


AWKWARD = """
# Ends a comment */ opens one /* joins lines \\
# a trigraph ??/
# café
kernel twice(int: f32[N], class: f32, NULL: i32, size_t: u8, null: bool) -> (errno: f32[N]) {
    errno = int * class
}
"""

TWO_OBJECTS = """
#include <cstdio>
#include "one.h"
#include "_2-b.h"
int main() {
    float in[] = {1, 2}, out[2];
    int64_t shape[] = {2};
    DLTensor x = {in, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, nullptr, 0}, y = x;
    y.data = out;
    int code = one_twice(&x, 2, 0, 0, true, &y).code;
    code |= kl_2_b_twice(&y, 3, 0, 0, false, &x).code;
    std::printf("%d %g %g", code, in[0], in[1]);
}
"""


def test_awkward_text_and_two_objects_in_one_cpp_program(run, tmp_path):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    (tmp_path / "awkward.kl").write_text(AWKWARD, encoding="utf-8")
    (tmp_path / "main.cpp").write_text(TWO_OBJECTS)
    for name in ("one.o", "_2-b.o"):
        run("klc", "compile", "awkward.kl", "--emit", "object", "-o", name)
    run(compiler, "-std=c++11", *STRICT, "main.cpp", "one.o", "_2-b.o", "-pthread")
    assert run("./a.out") == "0 6 12"
    assert "café" in (tmp_path / "one.h").read_text(encoding="utf-8")


FAILING_ON_MOCK = """
#include <stdio.h>
#include <stdlib.h>
#include "pick.h"
int main(void) {
    int64_t shape[] = {4};
    DLTensor x = {(void *)4096, {kDLCUDA, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0}, y = x;
    y.data = (void *)8192;
    pick_pick(&x, 9, &y, NULL);
    unsetenv("MOCK_SITE");
    for (int i = 0; i < 2; i++) {
        KLStatus status = pick_synchronize(0, NULL);
        printf("status %d %.10s\\n", status.code, status.message);
    }
}
"""


def test_a_failure_on_the_gpu_is_reported_once(run, cc, mock_driver, tmp_path):
    source = "kernel pick(x: f32[N], k: i64) -> (y: f32[N]) { y = x[arange(N) * k] }"
    program = Program(source_from_text(source, "pick.kl"), search_path([]))
    code, header = export(
        program, {"pick": [{}]}, "sm_80", host_arch(), Path("pick.o"), shared=False
    )
    (site,) = pipeline.plan(program, Request("pick", {}, "cuda", "sm_80", host_arch())).sites
    (tmp_path / "pick.o").write_bytes(code)
    (tmp_path / "pick.h").write_text(header)
    (tmp_path / "main.c").write_text(FAILING_ON_MOCK)
    run(cc, "main.c", "pick.o", "-pthread", "-ldl")
    lines = run("./a.out", env=mock_driver | {"MOCK_SITE": str(site.key)}).splitlines()
    assert [line for line in lines if "status" in line] == ["status 2 pick.kl:1:", "status 0 "]


def test_a_missing_linker_is_named(run, tmp_path):
    environment = os.environ | {"PATH": str(tmp_path), "CC": ""}
    command = ("klc", "compile", "rows.kl", "--emit", "shared", "-o", "librows.so")
    assert "`cc`" in run(*command, status=1, env=environment)
    assert not list(tmp_path.glob("librows*"))


MIXED = """
from nn import gelu

kernel mix(x: f32[N]) -> (y: f32[N], narrow: bf16[N], whole: i32[N]) {
    elementwise i in N {
        let v = x[i]
        y[i] = gelu(v) + sin(v * 1000) * exp(v) + log(abs(v)) + v * 1e-40
        narrow[i] = v / 3
        var n = i32(v * 1e9)
        while n % 7 != 0 { n += 1 }
        whole[i] = n
    }
}
"""

HASH_OF_MIX = """
#include <stdio.h>
#include "mix.h"
enum { N = 100003 };
static float x[N];
static struct { float y[N]; int32_t whole[N]; uint16_t narrow[N]; } out;
int main(void) {
    int64_t shape[] = {N};
    for (int i = 0; i < N; i++) x[i] = (float)(2 * i - N) / 8192;
    DLTensor in = {x, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, shape, NULL, 0};
    DLTensor y = in, narrow = in, whole = in;
    y.data = out.y;
    narrow.data = out.narrow, narrow.dtype = (DLDataType){kDLBfloat, 16, 1};
    whole.data = out.whole, whole.dtype.code = kDLInt;
    mix_set_num_threads(3);
    int code = mix_mix(&in, &y, &narrow, &whole).code;
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof out; i++) hash = hash * 1099511628211u + ((uint8_t *)&out)[i];
    printf("%d %.3f %llx", code, out.y[N - 1], (unsigned long long)hash);
}
"""


def test_aarch64_gives_the_same_bits(run, cc, aarch64, tmp_path):
    (tmp_path / "mix.kl").write_text(MIXED)
    (tmp_path / "main.c").write_text(HASH_OF_MIX)
    run("klc", "compile", "mix.kl", "--emit", "object", "-o", "mix.o")
    run(cc, "main.c", "mix.o", "-pthread")
    here = run("./a.out")
    run("klc", "compile", "mix.kl", "--emit", "object", "-o", "mix.o", "--arch", "aarch64")
    run(aarch64.cc, "-static", "main.c", "mix.o", "-pthread")
    assert run(aarch64.emulator, "./a.out") == here
    assert here.startswith("0 ") and not here.startswith("0 0.000")
