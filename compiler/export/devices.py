"""What exported code does in place of the Python runtime: set a device up, run, and report."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

from klc.compiler.abi.entry import FAILURE_FIELDS, FailureField, Status
from klc.compiler.abi.structures import (
    DRIVER_FUNCTIONS,
    DRIVER_VERSION,
    MAX_THREADS,
    DLTensor,
    ExecutableRecord,
    Gpu,
    LoadedLaunch,
    words,
)
from klc.compiler.export.function import Compiled
from klc.compiler.export.status import StatusCode, attempt, failing, refuse_if, say
from klc.compiler.native import libc
from klc.compiler.native.affinity import usable_cpus
from klc.compiler.native.cpu import run_on_cpu
from klc.compiler.native.cuda import driver_status, loaded_launch, prepare_gpu, run_on_gpu
from klc.compiler.native.pool import POOL, forget_workers
from klc.compiler.native.words import (
    External,
    GlobalStruct,
    Routine,
    StructView,
    Word,
    WordOperand,
    WordVariable,
    atomic,
    atomic_load,
    choose,
    each,
    give_if,
    least,
    local,
    routine,
    stack,
    string,
    when,
    word,
)

MAX_GPUS = 64
RTLD_NOW = 2
LOADING_FUNCTIONS = (
    "cuCtxSynchronize",
    "cuDevicePrimaryCtxRetain",
    "cuGetErrorName",
    "cuInit",
    "cuModuleGetFunction",
    "cuModuleLoadData",
)


class Process(ctypes.Structure):
    """On Linux, zeros are a fresh `pthread_once_t` and an unlocked mutex."""

    _fields_ = [
        *words("once", *LOADING_FUNCTIONS),
        *words("mutex", count=8),
        *words("is_open", count=MAX_GPUS),
        ("gpus", Gpu * MAX_GPUS),
    ]


class Loaded(ctypes.Structure):
    """A variant's table of launches on each GPU, or null."""

    _fields_ = words("launches", count=MAX_GPUS)


PROCESS = GlobalStruct("kl.process", Process)


def _entry(compiled: Compiled) -> Word:
    return External(compiled.symbol, 2, hidden=True).address


def _report(status: Word, outcome: Word) -> None:
    with failing(outcome == Status.OUT_OF_MEMORY, StatusCode.DEVICE_ERROR):
        say(status, "out of memory for the kernel's temporary tensors")


# The CPU


def call_on_cpu(status: Word, compiled: Compiled, slots: Word, explain: Routine) -> WordOperand:
    """`explain(status, record)` words a failure record."""
    start_cpu()
    record, executable = stack(FAILURE_FIELDS), local(ExecutableRecord, entry=_entry(compiled))
    outcome = run_on_cpu(executable.address, slots, record, 0, 0)
    _report(status, outcome)
    with failing(outcome, StatusCode.KERNEL_ERROR):
        explain(status, record)
    return StatusCode.OK


def start_cpu() -> None:
    libc.pthread_once(PROCESS().address_of("once"), prepare_cpu.address)


@routine
def prepare_cpu() -> None:
    count, setting = WordVariable(0), libc.getenv(string("KLC_NUM_THREADS"))
    with when(setting):
        count.set(libc.strtol(setting, 0, 10))
    with when(count < 1):
        count.set(usable_cpus())
    POOL().threads = least(count, MAX_THREADS)
    libc.pthread_atfork(0, 0, forget_workers.address)


def set_threads(status: Word, count: Word) -> None:
    is_wrong = (count < 1) | (count > MAX_THREADS)
    refuse_if(is_wrong, status, f"the count must be from 1 to {MAX_THREADS}, not ", count)
    start_cpu()
    POOL().threads = count


# GPUs


def _gpu(ordinal: Word) -> StructView:
    return StructView(Gpu, PROCESS().gpus + ordinal * ctypes.sizeof(Gpu))


@routine
def report_driver(status: Word, outcome: Word) -> None:
    with failing(outcome >= Status.DRIVER, StatusCode.DEVICE_ERROR):
        name = stack(1)
        PROCESS().cuGetErrorName(outcome - Status.DRIVER, name)
        say(status, "the CUDA driver reported ", (choose(name[0], name[0], string("an error")),))


def _require(status: Word, result: Word) -> None:
    attempt(report_driver(status, driver_status(result)))


def _once(flag: Word, build: Routine, *arguments: WordOperand) -> None:
    """Runs `build`, under the lock, until it has set the word at `flag`. Passes on its failure."""
    with when(atomic_load(flag) == 0):
        code = WordVariable(StatusCode.OK)
        libc.pthread_mutex_lock(PROCESS().mutex)
        with when(flag[0] == 0):
            code.set(build(*arguments, flag))
        libc.pthread_mutex_unlock(PROCESS().mutex)
        attempt(code)


