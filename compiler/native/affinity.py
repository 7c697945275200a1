"""Finds the CPUs that the process may use: its affinity mask, within its control groups' quota."""

from __future__ import annotations

from klc.compiler.abi.structures import MAX_THREADS
from klc.compiler.native import libc
from klc.compiler.native.words import (
    Word,
    WordOperand,
    WordVariable,
    each,
    give_if,
    greatest,
    instruction,
    intrinsic,
    least,
    load,
    loop,
    routine,
    stack,
    store,
    string,
    when,
)

MASK_WORDS = 128
"""A bit for each of the most CPUs that Linux can have."""
MASK_BYTES = 8 * MASK_WORDS
PATH_BYTES = 1024
RTLD_DEFAULT = 0


@routine
def usable_cpus() -> WordOperand:
    """Gives how many threads can run at once, from 1 to `MAX_THREADS`."""
    mask, count = stack(MASK_WORDS), WordVariable(0)
    read_affinity(mask)
    with each(MASK_WORDS) as index:
        count.set(count + Word(intrinsic("ctpop.i64", "i64", ("i64", mask[index]))))
    return greatest(least(count, cpu_quota()), 1)


# Affinity


@routine
def read_affinity(mask: Word) -> None:
    """Fills in the process's mask: what the main thread or the calling one may use."""
    own = stack(MASK_WORDS)
    _read_thread_affinity(0, own)
    read_main_affinity(mask)
    with each(MASK_WORDS) as index:
        mask[index] |= own[index]


def _read_thread_affinity(thread: WordOperand, mask: Word) -> None:
    libc.memset(mask, 0, MASK_BYTES)
    libc.sched_getaffinity(thread, MASK_BYTES, mask)


@routine
def read_main_affinity(mask: Word) -> None:
    """Fills in the main thread's mask, as it was before OpenMP bound that thread.

    Under `OMP_PROC_BIND`, merely loading OpenMP binds the main thread to the first of its places.
    """
    _read_thread_affinity(libc.getpid().as_int(), mask)
    give_if(libc.dlsym.address == 0)
    binds, count_places = _openmp("get_proc_bind"), _openmp("get_num_places")
    give_if((binds == 0) | (count_places == 0))
    give_if(binds().as_int() == 0)

    first = stack(MASK_WORDS)
    libc.memset(first, 0, MASK_BYTES)
    places = count_places().as_int()
    add_place(first, 0)
    give_if(libc.memcmp(first, mask, MASK_BYTES).as_int())
    with each(places) as place:
        add_place(mask, place)


def _openmp(name: str) -> Word:
    """A function of the OpenMP that the process has loaded, or null."""
    return libc.dlsym(RTLD_DEFAULT, string(f"omp_{name}"))


@routine
def add_place(mask: Word, place: Word) -> None:
    """Sets the bits of the CPUs of one of OpenMP's places."""
    count = _openmp("get_place_num_procs")(place).as_int()
    cpus = stack((count >> 1) + 1)
    _openmp("get_place_proc_ids")(place, cpus)
    with each(count) as index:
        cpu = load(cpus + 4 * index, 4, signed=False)
        with when(cpu < 64 * MASK_WORDS):
            mask[cpu >> 6] |= Word(instruction("shl i64 1, {}", cpu & 63))


# Control groups


@routine
def cpu_quota() -> WordOperand:
    """Gives the tightest quota of the process's control groups, in CPUs, or `MAX_THREADS`."""
    file = libc.fopen(string("/proc/self/cgroup"), string("re"))
    give_if(file == 0, MAX_THREADS)
    line, quota = stack(PATH_BYTES // 8), WordVariable(MAX_THREADS)
    with loop() as leave_if:
        leave_if(libc.fgets(line, PATH_BYTES, file) == 0)
        quota.set(least(quota, hierarchy_quota(line)))
    libc.fclose(file)
    return quota


@routine
def hierarchy_quota(line: Word) -> WordOperand:
    """Reads `number:controllers:path`, and gives the least quota of that group and those above it.

    A container may see its own group as the root, so the path need not exist. Version 2 lists no
    controllers.
    """
    store(line + libc.strcspn(line, string("\n")), 0, 1)
    controllers = libc.strchr(line, ord(":"))
    give_if(controllers == 0, MAX_THREADS)
    colon = libc.strchr(controllers + 1, ord(":"))
    give_if(colon == 0, MAX_THREADS)
    is_unified, path = colon == controllers + 1, colon + 1
    for delimiter in (controllers, colon):
        store(delimiter, ord(","), 1)
    give_if((is_unified == 0) & (libc.strstr(controllers, string(",cpu,")) == 0), MAX_THREADS)

    quota = WordVariable(MAX_THREADS)
    with loop() as leave_if:
        quota.set(least(quota, group_quota(path, is_unified)))
        slash = libc.strrchr(path, ord("/"))
        leave_if(slash == 0)
        store(slash, 0, 1)
    return quota


@routine
def group_quota(path: Word, is_unified: Word) -> WordOperand:
    """Gives one group's quota in CPUs, rounded up. No quota reads as `max` or as -1."""
    numbers = stack(3)
    numbers[0] = numbers[1] = 0
    with when(is_unified):
        read_numbers(string("/sys/fs/cgroup%s/cpu.max"), path, numbers)
    with when(is_unified == 0):
        read_numbers(string("/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us"), path, numbers)
        read_numbers(string("/sys/fs/cgroup/cpu%s/cpu.cfs_period_us"), path, numbers + 8)
    time, period = numbers[0], numbers[1]
    give_if((time <= 0) | (period <= 0), MAX_THREADS)
    return Word(instruction("sdiv i64 {}, {}", time - 1, period)) + 1


@routine
def read_numbers(pattern: Word, path: Word, numbers: Word) -> None:
    """Reads up to two numbers from the file that `pattern` names for `path`, if it is there."""
    name = stack(PATH_BYTES // 8)
    libc.snprintf(name, PATH_BYTES, pattern, path)
    file = libc.fopen(name, string("re"))
    give_if(file == 0)
    libc.fscanf(file, string("%ld %ld"), numbers, numbers + 8)
    libc.fclose(file)
