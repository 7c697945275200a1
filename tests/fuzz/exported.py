"""Calls an exported kernel through ctypes, with no more than a C caller learns from its header."""

import contextlib
import ctypes
import functools
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_uint8, c_uint64, c_void_p

import numpy as np

from fuzz.elements import FLOATS, STORED

_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_TYPE_CODES = {"bf16": 4, "bool": 6, "f8e4m3": 10, "f8e5m2": 12}
_ELEMS = {np.dtype(dtype): elem for elem, dtype in STORED.items()}
_ALIGNMENT = 64


class StatusError(Exception):
    """An exported function, or the driver, gave a status other than success."""


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("dtype", c_uint8 * 4),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class KLStatus(ctypes.Structure):
    _fields_ = (("code", c_int32), ("message", ctypes.c_char * 508))


class ExportedKernel:
    allocates = works_in_place = False

    def __init__(self, path, prefix, device):
        self._library, self._prefix, self._device = ctypes.CDLL(str(path)), prefix, device

    def __call__(self, arguments, outputs):
        with contextlib.ExitStack() as copies:
            passed = [
                self._tensor(each, copies) if isinstance(each, np.ndarray) else _scalar(each)
                for each in [*arguments, *outputs]
            ]
            if self._device == "cuda":
                self._call("main", *passed, None)
                self._call("synchronize", 0, None)
            else:
                self._call("main", *passed)
        return outputs

    def set_num_threads(self, count):
        if self._device == "cpu":
            self._call("set_num_threads", count)

    def _call(self, name, *arguments):
        function = self._library[f"{self._prefix}_{name}"]
        function.restype = KLStatus
        if (status := function(*arguments)).code:
            raise StatusError(f"status {status.code}: {status.message.decode()}")

    def _tensor(self, array, copies):
        elem, numbers = _ELEMS[array.dtype], c_int64 * array.ndim
        code = _TYPE_CODES[elem] if elem in _TYPE_CODES else "iuf".index(elem[0])
        on_gpu = self._device == "cuda"
        tensor = DLTensor(
            copies.enter_context(_on_gpu(array)) if on_gpu else array.ctypes.data,
            (_DEVICE_TYPES[self._device], 0),
            array.ndim,
            (code, 8 * array.itemsize, 1, 0),
            numbers(*array.shape),
            numbers(*(stride // array.itemsize for stride in array.strides)),
        )
        return byref(tensor)


def _scalar(number):
    elem = _ELEMS[number.dtype]
    if elem in FLOATS:
        return (ctypes.c_double if elem == "f64" else ctypes.c_float)(float(number))
    return np.ctypeslib.as_ctypes_type(number.dtype)(number.item())


@contextlib.contextmanager
def _on_gpu(array):
    """The address of a copy with the same strides, which comes back afterwards, gaps and all."""
    start, stop = np.lib.array_utils.byte_bounds(array)
    size = c_size_t(stop - start if array.size else 0)
    memory = c_uint64()
    _driver("cuMemAlloc_v2", byref(memory), c_size_t(size.value + _ALIGNMENT))
    # A GPU needs each element on a multiple of its size. Beyond that, the alignment is kept.
    remote = memory.value + start % _ALIGNMENT - start % array.itemsize
    _driver("cuMemcpyHtoD_v2", c_uint64(remote), c_void_p(start), size)
    yield remote + (array.ctypes.data - start if array.size else 0)
    _driver("cuMemcpyDtoH_v2", c_void_p(start), c_uint64(remote), size)
    _driver("cuMemFree_v2", memory)


def _driver(name, *arguments):
    if code := _libcuda()[name](*arguments):
        raise StatusError(f"{name} gave {code}")


@functools.cache
def _libcuda():
    """The driver, with the first GPU's primary context made current."""
    library, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    code = library.cuInit(0) or library.cuDevicePrimaryCtxRetain(byref(context), 0)
    if code := code or library.cuCtxSetCurrent(context):
        raise StatusError(f"the CUDA driver gave {code} as it started")
    return library
