"""NumPy arrays, objects with the buffer protocol, and Python's numbers and lists."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from klc.compiler.abi.variant import ADDRESS_MODULUS
from klc.lang.elements import Elem, Number, complex_number, int_range
from klc.runtime.arrays.view import ArrayView, Framework, Placement, Shape, elem_named
from klc.runtime.errors import Misfit, described, shown


class NumPy(Framework):
    def view(self, array: Any, place: Placement) -> ArrayView:
        if not isinstance(array, np.ndarray):
            array = _from_buffer(array)
        elif hasattr(array, "mask"):
            raise Misfit("is a masked array, whose mask would be ignored; pass `.filled(...)`")
        address, read_only = array.__array_interface__["data"]
        elem = elem_of(array.dtype)
        return ArrayView(address, elem, array.shape, array.strides, not read_only, array)

    def empty(self, elem: Elem, shape: Shape, place: Placement) -> Any:
        return aligned_empty(shape, elem.dtype)


NUMPY = NumPy()


@cache
def elem_of(dtype: np.dtype[Any]) -> Elem:
    if not dtype.isnative:
        raise Misfit(
            f"is not in this machine's byte order; convert it with `.astype({dtype.name!r})`"
        )
    return elem_named(dtype.name)


def aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array that starts on a cache line. NumPy advises huge pages for a large one."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ADDRESS_MODULUS, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ADDRESS_MODULUS)


def number_from(value: object) -> Number | None:
    """A Python or NumPy scalar as a plain number, or None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, complex):
        return complex_number(value.real, value.imag)
    return float(value) if isinstance(value, float) else None


def fitted(number: Number, elem: Elem) -> Number:
    """`number` as an `elem`. Floats may round; nothing else may change."""
    if type(number) is complex and not elem.is_complex:
        raise Misfit(f"must be real ({elem}), but got {number!r}")
    if elem is Elem.BOOL and number not in (0, 1):
        raise Misfit(f"must be true or false, but got {shown(number)}")
    if elem.is_int:
        if isinstance(number, float):
            raise Misfit(f"must be an integer ({elem}), but got the float {number!r}")
        low, high = int_range(elem)
        if not low <= number <= high:
            raise Misfit(f"must fit {elem}, from {low} to {high}, but got {shown(number)}")
    return elem.constant(number)


def literal_numbers(literal: object) -> tuple[Shape, list[Number]]:
    """The shape of a number or of nested lists, and its numbers in row-major order."""
    try:
        nested = np.array(literal, dtype=object)
    except ValueError:
        raise Misfit("must be nested lists of equal lengths") from None
    except (TypeError, RuntimeError):
        raise Misfit("is a list of tensors; stack them into one") from None
    numbers = []
    for item in nested.ravel():
        if (number := number_from(item)) is None:
            if isinstance(item, list | tuple | np.ndarray):
                raise Misfit("must be nested lists of equal lengths")
            raise Misfit(f"must hold numbers, but holds {described(item)}")
        numbers.append(number)
    return nested.shape, numbers


def array_of(shape: Shape, numbers: list[Number], elem: Elem) -> NDArray[Any]:
    array = aligned_empty(shape, elem.dtype)
    array.reshape(-1)[:] = np.array([fitted(number, elem) for number in numbers], elem.dtype)
    return array


def _from_buffer(exporter: Any) -> NDArray[Any]:
    try:
        return np.asarray(memoryview(exporter))
    except TypeError:
        raise Misfit(f"must be an array, but got {described(exporter)}") from None
    except (ValueError, BufferError, NotImplementedError) as error:
        raise Misfit(f"has a buffer that cannot be read: {error}") from None
