"""What the runtime needs to know of an array, and what it needs from the array's framework."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from klc.lang.elements import Elem
from klc.runtime.errors import Misfit

Shape = tuple[int, ...]

DTYPE_NAMES = {
    Elem.F8E4M3: "float8_e4m3fn",
    Elem.F8E5M2: "float8_e5m2",
    Elem.BF16: "bfloat16",
    Elem.BOOL: "bool",
    Elem.C64: "complex64",
    Elem.C128: "complex128",
    **{Elem.parse(f"f{bits}"): f"float{bits}" for bits in (16, 32, 64)},
    **{Elem.parse(f"i{bits}"): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{Elem.parse(f"u{bits}"): f"uint{bits}" for bits in (8, 16, 32, 64)},
}
"""NumPy, PyTorch, CuPy and JAX agree on these."""
ELEMS_BY_DTYPE_NAME = {name: elem for elem, name in DTYPE_NAMES.items()}


def elem_named(dtype_name: str) -> Elem:
    if dtype_name not in ELEMS_BY_DTYPE_NAME:
        raise Misfit(f"has elements of type {dtype_name}, which KL does not have")
    return ELEMS_BY_DTYPE_NAME[dtype_name]


def packed_strides(shape: Shape, size: int) -> Shape:
    """The strides of a row-major array of elements of `size` bytes."""
    strides = []
    for extent in reversed(shape):
        strides.append(size)
        size *= extent or 1
    return tuple(reversed(strides))


class ArrayView(NamedTuple):
    address: int
    elem: Elem
    shape: Shape
    strides: Shape
    """In bytes."""
    writable: bool = True
    owner: object = None
    """Keeps the memory alive."""

    @classmethod
    def packed(cls, address: int, elem: Elem, shape: Shape, owner: object = None) -> ArrayView:
        return cls(address, elem, shape, packed_strides(shape, elem.size), True, owner)

    @property
    def size(self) -> int:
        """The bytes that its elements hold."""
        return math.prod(self.shape) * self.elem.size

    @property
    def steps(self) -> Shape:
        """The strides that matter: those of axes with more than one element."""
        pairs = zip(self.shape, self.strides, strict=True)
        return tuple(stride for extent, stride in pairs if extent > 1)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for two views just when they are the very same."""
        return self.address, self.elem, self.shape, self.steps

    @property
    def reach(self) -> tuple[int, int]:
        """Where its bytes start and end, counted from `address`."""
        if 0 in self.shape:
            return 0, 0
        low, high = 0, self.elem.size
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return low, high

    @property
    def is_aligned(self) -> bool:
        """Whether each element lies at a multiple of its size, as a GPU needs."""
        return not self.size or math.gcd(self.address, *self.steps) % self.elem.size == 0

    def as_bits(self) -> NDArray[Any]:
        """The same memory as unsigned integers, unless it is complex. A GPU's must not be read."""
        interface = {
            "version": 3,
            "data": (self.address or self.elem.size, False),
            "typestr": f"={'c' if self.elem.is_complex else 'u'}{self.elem.size}",
            "shape": self.shape,
            "strides": self.strides,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))


class Placement(NamedTuple):
    """Where work is done."""

    gpu: int | None = None
    """The GPU's number, or None for the host."""
    stream: int = 0


HOST = Placement()


class Framework(ABC):
    """One family of array types. A fault is a `Misfit` that reads on from the argument's name."""

    out_of_memory: tuple[type[Exception], ...] = (MemoryError,)
    """What `empty` raises when there is no room."""

    def gpu_of(self, array: Any) -> int | None:
        """The GPU that holds `array`, or None for the host."""
        return None

    def current_stream(self, gpu: int) -> int | None:
        """The stream that orders this framework's work, or None if it does not tell."""
        return None

    @abstractmethod
    def view(self, array: Any, place: Placement) -> ArrayView:
        """`array` as it will be read at `place`."""

    @abstractmethod
    def empty(self, elem: Elem, shape: Shape, place: Placement) -> Any:
        """A new packed array whose elements are not set."""

    def result_view(self, array: Any, place: Placement) -> ArrayView:
        """The view of something that `empty` made."""
        return self.view(array, place)

    def finish(self, array: Any) -> Any:
        """What the user gets for something that `empty` made, once it is written."""
        return array

    def memory_of(self, array: Any) -> object:
        """An object that keeps the array's present memory from being reused."""
        return array

    def mark_written(self, array: Any) -> None:  # noqa: B027
        """Tells the framework that one of the user's arrays has changed."""
