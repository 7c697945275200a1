"""Entries written directly against the ABI, to test the services without the compiler."""

import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from klc.compiler.abi.entry import ENTRY
from klc.compiler.abi.targets import TARGETS
from klc.compiler.abi.variant import LaunchInfo, Variant
from klc.compiler.llvm import toolchain
from klc.compiler.native.words import NativeModule, Routine
from klc.lang.elements import Elem
from klc.runtime.host import host_arch


@pytest.fixture(scope="session")
def variant_of():
    def build(entry, *slots):
        target = TARGETS[host_arch()]
        module = NativeModule(target)
        module.publish(Routine(ENTRY, 2, entry))
        code = toolchain.object_code(target, str(module), optimise=False)
        launches = (LaunchInfo("first", "first", 128),)
        return Variant(tuple((name, Elem.I64) for name in slots), (), (), launches, (), code, "")

    return build


@pytest.fixture(scope="session")
def cc():
    return shutil.which("cc") or pytest.skip("needs a C compiler")


@pytest.fixture(scope="session")
def mock_driver(cc, tmp_path_factory):
    """An environment in which a new process finds the mock in place of the CUDA driver."""
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("mock_driver.c")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([cc, *options, source, "-o", folder / "libcuda.so.1"], check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture(scope="session")
def aarch64():
    cc, emulator = shutil.which("aarch64-linux-gnu-gcc"), shutil.which("qemu-aarch64")
    if not (cc and emulator):
        pytest.skip("needs Debian's gcc-aarch64-linux-gnu and qemu-user")
    return SimpleNamespace(cc=cc, emulator=emulator)
