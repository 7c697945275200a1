"""Builds a plan of one launch by hand, and runs it on any machine that is at hand.

A machine is a CPU's architecture, `sim` or `cuda`. All of a plan's arrays lie in one arena.
"""

import ctypes
import platform
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from klc.compiler.abi.targets import TARGETS
from klc.compiler.abi.variant import LaunchInfo, Site, Variant
from klc.compiler.lane import ops as lane
from klc.compiler.lane.passes import finish_body
from klc.compiler.llvm import artefacts
from klc.compiler.sim import simulate
from klc.lang.elements import Elem
from klc.lang.ir.builder import Builder
from klc.lang.ir.facts import Facts
from klc.lang.ir.ops import Opcode
from klc.lang.ir.values import TRUE, Value, constant
from klc.runtime.host import archs_within, host_arch
from klc.runtime.native.executable import CpuExecutable

CPUS = ["x86-64-v3", "x86-64-v4", "aarch64"]
GPUS = ["sim", pytest.param("cuda", marks=pytest.mark.gpu)]
SITE = Site(77, "{} and {}", "test.kl", 1, 1, 1, "")


def i64(number):
    return number if isinstance(number, Value) else constant(Elem.I64, number)


@dataclass
class Area:
    """An array in the arena. After a run, `array` has what the launch left there."""

    memory: lane.Global
    offset: int
    array: np.ndarray


class Rig(Builder):
    """The builder of the launch's body."""

    def __init__(self, machine, **launch):
        super().__init__()
        self.machine = machine
        self.target = TARGETS["sm_90" if machine in ("sim", "cuda") else machine]
        self.number, self.worker = Value(Elem.I64, "number"), Value(Elem.I64, "worker")
        self._arena, self._failure = Value(Elem.I64, "arena"), Value(Elem.I64, "failure")
        self._launch, self._areas, self._size = launch, [], 0

    def area(self, array, read_only=False):
        """Call it outside any nested block."""
        address = self.compute(Opcode.ADD, self._arena, i64(self._size))
        memory = lane.Global(f"area{len(self._areas)}", address, read_only)
        self._areas.append(Area(memory, self._size, np.ascontiguousarray(array)))
        self._size += array.nbytes + -array.nbytes % 64
        return self._areas[-1]

    def make(self, kind, elem, *fields, lanes=1):
        """Emits an operation with a result."""
        result = Value(elem, lanes=lanes)
        self.emit(kind(result, *fields))
        return result

    def place(self, memory, elem, index, lanes=1):
        """The `index`th aligned run of `lanes` elements."""
        memory = memory.memory if isinstance(memory, Area) else memory
        offset = self.compute(Opcode.MUL, i64(index), i64(elem.size * lanes))
        return lane.Location(memory, offset, i64(elem.size), min(elem.size * lanes, 16))

    def read(self, memory, elem, index, lanes=1):
        return self.make(lane.Read, elem, self.place(memory, elem, index, lanes), lanes=lanes)

    def write(self, memory, index, value):
        place = self.place(memory, value.elem, index, value.lanes)
        self.emit(lane.Write(place, value, value.lanes))

    def plan(self, count=1):
        captures = (self._failure, self._arena)
        body = finish_body(tuple(self.ops), self.target, Facts(), early_bytes=64)
        launch = lane.Launch("k", "k", captures, self.number, self.worker, body, **self._launch)
        run = lane.Run(launch, i64(count), captures)
        host = {self._arena: "arena"}, Value(Elem.I64), self._failure, (run,), (launch,)
        return lane.Plan("rig", self.target, *host, (), (), (SITE,), ())

    def run(self, count=1):
        """Runs `count` tasks or blocks. Gives the failure record, if there is one."""
        padded = np.zeros(self._size + 128, np.uint8)
        arena = padded[-padded.ctypes.data % 64 :][: self._size + 64]
        for area in self._areas:
            view = np.ndarray(area.array.shape, area.array.dtype, arena, area.offset)
            view[...], area.array = area.array, view
        plan, slots = self.plan(count), {"arena": arena.ctypes.data}
        if self.machine == "sim":
            return simulate(plan, slots)
        if self.machine == "cuda":
            return _run_on_gpu(plan, count, arena)
        if self.machine in archs_within(host_arch()):
            return executable(plan).run(slots)
        return _emulate(plan, arena)

    def code(self):
        """The launch's assembly, or its PTX."""
        plan = self.plan()
        return artefacts.ptx(plan) or artefacts.assembly(plan, self.target)


