"""Which kinds of attention are measured, and at which shapes."""

from __future__ import annotations

from dataclasses import dataclass, replace

MOST_CPU_OPERATIONS = 2**36
"""Keeps a CPU's row to tens of milliseconds."""
TOKENS = 262144
"""Heads times their length, in a GPU's row."""


@dataclass(frozen=True)
class AttentionRow:
    kernel: str
    """One of `products.kl`; `exact` is its `attention` without `@fast`; `library` is `nn`'s."""
    heads: int
    keys: int
    depth: int
    target: float
    is_causal: bool = False
    window: int = 0
    queries: int | None = None
    """By default, as many as keys."""
    is_backward: bool = False

    @property
    def name(self) -> str:
        lengths = f"{self.queries}x{self.keys}" if self.queries else self.keys
        options = {"causal": self.is_causal, "window": self.window, "backward": self.is_backward}
        parts = self.kernel, f"{self.heads}x{lengths}x{self.depth}", *filter(options.get, options)
        return " ".join(parts)

    @property
    def operations(self) -> int:
        """Those that the definition needs: two products, or five in a backward pass."""
        seen = self.keys / 2 if self.is_causal else self.keys
        if self.window:
            seen = self.window * (1 - self.window / self.keys / 2)
        pairs = self.heads * (self.queries or self.keys) * seen
        return int((10 if self.is_backward else 4) * pairs * self.depth)

    def fitted(self, device: str, shrink: int) -> AttentionRow:
        """This row, which is written for the GPU, as `device` runs it."""
        row = replace(self, keys=max(self.keys // shrink, 1), window=self.window // shrink)
        while device == "cpu" and row.operations > MOST_CPU_OPERATIONS // shrink and row.heads > 1:
            row = replace(row, heads=row.heads // 2)
        return row


_SHAPES = [(TOKENS // keys, keys, depth) for depth in (128, 64) for keys in (1024, 4096, 16384)]

ATTENTION = (
    *(AttentionRow("attention", *shape, 0.85) for shape in _SHAPES),
    *(AttentionRow("attention", *shape, 0.85, is_causal=True) for shape in _SHAPES),
    *(AttentionRow("tiled_attention", *shape, 0.85) for shape in _SHAPES),
    AttentionRow("local_attention", 32, 8192, 128, 1, window=1024),
    AttentionRow("exact", 64, 4096, 128, 0.35),
    AttentionRow("library", 64, 4096, 128, 0.85, is_causal=True),
    AttentionRow("library", 64, 32768, 128, 0.8, queries=1),
    *(
        AttentionRow("library", 64, 4096, depth, 1, is_causal, is_backward=True)
        for depth in (128, 64)
        for is_causal in (False, True)
    ),
)
