"""Arrays that speak DLPack: reading anyone's, and offering our own."""

from __future__ import annotations

import ctypes
from typing import Any

from klc.compiler.abi.structures import DL_CPU, DL_CUDA, DL_CUDA_HOST, DL_CUDA_MANAGED, DLTensor
from klc.compiler.abi.type_codes import dlpack_code
from klc.lang.elements import Elem
from klc.runtime.arrays.numpy import NUMPY
from klc.runtime.arrays.view import (
    DTYPE_NAMES,
    ArrayView,
    Framework,
    Placement,
    Shape,
    packed_strides,
)
from klc.runtime.cpython import capsule_name, capsule_pointer
from klc.runtime.devices import cuda
from klc.runtime.errors import Misfit, spelled

_READ_ONLY, _IS_COPY = 1, 2

_ELEMS = {(dlpack_code(elem), 8 * elem.size, 1): elem for elem in DTYPE_NAMES}


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class DLPack(Framework):
    """Any producer. Its results are NumPy arrays on the host, and `Exported` on a GPU."""

    def gpu_of(self, array: Any) -> int | None:
        try:
            kind, number = array.__dlpack_device__()
        except (AttributeError, BufferError, RuntimeError) as error:
            raise Misfit(f"does not tell its device through DLPack: {error}") from None
        if kind not in (DL_CPU, DL_CUDA_HOST, DL_CUDA, DL_CUDA_MANAGED):
            raise Misfit(f"is on neither the CPU nor an NVIDIA GPU (DLPack device {int(kind)})")
        return int(number) if kind in (DL_CUDA, DL_CUDA_MANAGED) else None

    def view(self, array: Any, place: Placement) -> ArrayView:
        # The capsule is only borrowed: left unconsumed, it frees the tensor when it is dropped.
        capsule = _capsule_of(array, place)
        tensor, flags = _opened(capsule)
        elem = _ELEMS.get((tensor.code, tensor.bits, tensor.lanes))
        if elem is None:
            raise Misfit(
                f"has elements that KL lacks (DLPack type {tensor.code}, {tensor.bits} bits)"
            )
        shape = _words_at(tensor.shape, tensor.ndim)
        strides = packed_strides(shape, elem.size)
        if tensor.strides:
            strides = tuple(step * elem.size for step in _words_at(tensor.strides, tensor.ndim))
        writable = not flags & (_READ_ONLY | _IS_COPY)
        return ArrayView(tensor.data + tensor.byte_offset, elem, shape, strides, writable, capsule)

    def empty(self, elem: Elem, shape: Shape, place: Placement) -> Any:
        if place.gpu is None:
            return NUMPY.empty(elem, shape, place)
        return Exported.empty(elem, shape, place.gpu)

    def result_view(self, array: Any, place: Placement) -> ArrayView:
        return array.view if isinstance(array, Exported) else NUMPY.view(array, place)


DLPACK = DLPack()


class Exported:
    """Finished memory of ours, which any framework's `from_dlpack` takes without a copy."""

    def __init__(self, view: ArrayView, device: tuple[int, int]) -> None:
        """`device` is a kind and a number, as DLPack has them."""
        self.view = view
        self.shape = view.shape
        self.dtype = view.elem.dtype
        self._device = device

    @classmethod
    def empty(cls, elem: Elem, shape: Shape, gpu: int) -> Exported:
        layout = ArrayView.packed(0, elem, shape)
        memory = cuda.gpu(gpu).allocate(layout.size)
        return cls(layout._replace(address=memory.address, owner=memory), (DL_CUDA, gpu))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self._device):
            raise BufferError("this array can only be shared where it is, not copied")
        # NumPy's capsule has a deleter that is safe on any thread, so only its labels change.
        capsule = self.view.as_bits().__dlpack__(max_version=max_version)
        tensor, _ = _opened(capsule)
        tensor.device_type, tensor.device_id = self._device
        tensor.code = dlpack_code(self.view.elem)
        return capsule

    def __repr__(self) -> str:
        kind, number = self._device
        place = "cpu" if kind == DL_CPU else f"cuda:{number}"
        return f"<DLPack array {self.view.elem}{spelled(self.shape)} on {place}>"


def _capsule_of(array: Any, place: Placement) -> object:
    """On a GPU, the producer makes our stream wait until the array is ready."""
    options = {} if place.gpu is None else {"stream": place.stream or cuda.LEGACY_STREAM}
    try:
        try:
            return array.__dlpack__(max_version=(1, 1), **options)
        except TypeError:
            return array.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise Misfit(f"cannot be shared through DLPack: {error}") from None


def _opened(capsule: object) -> tuple[DLTensor, int]:
    """The tensor inside a capsule, and its flags."""
    name = capsule_name(capsule)
    if name == b"dltensor":
        return DLTensor.from_address(capsule_pointer(capsule, name)), 0
    if name == b"dltensor_versioned":
        managed = _VersionedTensor.from_address(capsule_pointer(capsule, name))
        if managed.major == 1:
            return managed.tensor, managed.flags
    raise Misfit("gave something other than an unused capsule of DLPack 1 or earlier")


def _words_at(address: int, count: int) -> Shape:
    return tuple((ctypes.c_int64 * count).from_address(address))
