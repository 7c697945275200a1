"""The little that a program can learn of its target."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Machine:
    vector_bytes: int = 32
    """`simd_width(T)` is this over the size of `T`."""
    approximates: bool = False
    """Whether it has the `APPROX_*` instructions."""
    is_gpu: bool = False
    """Whether one lane alone is slow, so that the library must keep many busy."""
