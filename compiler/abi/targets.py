"""The machines that klc generates code for. LLVM aborts on names it does not know."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

WARP = 32
"""The threads of a GPU that run in step, and can shuffle."""
WARPGROUP = 4 * WARP
"""Those that share one of Hopper's matrix products."""


@dataclass(frozen=True)
class Target:
    """Facts of the hardware. What the scheduler makes of them is in `schedule.policy`."""

    arch: str
    family: Literal["x86_64", "aarch64", "nvptx"]
    vector_bytes: int
    """A CPU's vector register, or a GPU thread's widest access."""
    line_bytes: int = 64
    """Of a cache line."""
    vector_registers: int = 0
    """Of a CPU."""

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
    dynamic_shared_bytes: int = 0
    """All that it may have, if its launch asks."""
    portable_arch: str | None = None
    """The architecture to which this one adds warpgroup products. No later GPU runs those."""

    @property
    def is_gpu(self) -> bool:
        return self.family == "nvptx"

    @property
    def has_mask_registers(self) -> bool:
        return self.arch == "x86-64-v4"

    @property
    def capability(self) -> int:
        """A GPU's compute capability, as in its name: 90 for 9.0."""
        return int((self.portable_arch or self.arch).removeprefix("sm_"))

    @property
    def has_warpgroups(self) -> bool:
        return self.portable_arch is not None

    @property
    def multiplies_f64(self) -> bool:
        """Whether its tensor cores take `f64` in the shape of other types, and gain by it."""
        return self.is_gpu and self.capability in (90, 100)


def _gpu(arch: str, resident_threads: int, shared_kib: int, cluster_blocks: int = 1) -> Target:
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
        dynamic_shared_bytes=shared_kib << 10,
    )


_HOPPER = _gpu("sm_90", resident_threads=2048, shared_kib=227, cluster_blocks=8)

TARGETS = {
    target.arch: target
    for target in (
        Target("x86-64-v3", "x86_64", vector_bytes=32, vector_registers=16),
        Target("x86-64-v4", "x86_64", vector_bytes=64, vector_registers=32),
        Target("aarch64", "aarch64", vector_bytes=16, vector_registers=32),
        _gpu("sm_80", resident_threads=2048, shared_kib=163),
        _gpu("sm_86", resident_threads=1536, shared_kib=99),
        _gpu("sm_89", resident_threads=1536, shared_kib=99),
        _HOPPER,
        replace(_HOPPER, arch="sm_90a", portable_arch="sm_90"),
        _gpu("sm_100", resident_threads=2048, shared_kib=227, cluster_blocks=8),
        _gpu("sm_120", resident_threads=1536, shared_kib=99, cluster_blocks=8),
    )
}
"""Within each family, the oldest first."""
