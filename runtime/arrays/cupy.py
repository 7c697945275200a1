"""CuPy arrays. This is imported only once the user has passed one."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import cupy

from klc.lang.elements import Elem
from klc.runtime.arrays.numpy import elem_of
from klc.runtime.arrays.view import ArrayView, Framework, Placement, Shape


class CuPy(Framework):
    def gpu_of(self, array: Any) -> int | None:
        return int(array.device.id)

    def current_stream(self, gpu: int) -> int | None:
        with cupy.cuda.Device(gpu):
            return int(cupy.cuda.get_current_stream().ptr)

    def view(self, array: Any, place: Placement) -> ArrayView:
        return ArrayView(
            array.data.ptr, elem_of(array.dtype), array.shape, array.strides, True, array
        )

    def empty(self, elem: Elem, shape: Shape, place: Placement) -> Any:
        assert place.gpu is not None
        with cupy.cuda.Device(place.gpu):
            if place.stream == self.current_stream(place.gpu):
                return cupy.empty(shape, elem.dtype)
            # CuPy reuses memory in the order of the stream that it was taken on.
            with _stream_at(place):
                return cupy.empty(shape, elem.dtype)


CUPY = CuPy()


def _stream_at(place: Placement) -> Any:
    # CuPy 14 brings `from_external`, and deprecates the older way.
    if not hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.ExternalStream(place.stream, place.gpu)
    handle = SimpleNamespace(__cuda_stream__=lambda: (0, place.stream))
    return cupy.cuda.Stream.from_external(handle)
