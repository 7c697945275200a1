"""The ELF loader, on both families of CPU."""

import ctypes
import subprocess

import pytest

from klc.compiler.abi.build import compile_service
from klc.compiler.abi.targets import TARGETS
from klc.compiler.llvm import toolchain
from klc.runtime.host import host_arch
from klc.runtime.native.loader import Image, ImageLayout

# It adds 20 + 3 + 400 + 5000 + 60000, each reached through a different kind of relocation.
PROGRAM = """
@bytes = internal constant [2 x i8] [i8 1, i8 3]
@halves = internal global i16 400
@vector = internal global <4 x i32> <i32 0, i32 5000, i32 0, i32 0>
@table = internal global ptr @twenty
@zeros = global i64 0
declare i64 @outside(i64)

define internal i64 @twenty() noinline { ret i64 20 }

define i64 @total(i64 %one) {
  %function = load volatile ptr, ptr @table
  %a = call i64 %function()
  %at = getelementptr i8, ptr @bytes, i64 %one
  %byte = load i8, ptr %at
  %b = zext i8 %byte to i64
  %half = load volatile i16, ptr @halves
  %c = zext i16 %half to i64
  %lanes = load volatile <4 x i32>, ptr @vector
  %lane = extractelement <4 x i32> %lanes, i64 %one
  %d = zext i32 %lane to i64
  store volatile i64 30000, ptr @zeros
  %stored = load volatile i64, ptr @zeros
  %e = call i64 @outside(i64 %stored)
  %ab = add i64 %a, %b
  %cd = add i64 %c, %d
  %abcd = add i64 %ab, %cd
  %sum = add i64 %abcd, %e
  ret i64 %sum
}
"""

HARNESS = """
#include <stdio.h>
#include <sys/mman.h>
static long twice(long x) { return 2 * x; }
int main(void) {
    char *base = mmap((void *)%d, 1 << 20, 7, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    long size = fread(base, 1, 1 << 20, stdin);
    for (long *word = (long *)base; (char *)word < base + size; word++)
        if (*word == %d) *word = (long)twice;
    __builtin___clear_cache(base, base + size);
    printf("%%ld", ((long (*)(long))(base + %d))(1));
}
"""


def test_aarch64_code_runs_where_it_was_linked_for(aarch64, tmp_path):
    base, placeholder = 0x20_0000_0000, 0x1234_5678_9ABC
    layout = ImageLayout(toolchain.object_code(TARGETS["aarch64"], PROGRAM, optimise=False))
    (tmp_path / "main.c").write_text(HARNESS % (base, placeholder, layout.offsets()["total"]))
    subprocess.run([aarch64.cc, "-static", "main.c"], cwd=tmp_path, check=True)
    image = layout.link(base, lambda name: placeholder)
    assert subprocess.check_output([aarch64.emulator, tmp_path / "a.out"], input=image) == b"65423"


def test_code_runs_in_this_process():
    program = PROGRAM.replace("@outside", "@labs")
    image = Image(toolchain.object_code(TARGETS[host_arch()], program, optimise=False))
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(image.symbols["total"])(1) == 35423


@pytest.mark.parametrize("unit", ["cpu", "cuda", "entry"])
def test_the_services_link_for_aarch64(unit):
    layout = ImageLayout(compile_service(unit, "aarch64"))
    assert len(layout.link(1 << 40, lambda name: 8)) == layout.size
