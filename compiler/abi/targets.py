"""The machines that klc generates code for. LLVM aborts on names it does not know."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

WARP = 32
"""The threads of a GPU that run in step, and can shuffle."""


@dataclass(frozen=True)
class Target:
    """Facts of the hardware. What the scheduler makes of them is in `schedule.policy`."""

    arch: str
    family: Literal["x86_64", "aarch64", "nvptx"]
    vector_bytes: int
    """A CPU's vector register, or a GPU thread's widest access."""
    line_bytes: int = 64
    """Of a cache line."""

    # The rest describe GPUs.
    block_threads: int = 1
    """The most in one block."""
    cluster_blocks: int = 1
    """The most in one cluster, on every GPU of this architecture."""
    resident_threads: int = 1
    """The most on one multiprocessor."""
    registers: int = 0
    """Of a multiprocessor, each of 32 bits."""
    shared_bytes: int = 0
    """The static shared memory that a block may have."""

    @property
    def is_gpu(self) -> bool:
        return self.family == "nvptx"


def _gpu(arch: str, resident_threads: int, cluster_blocks: int = 1) -> Target:
    return Target(
        arch,
        "nvptx",
        vector_bytes=16,
        line_bytes=128,
        block_threads=1024,
        cluster_blocks=cluster_blocks,
        resident_threads=resident_threads,
        registers=65536,
        shared_bytes=48 << 10,
    )


TARGETS = {
    target.arch: target
    for target in (
        Target("x86-64-v3", "x86_64", vector_bytes=32),
        Target("x86-64-v4", "x86_64", vector_bytes=64),
        Target("aarch64", "aarch64", vector_bytes=16),
        _gpu("sm_80", resident_threads=2048),
        _gpu("sm_86", resident_threads=1536),
        _gpu("sm_89", resident_threads=1536),
        _gpu("sm_90", resident_threads=2048, cluster_blocks=8),
        _gpu("sm_100", resident_threads=2048, cluster_blocks=8),
        _gpu("sm_120", resident_threads=1536, cluster_blocks=8),
    )
}
