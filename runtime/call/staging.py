"""Makes a call's tensors reachable by its device, and brings back what was written.

On the CPU that takes nothing. A GPU needs copies of host arrays, and the simulator, like a GPU,
needs each element aligned to its size. A copy keeps the strides of the original unless that would
waste memory, so `device=` runs the same code that the array would get if it lived there.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from klc.compiler.abi.variant import ADDRESS_MODULUS
from klc.lang.errors import DeviceError
from klc.runtime.arrays.numpy import aligned_empty
from klc.runtime.arrays.view import ArrayView
from klc.runtime.call.binding import BoundCall
from klc.runtime.call.retention import retain
from klc.runtime.devices import cuda, failures

_MAX_WASTE = 4
"""A view is packed if it spans more than this many times the bytes that it holds."""
_MAX_CAPTURED_BYTES = 256


@contextmanager
def staged(call: BoundCall) -> Iterator[dict[str, ArrayView]]:
    """The views to run on. Leaving the block completes the call."""
    views = dict(call.views)
    with ExitStack() as steps:
        if call.device != "cpu":
            for names in _same_views(call):
                view = views[names[0]]
                is_written = any(name in call.written for name in names)
                is_read = any(each.name in names for each in call.signature.parameters)
                low, high = view.reach
                if not view.is_aligned or (
                    call.device == "cuda" and high - low > _MAX_WASTE * view.size
                ):
                    view = steps.enter_context(_packed(view, is_read, is_written))
                if call.place.gpu is not None:
                    view = steps.enter_context(_on_gpu(call, view, is_read, is_written))
                views.update(dict.fromkeys(names, view))
        if call.place.gpu is not None:
            steps.enter_context(_in_stream_order(call))
        yield views


def must_wait(call: BoundCall) -> bool:
    """Whether any array of a GPU call is beyond the ordering of streams, or it has none."""
    streams = _streams(call)
    return not streams or None in streams


def _streams(call: BoundCall) -> set[int | None]:
    return {
        None if array.gpu is None else array.framework.current_stream(array.gpu)
        for array in call.arrays.values()
    }


def _same_views(call: BoundCall) -> list[list[str]]:
    """The names of host tensors. Those that are the very same view stay so."""
    groups: dict[object, list[str]] = {}
    for name, view in call.views.items():
        if call.is_on_host(name):
            groups.setdefault(view.identity, []).append(name)
    return list(groups.values())


@contextmanager
def _packed(view: ArrayView, is_read: bool, is_written: bool) -> Iterator[ArrayView]:
    original = view.as_bits()
    copy = aligned_empty(view.shape, original.dtype)
    if is_read:
        copy[...] = original
    yield ArrayView.packed(copy.ctypes.data, view.elem, view.shape, copy)
    if is_written:
        original[...] = copy


@contextmanager
def _on_gpu(
    call: BoundCall, view: ArrayView, is_read: bool, is_written: bool
) -> Iterator[ArrayView]:
    assert call.place.gpu is not None
    device, stream = cuda.gpu(call.place.gpu), call.place.stream
    low, high = view.reach
    start, span = view.address + low, high - low
    if not span:
        yield view._replace(address=0)
        return
    is_capturing = device.is_capturing(stream)
    if is_capturing and (must_wait(call) or span > _MAX_CAPTURED_BYTES):
        raise DeviceError("a CUDA graph cannot capture a copy from the host; pass GPU arrays")

    with device.temporary(span + ADDRESS_MODULUS, stream) as memory:
        remote = memory + start % ADDRESS_MODULUS
        if is_capturing:
            # A captured copy would read our buffer again at each replay, long after it has gone.
            for offset, byte in enumerate(view.as_bits().tobytes()):
                device.call("cuMemsetD8Async", remote + offset, byte, 1, stream=stream)
        elif is_read:
            device.call("cuMemcpyHtoDAsync", remote, start, span, stream=stream)
        yield view._replace(address=remote - low)
        if is_written:
            # The gaps of a view are someone else's, so one that has any goes through a buffer.
            buffer = None if span == view.size else np.empty(span, np.uint8)
            landing = start if buffer is None else buffer.ctypes.data
            device.call("cuMemcpyDtoHAsync", landing, remote, span, stream=stream)
            device.call("cuStreamSynchronize", stream=stream)
            if buffer is not None:
                view.as_bits()[...] = view._replace(address=landing - low).as_bits()


@contextmanager
def _in_stream_order(call: BoundCall) -> Iterator[None]:
    """Orders the call with the work of each framework that holds one of its arrays."""
    assert call.place.gpu is not None
    device, stream = cuda.gpu(call.place.gpu), call.place.stream
    failures.report(device.services.take_failure())
    streams = _streams(call)
    # A stream that none of the frameworks is on came from `stream=`, whose user orders it.
    is_current = stream in streams
    others = [other for other in streams if is_current and other is not None and other != stream]
    for other in others:
        device.order(other, stream)
    try:
        yield
    finally:
        # A call that fails may have launched some of its work.
        for other in others:
            device.order(stream, other)
        if not is_current:
            # What the call allocated was taken on `stream`, and is reused only in its order.
            given = [array.value for array in call.arrays.values() if not array.is_new]
            retain(call.place.gpu, stream, given)
    if must_wait(call):
        device.call("cuStreamSynchronize", stream=stream)
        failures.report(device.services.take_failure())
