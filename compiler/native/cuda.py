"""The services of `abi.entry` on an NVIDIA GPU, through the driver's function table."""

from __future__ import annotations

import ctypes

from klc.compiler.abi.entry import FAILURE_FIELDS, Status
from klc.compiler.abi.structures import (
    EntryContext,
    ExecutableRecord,
    Gpu,
    LoadedLaunch,
    Scratch,
    words,
)
from klc.compiler.native import libc
from klc.compiler.native.context import enter, observed, status_of
from klc.compiler.native.words import (
    StructView,
    Word,
    WordOperand,
    WordVariable,
    choose,
    each,
    give,
    give_if,
    load,
    local,
    routine,
    stack,
    when,
)

# From cuda.h.
ERROR_INVALID_VALUE = 1
ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115
FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8
HOST_ALLOC_PORTABLE_AND_MAPPED = 0x01 | 0x02
ALLOCATION_TYPE_PINNED = 1
LOCATION_TYPE_DEVICE = 1
POOL_RELEASE_THRESHOLD = 4

MAX_BLOCKS = 2**31 - 1
KEPT_SCRATCH_BYTES = 256 << 20
"""By default a pool returns all its memory at each synchronisation, and the next call is slow."""


class PoolProperties(ctypes.Structure):
    """`CUmemPoolProps`."""

    _fields_ = [
        *[(name, ctypes.c_int32) for name in ("kind", "handles", "location", "ordinal")],
        *words("reserved", count=9),
    ]


def driver_status(result: Word) -> Word:
    code = result.as_int()
    return choose(code, Status.DRIVER + code, Status.OK)


def require(result: Word) -> None:
    """Returns from the function if a call to the driver failed."""
    give_if(result.as_int(), driver_status(result))


def loaded_launch(table: Word, index: WordOperand) -> StructView:
    return StructView(LoadedLaunch, table + ctypes.sizeof(LoadedLaunch) * index)


def _gpu(context: StructView) -> StructView:
    return StructView(Gpu, StructView(ExecutableRecord, context.executable).gpu)


@routine
def prepare_gpu(address: Word, ordinal: Word) -> WordOperand:
    """Fills in a `Gpu` that has its context and its function table."""
    gpu = StructView(Gpu, address)
    require(gpu.cuCtxPushCurrent(gpu.context))
    status = prepare_current_gpu(address, ordinal)
    gpu.cuCtxPopCurrent(stack(1))
    return status


@routine
def prepare_current_gpu(address: Word, ordinal: Word) -> WordOperand:
    gpu, cell = StructView(Gpu, address), stack(1)
    require(gpu.cuDeviceGet(cell, ordinal))
    device = load(cell, 4)
    require(gpu.cuDeviceGetAttribute(cell, ATTRIBUTE_MULTIPROCESSOR_COUNT, device))
    gpu.multiprocessors = load(cell, 4)

    # With unified addressing, mapped memory has the same address on both sides.
    size = 8 * FAILURE_FIELDS
    require(gpu.cuMemHostAlloc(gpu.address_of("failure"), size, HOST_ALLOC_PORTABLE_AND_MAPPED))
    libc.memset(gpu.failure, 0, size)

    # Some virtual GPUs have no pools. Their `pool` stays null.
    require(gpu.cuDeviceGetAttribute(cell, ATTRIBUTE_MEMORY_POOLS_SUPPORTED, device))
    give_if(load(cell, 4) == 0, Status.OK)
    properties = local(
        PoolProperties, kind=ALLOCATION_TYPE_PINNED, location=LOCATION_TYPE_DEVICE, ordinal=ordinal
    )
    require(gpu.cuMemPoolCreate(gpu.address_of("pool"), properties.address))
    cell[0] = KEPT_SCRATCH_BYTES
    return driver_status(gpu.cuMemPoolSetAttribute(gpu.pool, POOL_RELEASE_THRESHOLD, cell))


