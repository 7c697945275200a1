"""The CPU's thread pool: one job at a time, whose caller is worker 0.

The caller writes the job, opens the latch, and takes task numbers like any other worker. The
other workers count themselves in and out of the latch. When the numbers run out the caller closes
it and waits only for those counted in, so a worker that is slow to wake delays nobody.

Each worker starts on a share of its own, so that a later job over the same data finds it in the
same core's caches, and then helps with the others. Tasks that must start in order are one share.
"""

from __future__ import annotations

import ctypes

from klc.compiler.abi.structures import EntryContext, Pool, Share, Sleeper
from klc.compiler.native import libc
from klc.compiler.native.affinity import MASK_BYTES, MASK_WORDS, read_affinity
from klc.compiler.native.context import has_failed
from klc.compiler.native.processor import pause
from klc.compiler.native.words import (
    GlobalStruct,
    StructView,
    Word,
    WordOperand,
    WordVariable,
    atomic,
    atomic_load,
    choose,
    each,
    give,
    give_if,
    instruction,
    least,
    loop,
    routine,
    stack,
    when,
)

POOL = GlobalStruct("kl.pool", Pool)

OPEN = 1 << 32
"""The latch holds this bit, plus the number of workers counted in."""
SPINS = 2048
"""Some tens of microseconds: enough to bridge two launches, too little to starve other pools."""
YIELDS = 2048
NAP_MICROSECONDS = 50
FAN_OUT = 4
"""Each worker wakes this many more, so that the caller does not pay for waking them all."""
STACK_BYTES = 16 << 20


def _sleeper(number: Word) -> StructView:
    return StructView(Sleeper, POOL().sleepers + number * ctypes.sizeof(Sleeper))


def _share(number: Word) -> StructView:
    return StructView(Share, POOL().shares + number * ctypes.sizeof(Share))


def _shared(field: str) -> Word:
    return atomic_load(POOL().address_of(field))


@routine
def run_tasks(caller: Word, task: Word, count: Word, captures: Word, ascending: Word) -> None:
    """Runs every task: on the pool, or alone for as long as another caller has it."""
    context, busy = StructView(EntryContext, caller), POOL().address_of("busy")
    with each(count) as number:
        give_if(has_failed(context))
        with when((number + 1 < count) & (context.workers > 1)), when(atomic("xchg", busy, 1) == 0):
            share_tasks(caller, task, number, count, captures, ascending)
            atomic("xchg", busy, 0)
            give()
        task(caller, captures, number, 0)


@routine
def share_tasks(
    caller: Word, task: Word, first: Word, count: Word, captures: Word, ascending: Word
) -> None:
    pool = POOL()
    workers = start_workers(least(StructView(EntryContext, caller).workers, count - first))
    pool.context, pool.task, pool.captures = caller, task, captures
    pool.share_count = shares = choose(ascending, 1, workers)
    size = Word(instruction("sdiv i64 {}, {}", count - first, shares))
    longer = count - first - size * shares
    with each(shares) as number:
        share, start = _share(number), first + number * size + least(number, longer)
        share.next, share.end = start, start + size + choose(number < longer, 1, 0)
    atomic("xchg", pool.address_of("workers"), workers)
    atomic("add", pool.address_of("latch"), OPEN)
    atomic("add", pool.address_of("job"), 1)
    wake_workers(0)
    take_tasks(0)
    atomic("sub", pool.address_of("latch"), OPEN)

    waited = WordVariable(0)
    with loop() as leave_if:
        leave_if(_shared("latch") == 0)
        pause()
        with when(waited > SPINS):
            libc.sched_yield()
        with when(waited > SPINS + YIELDS):
            libc.usleep(NAP_MICROSECONDS)
        waited.set(waited + 1)


@routine
def take_tasks(worker: Word) -> None:
    """Runs tasks until none is left. A task once taken must run: a later one may wait for it."""
    pool = POOL()
    context = StructView(EntryContext, pool.context)
    task, captures, shares = pool.task, pool.captures, pool.share_count
    own = least(worker, shares - 1)
    with each(own + shares, start=own) as turn, loop() as leave_if:
        share = _share(choose(turn < shares, turn, turn - shares))
        give_if(has_failed(context))
        # Every worker comes by, so a finished share is only read.
        leave_if(atomic_load(share.address_of("next")) >= share.end)
        number = atomic("add", share.address_of("next"), 1)
        leave_if(number >= share.end)
        task(context.address, captures, number, worker)


@routine
def start_workers(wanted: Word) -> WordOperand:
    """Gives the number of workers, caller included: less than `wanted` if threads run out.

    A new thread inherits its creator's floating-point mode, which is already the right one, and its
    affinity, which may be a single CPU.
    """
    pool, attributes, thread, mask = POOL(), stack(16), stack(1), stack(MASK_WORDS)
    give_if(wanted <= pool.started + 1, wanted)
    read_affinity(mask)
    with each(wanted, start=pool.started + 1) as number:
        sleeper = _sleeper(number)
        sleeper.asleep = 0
        libc.pthread_mutex_init(sleeper.mutex, 0)
        libc.pthread_cond_init(sleeper.condition, 0)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, STACK_BYTES)
        error = libc.pthread_create(thread, attributes, work_for_ever.address, number).as_int()
        libc.pthread_attr_destroy(attributes)
        give_if(error, number)
        libc.pthread_setaffinity_np(thread[0], MASK_BYTES, mask)
        pool.started = number
    return wanted


@routine
def work_for_ever(number: Word) -> None:
    latch, last_job = POOL().address_of("latch"), WordVariable(0)
    with loop():
        wait_for_job(number, last_job)
        last_job.set(_shared("job"))
        with when(atomic_load(latch) & OPEN):
            wake_workers(number)
            # The job may have changed since we looked; once we are counted in it cannot.
            with when(atomic("add", latch, 1) & OPEN), when(number < _shared("workers")):
                take_tasks(number)
            atomic("sub", latch, 1)


@routine
def wait_for_job(number: Word, last_job: Word) -> None:
    def is_wanted() -> Word:
        return (_shared("job") != last_job) & (number < _shared("workers"))

    with each(SPINS):
        give_if(is_wanted())
        pause()
    sleeper = _sleeper(number)
    libc.pthread_mutex_lock(sleeper.mutex)
    with loop() as leave_if:
        # Either we see the new job, or whoever announced it sees that we sleep.
        atomic("xchg", sleeper.address_of("asleep"), 1)
        leave_if(is_wanted())
        libc.pthread_cond_wait(sleeper.condition, sleeper.mutex)
    atomic("xchg", sleeper.address_of("asleep"), 0)
    libc.pthread_mutex_unlock(sleeper.mutex)


@routine
def wake_workers(parent: Word) -> None:
    first = parent * FAN_OUT + 1
    with each(least(first + FAN_OUT, _shared("workers")), start=first) as number:
        sleeper = _sleeper(number)
        asleep = sleeper.address_of("asleep")
        with when(atomic_load(asleep)), when(atomic("xchg", asleep, 0)):
            # Once we have held its mutex, it is waiting and cannot miss the signal.
            libc.pthread_mutex_lock(sleeper.mutex)
            libc.pthread_mutex_unlock(sleeper.mutex)
            libc.pthread_cond_signal(sleeper.condition)


@routine
def forget_workers() -> None:
    """Empties the pool in the child of a `fork`, which has none of its parent's threads."""
    pool = POOL()
    pool.started = pool.busy = pool.latch = pool.workers = 0
