"""The contract between a compiled kernel and whatever calls it. Every field is 8 bytes.

    i32 entry(EntryContext *context, const i64 *slots)

The entry runs on the host and returns a `Status`. It reaches the outside only through the
function pointers of its context, so one object serves Python and C alike.
"""

from __future__ import annotations

from enum import IntEnum

ENTRY = "kl_entry"


class Status(IntEnum):
    """Any other value is `DRIVER` plus the CUDA driver's own error code."""

    OK = 0
    FAILED = 1
    """The failure record says why."""
    OUT_OF_MEMORY = 2
    DRIVER = 16


class ContextField(IntEnum):
    """The start of a context. What follows belongs to the services."""

    FAILURE = 0
    """`i64 *`: the failure record, at an address that both the host and the launches can use."""
    WORKERS = 1
    """How many CPU threads may run tasks, or how many multiprocessors the GPU has."""
    LAUNCH = 2
    """`Status launch(EntryContext *, index, Task *, count, i64 *captures, captured, ascending)`.

    `index` counts into `Variant.launches`; `captures` holds `captured` fields; `count` may be 0.
    On the CPU it runs `void task(EntryContext *, i64 *captures, i64 number, i64 worker)` for each
    number below `count`, with `worker < WORKERS`, starts them in order if `ascending`, waits
    for them, and gives FAILED if the record is set. On the GPU `task` is null: it enqueues
    `count` blocks, whose parameters are the captures. The last of those stand for the tensor
    maps that they point to, as many as the launch has.
    """
    ALLOCATE = 3
    """`void *allocate(EntryContext *, i64 bytes)`: device scratch aligned to 64 bytes, or null."""
    RELEASE = 4
    """`void release(EntryContext *)` frees the newest live allocation. The caller of the entry
    frees whatever is still live when it returns."""
    FETCH = 5
    """`Status fetch(EntryContext *, void *host, void *device, i64 bytes)` waits for all launches so
    far, copies, and gives FAILED if the record is set. Only GPU entries call it."""
    PRINT = 6
    """`int print(int descriptor, const char *format, ...)`: `dprintf`."""
    MAP_TENSOR = 7
    """The driver's `cuTensorMapEncodeTiled`. Only GPU entries call it."""


class FailureField(IntEnum):
    """The failure record. The first to swap `CLAIMED` from 0 to 1 fills in the rest.

    A worker whose check fails stops there. CPU code also polls `CLAIMED` in loops that need
    not end, so setting it from outside, with `SITE` left at 0, interrupts a call.
    """

    CLAIMED = 0
    SITE = 1
    """A `Site.key`. It is written last."""
    VALUES = 2


FAILURE_FIELDS = 40
