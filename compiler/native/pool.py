"""The CPU's thread pool: one job at a time, whose caller is worker 0.

The caller writes the job, opens the *gate*, and takes numbers like any other worker. Helpers
count themselves in and out at the gate. When the numbers run out the caller shuts it and waits
only for those inside, so a helper that is slow to wake delays nobody.
"""

from __future__ import annotations

import ctypes

from klc.compiler.abi.entry import FailureField
from klc.compiler.abi.structures import Context, Pool, Worker
from klc.compiler.native import libc
from klc.compiler.native.processor import pause
from klc.compiler.native.words import (
    Global,
    Operand,
    Variable,
    View,
    Word,
    atomic,
    atomic_load,
    each,
    give,
    give_if,
    least,
    loop,
    routine,
    stack,
    when,
)

POOL = Global("kl.pool", Pool)

OPEN = 1 << 32
"""The gate holds this bit, plus the number of helpers inside."""
SPINS = 2048
"""Some tens of microseconds: enough to bridge two launches, too little to starve other pools."""
YIELDS = 2048
NAP_MICROSECONDS = 50
FAN_OUT = 4
"""Each worker wakes this many more, so that the caller does not pay for waking them all."""
STACK_BYTES = 16 << 20


def has_failed(context: View) -> Word:
    return atomic_load(context.failure + 8 * FailureField.CLAIMED) != 0


def _worker(number: Word) -> View:
    return View(Worker, POOL().workers + number * ctypes.sizeof(Worker))


def _shared(field: str) -> Word:
    return atomic_load(POOL().address_of(field))


@routine
def run_tasks(caller: Word, task: Word, count: Word, captures: Word) -> None:
    """Runs tasks alone for as long as another caller has the pool."""
    context, busy = View(Context, caller), POOL().address_of("busy")
    with each(count) as number:
        give_if(has_failed(context))
        with when((number + 1 < count) & (context.workers > 1)), when(atomic("xchg", busy, 1) == 0):
            share_tasks(caller, task, number, count, captures)
            atomic("xchg", busy, 0)
            give()
        task(caller, captures, number, 0)


@routine
def share_tasks(caller: Word, task: Word, first: Word, count: Word, captures: Word) -> None:
    pool = POOL()
    crew = start_helpers(least(View(Context, caller).workers, count - first))
    pool.context, pool.task, pool.captures = caller, task, captures
    pool.next, pool.count = first, count
    atomic("xchg", pool.address_of("crew"), crew)
    atomic("add", pool.address_of("gate"), OPEN)
    atomic("add", pool.address_of("job"), 1)
    wake_helpers(0)
    take_tasks(0)
    atomic("sub", pool.address_of("gate"), OPEN)

    waited = Variable(0)
    with loop() as leave_if:
        leave_if(_shared("gate") == 0)
        pause()
        with when(waited > SPINS):
            libc.sched_yield()
        with when(waited > SPINS + YIELDS):
            libc.usleep(NAP_MICROSECONDS)
        waited.set(waited + 1)


@routine
def take_tasks(worker: Word) -> None:
    """A number that was taken is always run, because a later task may be waiting for it."""
    pool = POOL()
    context, task, captures, count = (
        View(Context, pool.context),
        pool.task,
        pool.captures,
        pool.count,
    )
    with loop() as leave_if:
        leave_if(has_failed(context))
        number = atomic("add", pool.address_of("next"), 1)
        leave_if(number >= count)
        task(context.address, captures, number, worker)


@routine
def start_helpers(wanted: Word) -> Operand:
    """Gives the size of the crew, caller included: less than `wanted` if threads run out.

    A new thread inherits its creator's floating-point mode, which is already the right one.
    """
    pool, attributes, thread = POOL(), stack(16), stack(1)
    with each(wanted, start=pool.started + 1) as number:
        worker = _worker(number)
        worker.asleep = 0
        libc.pthread_mutex_init(worker.mutex, 0)
        libc.pthread_cond_init(worker.condition, 0)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, STACK_BYTES)
        error = libc.pthread_create(thread, attributes, help_for_ever.address, number).as_int()
        libc.pthread_attr_destroy(attributes)
        give_if(error, number)
        pool.started = number
    return wanted


@routine
def help_for_ever(number: Word) -> None:
    gate, last_job = POOL().address_of("gate"), Variable(0)
    with loop():
        wait_for_job(number, last_job)
        last_job.set(_shared("job"))
        with when(atomic_load(gate) & OPEN):
            wake_helpers(number)
            # The job may have changed since we looked; inside the gate it cannot.
            with when(atomic("add", gate, 1) & OPEN), when(number < _shared("crew")):
                take_tasks(number)
            atomic("sub", gate, 1)


@routine
def wait_for_job(number: Word, last_job: Word) -> None:
    def is_wanted() -> Word:
        return (_shared("job") != last_job) & (number < _shared("crew"))

    with each(SPINS):
        give_if(is_wanted())
        pause()
    worker = _worker(number)
    libc.pthread_mutex_lock(worker.mutex)
    with loop() as leave_if:
        # Either we see the new job, or whoever announced it sees that we sleep.
        atomic("xchg", worker.address_of("asleep"), 1)
        leave_if(is_wanted())
        libc.pthread_cond_wait(worker.condition, worker.mutex)
    atomic("xchg", worker.address_of("asleep"), 0)
    libc.pthread_mutex_unlock(worker.mutex)


@routine
def wake_helpers(parent: Word) -> None:
    first = parent * FAN_OUT + 1
    with each(least(first + FAN_OUT, _shared("crew")), start=first) as number:
        worker = _worker(number)
        asleep = worker.address_of("asleep")
        with when(atomic_load(asleep)), when(atomic("xchg", asleep, 0)):
            # Once we have held its mutex, it is waiting and cannot miss the signal.
            libc.pthread_mutex_lock(worker.mutex)
            libc.pthread_mutex_unlock(worker.mutex)
            libc.pthread_cond_signal(worker.condition)


@routine
def forget_helpers() -> None:
    """For the child of a `fork`, which has none of its parent's threads."""
    pool = POOL()
    pool.started = pool.busy = pool.gate = pool.crew = 0
