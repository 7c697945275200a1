"""The services of `klc.compiler.abi.entry` on the CPU."""

from __future__ import annotations

from klc.compiler.abi.entry import FailureField, Status
from klc.compiler.abi.structures import SPARE_BLOCKS, EntryContext, Interrupt, Scratch, Spares
from klc.compiler.native import libc
from klc.compiler.native.context import enter, observed, status_of
from klc.compiler.native.pool import POOL, run_tasks
from klc.compiler.native.words import (
    GlobalStruct,
    StructView,
    Word,
    WordOperand,
    WordVariable,
    atomic,
    choose,
    give_if,
    local,
    routine,
    stack,
    when,
)

INTERRUPT = GlobalStruct("kl.interrupt", Interrupt)
SPARES = GlobalStruct("kl.spares", Spares)
"""The block last released at each depth. A repeated call finds its own pages there, still warm."""

HEADER_BYTES = 64
LARGEST_SPARE = 64 << 20
LARGEST_REQUEST = 1 << 56
HUGE_PAGE = 2 << 20
MADV_HUGEPAGE = 14


@routine
def run_on_cpu(
    executable: Word, slots: Word, failure: Word, _: Word, observer: Word
) -> WordOperand:
    failure[FailureField.CLAIMED] = failure[FailureField.SITE] = 0
    context = local(
        EntryContext,
        failure=failure,
        workers=POOL().threads,
        launch=launch_tasks.address,
        allocate=allocate_on_cpu.address,
        release=release_on_cpu.address,
        executable=executable,
        observer=observer,
    )
    status = enter(context, slots)
    return choose(status == Status.OK, status_of(context), status)


@routine
def launch_tasks(
    caller: Word, index: Word, task: Word, count: Word, captures: Word, _: Word, ascending: Word
) -> WordOperand:
    context = StructView(EntryContext, caller)
    with observed(context, index):
        run_tasks(caller, task, count, captures, ascending)
    return status_of(context)


@routine
def allocate_on_cpu(caller: Word, size: Word) -> WordOperand:
    give_if((size < 0) | (size > LARGEST_REQUEST))
    context, found = StructView(EntryContext, caller), WordVariable(0)
    with when(context.depth < SPARE_BLOCKS):
        found.set(atomic("xchg", SPARES().blocks + 8 * context.depth, 0))
    with when(found):
        # Dropping a block that is far too large is what gives memory back.
        capacity = StructView(Scratch, found).capacity
        with when((capacity < size) | (capacity > 8 * size + HUGE_PAGE)):
            libc.free(found)
            found.set(0)
    with when(found == 0):
        found.set(new_block(size))
        give_if(found == 0)
    StructView(Scratch, found).older = context.scratch
    context.scratch, context.depth = found, context.depth + 1
    return found + HEADER_BYTES


@routine
def new_block(size: Word) -> WordOperand:
    is_large, result = size >= 2 * HUGE_PAGE, stack(1)
    alignment = choose(is_large, HUGE_PAGE, HEADER_BYTES)
    give_if(libc.posix_memalign(result, alignment, size + HEADER_BYTES).as_int())
    with when(is_large):
        libc.madvise(result[0], size, MADV_HUGEPAGE)
    StructView(Scratch, result[0]).capacity = size
    return result[0]


@routine
def release_on_cpu(caller: Word) -> None:
    context = StructView(EntryContext, caller)
    block = StructView(Scratch, context.scratch)
    context.scratch, context.depth = block.older, context.depth - 1
    unwanted = WordVariable(block.address)
    with when((context.depth < SPARE_BLOCKS) & (block.capacity <= LARGEST_SPARE)):
        unwanted.set(atomic("xchg", SPARES().blocks + 8 * context.depth, block.address))
    libc.free(unwanted)


@routine
def on_interrupt(signal: Word, information: Word, machine_state: Word) -> None:
    """Handles SIGINT: stops the main thread's kernel, if it has one, and passes the signal on."""
    interrupt = INTERRUPT()
    atomic("xchg", interrupt.failure + 8 * FailureField.CLAIMED, 1)
    interrupt.previous(signal, information, machine_state)
