"""Keeps arrays' memory from being reused while a stream that their framework is not on uses it.

A framework hands freed memory out again at once, trusting to the order of its own stream.
PyTorch's `record_stream` would prevent that, but only for memory from its own allocator, and it
uses the stream when the tensor is freed, by when the caller may have destroyed it.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterable

from klc.runtime.arrays.frameworks import framework_of
from klc.runtime.devices import cuda

_POLL_SECONDS = 1e-3

_held: dict[tuple[cuda.CudaDevice, int], deque[tuple[object, list[object]]]] = {}
"""For each stream, oldest first: an event, and what to let go of once it has passed."""
_lock = threading.Lock()
"""One thread releases memory for as long as `_held` has a key."""


def retain(gpu: int, stream: int, arrays: Iterable[object]) -> None:
    """Holds the memory of `arrays` until the work that is now on `stream` is done."""
    memory, own_streams = [], set()
    for array in arrays:
        framework = framework_of(array)
        if (own := framework.current_stream(gpu)) is not None and own != stream:
            memory.append(framework.memory_of(array))
            own_streams.add(own)
    if not memory:
        return
    device = cuda.gpu(gpu)
    if device.is_capturing(stream):
        # Nothing runs yet, so the graph itself must put any reuse after the kernel.
        for own in filter(device.is_capturing, own_streams):
            device.order(stream, own)
        return
    event = device.mark(stream)
    with _lock:
        if not _held:
            threading.Thread(target=_release_all, name="klc-retention", daemon=False).start()
        _held.setdefault((device, stream), deque()).append((event, memory))


def _release_all() -> None:
    cuda.ignore_captures()
    while True:
        time.sleep(_POLL_SECONDS)
        with _lock:
            streams = list(_held.items())
        # Outside the lock, since freeing an array can run any code.
        for (device, _), queue in streams:
            while queue and device.discard_if_passed(queue[0][0]):
                queue.popleft()
        with _lock:
            for key in [key for key, queue in _held.items() if not queue]:
                del _held[key]
            if not _held:
                return
