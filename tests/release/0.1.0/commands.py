"""Uses every command and flag, as `python -m klc.cli` but in one process."""

import io
import json
import os
import runpy
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

os.environ |= {"KLC_CACHE_DIR": str(Path("cache").resolve()), "KLC_NUM_THREADS": "2"}


def klc(line, status=0):
    sys.argv = ["klc", *shlex.split(line)]
    with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as ending:
        runpy.run_module("klc.cli", run_name="__main__")
    assert ending.value.code == status, line
    return printed.getvalue()


def run(line):
    return json.loads(klc(f"run {line} --json"))


Path("wrong.kl").write_text("kernel k(x: f32[M], y: f32[N]) -> (z: f32[M]) { z=x+y }\n")
(found,) = json.loads(klc("check wrong.kl kernels.kl --include include --format json", status=1))
assert found.keys() >= {"severity", "code", "message", "file", "line", "column"}
assert "kernel" in klc(f"explain {found['code']}")
klc("fmt --check wrong.kl", status=1)
klc("fmt wrong.kl")
assert "z = x + y" in Path("wrong.kl").read_text()
assert "2 passed" in klc("test kernels.kl -I include -k 'device scope' --target cpu --target sim")

klc("run kernels.klm weighted x=[[-1,2],[3,4]] -D T=f32 --out y=y.npy --threads 1 --trace t.json")
assert json.loads(Path("t.json").read_text())["traceEvents"][0]["name"] == "weigh"
klc("run kernels.klm weighted x=y.npy -o y.csv --target cpu")
assert run("kernels.klm extremes x=y.csv --target sim") == {"low": 0, "high": [18, 36]}
klc("run kernels.kl scale x=randint(2,3,2) --define TIMES=5 -I include --seed 7 -o x.safetensors")
assert run("kernels.klm scale x=x.safetensors:x by=0.5") == {"x": [10, 10]}
klc("run kernels.klm weighted x=rand(2,3) -o y.png")
klc("run kernels.klm weighted x=y.png")
klc("run kernels.klm missing", status=2)

timing = "--seconds 0.01 --target cpu --threads 1 --seed 1 --json"
figures = json.loads(klc(f"bench kernels.klm weighted x=randn(4,8) {timing}"))
assert figures.keys() >= {"kernel", "target", "seconds", "calls", "bytes"}
assert figures.keys() >= {"gbps", "copy_gbps", "share_of_copy"}
choices = "-I include -D T=bf16 --target cuda --arch sm_90"
assert "relu(x)" in klc(f"inspect kernels.kl weighted x=ones(64) {choices}")

build = "compile kernels.kl -I include --kernel pick"
klc(f"{build} --emit klm --target cpu --target cuda --arch native --arch sm_80 --output new.klm")
assert run("new.klm pick x=arange(4) index=2 invert=false") == {"y": 2}
klc(f"{build} --emit object --arch aarch64 -o arm.o")
assert "KLStatus arm_pick(" in Path("arm.h").read_text()
klc(f"{build} --emit object --target cuda --arch sm_80 -o gpu.o")
assert "KLStatus gpu_synchronize(" in Path("gpu.h").read_text()
assert ".target sm_90" in klc("compile kernels.kl -I include -k pick --emit ptx --arch sm_90")
for form in ("ast", "ir", "llvm", "asm"):
    assert klc(f"{build} --emit {form}")

assert klc("--version").startswith("klc ") and "cpu" in klc("info")
assert os.environ["KLC_CACHE_DIR"] in klc("cache")
klc("cache clear")
klc("lsp --help")
