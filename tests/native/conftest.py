"""Entries written directly against the ABI, to test the services without the compiler."""

import pytest

from klc.compiler.abi import ENTRY
from klc.compiler.llvm import toolchain
from klc.compiler.support.words import Module, Routine
from klc.compiler.targets import TARGETS
from klc.compiler.variant import LaunchInfo, Variant
from klc.lang.elements import Elem
from klc.runtime.host import host_arch
from klc.runtime.native import services


@pytest.fixture(scope="session")
def variant_of():
    def build(entry, *slots):
        target = TARGETS[host_arch()]
        module = Module(target.family)
        module.publish(Routine(ENTRY, 2, entry))
        code = toolchain.object_code(target, str(module), optimise=False)
        launches = (LaunchInfo("first", "first", 128),)
        return Variant(tuple((name, Elem.I64) for name in slots), (), (), launches, (), code, "")

    return build


@pytest.fixture
def set_threads():
    before = services.threads()
    yield services.set_threads
    services.set_threads(before)