@routine
def open_gpu(status: Word, ordinal: Word, is_open: Word) -> None:
    process, gpu, cell = PROCESS(), _gpu(ordinal), stack(1)
    library = libc.dlopen(string("libcuda.so.1"), RTLD_NOW)
    with failing(library == 0, StatusCode.DEVICE_ERROR):
        say(status, "there is no NVIDIA driver: libcuda.so.1 cannot be loaded")
    find = libc.dlsym(library, string("cuGetProcAddress_v2"))
    for table, names in ((gpu, DRIVER_FUNCTIONS), (process, LOADING_FUNCTIONS)):
        for name in names:
            cell[0] = 0
            with when(find):
                find(string(name), cell, DRIVER_VERSION, 0, 0)
            with failing(cell[0] == 0, StatusCode.DEVICE_ERROR):
                say(status, "the NVIDIA driver is too old: it lacks ", (string(name),))
            setattr(table, name, cell[0])
    _require(status, process.cuInit(0))
    _require(status, gpu.cuDeviceGet(cell, ordinal))
    _require(status, process.cuDevicePrimaryCtxRetain(gpu.address_of("context"), cell[0].as_int()))
    attempt(report_driver(status, prepare_gpu(gpu.address, ordinal)))
    atomic("xchg", is_open, True)


@routine
def use_gpu(status: Word, ordinal: Word) -> None:
    refuse_if((ordinal < 0) | (ordinal >= MAX_GPUS), status, "there is no GPU ", ordinal)
    _once(PROCESS().is_open + 8 * ordinal, open_gpu, status, ordinal)


@routine
def load_module(
    status: Word, ordinal: Word, ptx: Word, count: Word, listing: Word, loaded: Word
) -> None:
    """`listing` holds `count` launches, with each function's name in its place."""
    process, gpu, module = PROCESS(), _gpu(ordinal), stack(1)
    launches = libc.malloc(ctypes.sizeof(LoadedLaunch) * count + 1)
    _report(status, choose(launches, Status.OK, Status.OUT_OF_MEMORY))
    gpu.cuCtxPushCurrent(gpu.context)
    result = WordVariable(0)
    with when(count):
        result.set(process.cuModuleLoadData(module, ptx).as_int())
    with each(count) as index, when(result == 0):
        listed, launch = loaded_launch(listing, index), loaded_launch(launches, index)
        launch.threads, launch.shared_bytes = listed.threads, listed.shared_bytes
        launch.tensor_maps = listed.tensor_maps
        function = launch.address_of("function")
        result.set(process.cuModuleGetFunction(function, module[0], listed.function).as_int())
    gpu.cuCtxPopCurrent(stack(1))
    with when(result):
        libc.free(launches)
    _require(status, result)
    atomic("xchg", loaded, launches)


@routine
def take_failure(status: Word, ordinal: Word, explain: Word) -> None:
    """Reports, once, a check that failed in any launch so far."""
    gpu = _gpu(ordinal)
    give_if(atomic_load(gpu.failure + 8 * FailureField.CLAIMED) == 0, StatusCode.OK)
    gpu.cuCtxPushCurrent(gpu.context)
    result = PROCESS().cuCtxSynchronize()
    gpu.cuCtxPopCurrent(stack(1))
    _require(status, result)
    with failing(True, StatusCode.KERNEL_ERROR):
        explain(status, gpu.failure)
        libc.memset(gpu.failure, 0, 8 * FAILURE_FIELDS)


def common_gpu(status: Word, tensors: Mapping[str, Word]) -> Word:
    """The ordinal of the GPU that holds all these `DLTensor`s, made ready."""
    ordinals = {name: StructView(DLTensor, tensor).device_id for name, tensor in tensors.items()}
    (first, ordinal), *others = ordinals.items() or [("", word(0))]
    for name, other in others:
        with failing(other != ordinal):
            say(status, f"`{name}` is on GPU ", other, f", but `{first}` is on GPU ", ordinal)
    attempt(use_gpu(status, ordinal))
    return ordinal


def call_on_gpu(
    status: Word, compiled: Compiled, slots: Word, explain: Routine, ordinal: Word, stream: Word
) -> WordOperand:
    attempt(take_failure(status, ordinal, explain.address))
    launches = compiled.variant.launches
    listing = stack(1 + ctypes.sizeof(LoadedLaunch) // 8 * len(launches))
    for index, launch in enumerate(launches):
        listed = loaded_launch(listing, index)
        listed.function = string(launch.symbol)
        listed.threads, listed.shared_bytes = launch.threads, launch.shared_bytes
        listed.tensor_maps = launch.tensor_maps
    loaded = GlobalStruct(f"{compiled.symbol}.loaded", Loaded)().launches + 8 * ordinal
    _once(
        loaded, load_module, status, ordinal, string(compiled.variant.ptx), len(launches), listing
    )

    gpu = _gpu(ordinal).address
    executable = local(ExecutableRecord, entry=_entry(compiled), gpu=gpu, launches=loaded[0])
    outcome = run_on_gpu(executable.address, slots, 0, stream, 0)
    _report(status, outcome)
    attempt(report_driver(status, outcome))
    with when(outcome):
        attempt(take_failure(status, ordinal, explain.address))
    with failing(outcome, StatusCode.KERNEL_ERROR):
        say(status, "the call was cut short, because a kernel of another thread failed")
    return StatusCode.OK


def synchronize(status: Word, explain: Routine, ordinal: Word, stream: Word) -> WordOperand:
    attempt(use_gpu(status, ordinal))
    gpu = _gpu(ordinal)
    gpu.cuCtxPushCurrent(gpu.context)
    result = gpu.cuStreamSynchronize(stream)
    gpu.cuCtxPopCurrent(stack(1))
    _require(status, result)
    return take_failure(status, ordinal, explain.address)