def bit_lengths(machine, numbers):
    """A rig with a divergent loop over 32 lanes, and the area that it overwrites."""
    rig = Rig(machine)
    area = rig.area(numbers)
    one, zero = constant(Elem.I32, 1), constant(Elem.I32, 0)
    left = rig.declare(rig.read(area, Elem.I32, rig.number, 32))
    steps, running = rig.declare(zero, lanes=32), rig.declare(TRUE, lanes=32)

    def head():
        rig.set(running, rig.all_of(rig.get(running), rig.compute(Opcode.LT, zero, rig.get(left))))
        return rig.make(lane.Vote, Elem.BOOL, "any", rig.get(running))

    def body():
        rig.set(left, rig.compute(Opcode.SHR, rig.get(left), one))
        more = rig.compute(Opcode.ADD, rig.get(steps), one)
        rig.set(steps, rig.select(rig.get(running), more, rig.get(steps)))

    rig.repeat(head, body)
    rig.write(area, rig.number, rig.get(steps))
    return rig, area


def executable(plan):
    launches = tuple(LaunchInfo(each.symbol, each.label, 1) for each in plan.launches)
    code = _object_code(plan)
    return CpuExecutable(Variant(plan.slots, (), (), launches, plan.sites, code, ""))


def _object_code(plan):
    code = artefacts.object_code(plan, plan.target)
    assert not undefined_symbols(code)
    return code


def skip_unless_runnable(machine):
    can_emulate = shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")
    absent = set(CPUS) - set(archs_within(host_arch())) - ({"aarch64"} if can_emulate else set())
    if machine in absent:
        pytest.skip(f"this {platform.machine()} CPU neither runs nor emulates {machine}")


def _emulate(plan, arena):
    with tempfile.TemporaryDirectory() as folder:
        code, program = Path(folder, "plan.o"), Path(folder, "runner")
        code.write_bytes(_object_code(plan))
        sources = [Path(__file__).with_name("runner.c"), code]
        subprocess.run(["aarch64-linux-gnu-gcc", "-static", *sources, "-o", program], check=True)
        output = subprocess.check_output(["qemu-aarch64", program], input=arena.tobytes())
    arena[:] = np.frombuffer(output, np.uint8)


def _run_on_gpu(plan, count, arena):
    from cuda.bindings import driver

    def call(name, *args):
        status, *outputs = getattr(driver, name)(*args)
        assert status == driver.CUresult.CUDA_SUCCESS, f"{name}: {status!r}"
        return outputs[0] if outputs else None

    call("cuInit", 0)
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
    module = call("cuModuleLoadData", artefacts.ptx(plan).encode() + b"\0")
    address = int(call("cuMemAlloc", arena.size))
    call("cuMemcpyHtoD", address, arena.ctypes.data, arena.size)
    # The arena's last 64 bytes serve as the failure record.
    captures = (address + arena.size - 64, address), (ctypes.c_int64, ctypes.c_int64)
    function, threads = call("cuModuleGetFunction", module, b"k"), plan.launches[0].threads
    call("cuLaunchKernel", function, count, 1, 1, threads, 1, 1, 0, 0, captures, 0)
    call("cuMemcpyDtoH", arena.ctypes.data, address, arena.size)
    call("cuMemFree", address)
    call("cuModuleUnload", module)
    call("cuCtxPopCurrent")
    claimed, *record = arena[-64:].view(np.int64).tolist()
    return tuple(record) if claimed else None


def assemble(ptx, arch):
    """Raises unless NVIDIA's assembler accepts `ptx`."""
    ptxas = shutil.which("ptxas") or pytest.skip("needs ptxas")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_text(ptx)
        subprocess.run([ptxas, "-O0", "-arch", arch, "k.ptx"], cwd=folder, check=True)


def undefined_symbols(object_code):
    nm = shutil.which("nm") or pytest.skip("needs nm")
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(object_code)
        return subprocess.check_output([nm, "--undefined-only", file.name], text=True).split()[1::2]