@routine
def run_on_gpu(executable: Word, slots: Word, _: Word, stream: Word, observer: Word) -> WordOperand:
    """Failures go to the GPU's own record, which outlives the call."""
    gpu, current = StructView(Gpu, StructView(ExecutableRecord, executable).gpu), stack(1)
    context = local(
        EntryContext,
        failure=gpu.failure,
        workers=gpu.multiprocessors,
        launch=launch_blocks.address,
        allocate=allocate_on_gpu.address,
        release=release_on_gpu.address,
        fetch=fetch.address,
        map_tensor=gpu.cuTensorMapEncodeTiled,
        executable=executable,
        stream=stream,
        observer=observer,
    )
    require(gpu.cuCtxGetCurrent(current))
    is_foreign = current[0] != gpu.context
    with when(is_foreign):
        require(gpu.cuCtxPushCurrent(gpu.context))
    status = enter(context, slots)
    with when(is_foreign):
        gpu.cuCtxPopCurrent(current)
    return status


@routine
def launch_blocks(
    caller: Word, index: Word, _: Word, count: Word, captures: Word, captured: Word, __: Word
) -> WordOperand:
    give_if(count <= 0, Status.OK)
    give_if(count > MAX_BLOCKS, Status.DRIVER + ERROR_INVALID_VALUE)
    context, parameters = StructView(EntryContext, caller), stack(captured)
    launch = loaded_launch(StructView(ExecutableRecord, context.executable).launches, index)
    with each(captured) as position:
        is_map = position >= captured - launch.tensor_maps
        parameters[position] = choose(is_map, captures[position], captures + 8 * position)
    with when(launch.shared_bytes):
        attribute = FUNCTION_MAX_DYNAMIC_SHARED_BYTES
        require(_gpu(context).cuFuncSetAttribute(launch.function, attribute, launch.shared_bytes))
    with observed(context, index):
        grid, block = (count, 1, 1), (launch.threads, 1, 1)
        result = _gpu(context).cuLaunchKernel(
            launch.function, *grid, *block, launch.shared_bytes, context.stream, parameters, 0
        )
    return driver_status(result)


@routine
def allocate_on_gpu(caller: Word, size: Word) -> WordOperand:
    """Allocates from the pool if there is one, as only that can be captured in a graph."""
    context = StructView(EntryContext, caller)
    gpu, block = _gpu(context), StructView(Scratch, libc.malloc(ctypes.sizeof(Scratch)))
    give_if(block.address == 0)
    # The driver answers a request for nothing with null, which would read as a failure.
    size, memory = choose(size, size, 1), block.address_of("memory")
    result = WordVariable(0)
    with when(gpu.pool):
        result.set(gpu.cuMemAllocFromPoolAsync(memory, size, gpu.pool, context.stream))
    with when(gpu.pool == 0):
        result.set(gpu.cuMemAlloc(memory, size))
    with when(result.as_int()):
        libc.free(block.address)
        give()
    block.older, context.scratch = context.scratch, block.address
    return block.memory


@routine
def release_on_gpu(caller: Word) -> None:
    context = StructView(EntryContext, caller)
    block = StructView(Scratch, context.scratch)
    context.scratch = block.older
    gpu = _gpu(context)
    with when(gpu.pool):
        gpu.cuMemFreeAsync(block.memory, context.stream)
    with when(gpu.pool == 0):
        gpu.cuStreamSynchronize(context.stream)
        gpu.cuMemFree(block.memory)
    libc.free(block.address)


@routine
def fetch(caller: Word, host: Word, device: Word, size: Word) -> WordOperand:
    context = StructView(EntryContext, caller)
    gpu = _gpu(context)
    with when(size):
        require(gpu.cuMemcpyDtoHAsync(host, device, size, context.stream))
    require(gpu.cuStreamSynchronize(context.stream))
    return status_of(context)
