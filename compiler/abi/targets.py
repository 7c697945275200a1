"""The machines that klc generates code for. LLVM aborts on names it does not know."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    arch: str
    family: Literal["x86_64", "aarch64", "nvptx"]
    vector_bytes: int
    """A CPU's vector register, or a GPU thread's widest access."""
    has_clusters: bool = False

    @property
    def is_gpu(self) -> bool:
        return self.family == "nvptx"


@dataclass(frozen=True)
class PerDevice:
    """A tuning constant that differs between the two kinds of target."""

    cpu: int
    gpu: int

    def on(self, target: Target) -> int:
        return self.gpu if target.is_gpu else self.cpu


TARGETS = {
    target.arch: target
    for target in (
        Target("x86-64-v3", "x86_64", 32),
        Target("x86-64-v4", "x86_64", 64),
        Target("aarch64", "aarch64", 16),
        Target("sm_80", "nvptx", 16),
        Target("sm_86", "nvptx", 16),
        Target("sm_89", "nvptx", 16),
        Target("sm_90", "nvptx", 16, has_clusters=True),
        Target("sm_100", "nvptx", 16, has_clusters=True),
        Target("sm_120", "nvptx", 16, has_clusters=True),
    )
}
