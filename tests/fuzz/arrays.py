"""Arrays with awkward strides and addresses, between pages that fault when touched."""

import ctypes
import mmap
from dataclasses import dataclass, replace

import numpy as np

FILLER = 0xA5
_NO_ACCESS = 0


def guarded_bytes(count, at_start=False):
    """Bytes that end at a guard page, or that start just after one."""
    pages = -(-count // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    for guard in memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]:
        address = ctypes.c_void_p(guard.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, _NO_ACCESS) == 0
    start = mmap.PAGESIZE if at_start else memory.size - mmap.PAGESIZE - count
    return memory[start : start + count]


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...]
    """The axes, from the one with the shortest stride."""
    steps: tuple[int, ...]
    padding: int = 0
    """Elements between rows."""
    at_start: bool = False
    gap: int = 0
    """Bytes between the array and its guard page."""

    def moved(self, distance):
        """The same strides, at another address."""
        return replace(self, gap=self.gap + distance)

    def place(self, values):
        """A copy of `values` in this layout, and the bytes that it lies among."""
        strides, pitch = [0] * values.ndim, values.itemsize
        for axis in self.order:
            strides[axis] = pitch * self.steps[axis]
            if strides[axis]:
                pitch = abs(strides[axis]) * max(values.shape[axis], 1)
                pitch += self.padding * values.itemsize
        reaches = [
            stride * max(size - 1, 0) for stride, size in zip(strides, values.shape, strict=True)
        ]
        span = sum(map(abs, reaches)) + values.itemsize if values.size else 0
        memory = guarded_bytes(span + self.gap, self.at_start)
        memory[:] = FILLER
        first = self.gap * self.at_start - sum(reach for reach in reaches if reach < 0) * bool(span)
        if not values.size:
            return np.empty_like(values), memory
        array = np.ndarray(values.shape, values.dtype, memory, first, strides)
        array[...] = values
        return array, memory


def contiguous(rank, at_start=False):
    return Layout(tuple(range(rank))[::-1], (1,) * rank, 0, at_start)


def guarded(values, at_start=False):
    """A contiguous copy of `values` that touches a guard page."""
    return contiguous(values.ndim, at_start).place(values)[0]


def draw_layout(random, rank, size):
    order, steps, padding = list(range(rank))[::-1], [1] * rank, 0
    if random.random() < 0.15:
        random.shuffle(order)
    if random.random() < 0.2:
        steps = random.choices([1, -1, 2, -2, 3], k=rank)
    if random.random() < 0.15:
        padding = random.choice([1, 3, 4, 16])
    gap = random.choice([0] * 12 + [size, size, 3 * size, 1])
    return Layout(tuple(order), tuple(steps), padding, random.random() < 0.5, gap)
