"""Which kernels of `suite.kl` are measured, at which shapes and types."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

SUITE_SOURCE = Path(__file__).with_name("suite.kl")

CPU_SHARE = 8
"""The CPU gets this many times less data than the GPU."""

OUTSIDE_COPY_MEAN = ("histogram", "mandelbrot")
"""Kernels that memory does not bound."""


@dataclass(frozen=True)
class SuiteRow:
    kernel: str
    shape: tuple[int, ...]
    elem: str = "T"
    """`T` stands for the device's usual float, until `fitted` chooses it."""
    layout: Literal["", "transposed", "broadcast"] = ""
    """Whether the first tensor is stored column by column, or the second is one row for all."""
    scaled_axis: int = 0

    @property
    def name(self) -> str:
        extents = "x".join(map(str, self.shape))
        return f"{self.kernel} {extents} {self.elem} {self.layout}".strip()

    def scaled(self, factor: float) -> SuiteRow:
        shape = list(self.shape)
        shape[self.scaled_axis] = max(4, round(shape[self.scaled_axis] * factor))
        return replace(self, shape=tuple(shape))

    def fitted(self, device: str, shrink: int) -> SuiteRow:
        """This row, which is written for the GPU, as `device` runs it."""
        usual, share = ("bf16", 1) if device == "cuda" else ("f32", CPU_SHARE)
        elem = usual if self.elem == "T" else self.elem
        return replace(self, elem=elem).scaled(1 / (share * shrink))


COPY = SuiteRow("copy", (2**29,), "f32")

SUITE = (
    SuiteRow("saxpy", (2**27,), "f32"),
    SuiteRow("bias_gelu", (16384, 8192)),
    SuiteRow("swiglu", (16384, 8192)),
    SuiteRow("black_scholes", (2**26,), "f32"),
    SuiteRow("stencil", (8192, 8192), "f32"),
    SuiteRow("transposed", (8192, 8192), "f32"),
    SuiteRow("softmax", (2**21, 64)),
    SuiteRow("softmax", (32768, 4096)),
    SuiteRow("softmax", (32768, 4099)),
    SuiteRow("softmax", (4096, 32768)),
    SuiteRow("softmax", (1024, 131072)),
    SuiteRow("rmsnorm", (32768, 4096)),
    SuiteRow("layernorm", (32768, 4096)),
    SuiteRow("cross_entropy", (4096, 50257)),
    SuiteRow("total", (2**27,), "f32"),
    SuiteRow("column_sum", (32768, 4096), "f32"),
    SuiteRow("running_sum", (2**27,), "f32"),
    SuiteRow("histogram", (2**28,), "u8"),
    SuiteRow("mandelbrot", (4096, 4096), "f32"),
)

NEIGHBOURS = (
    *(
        SuiteRow(kernel, (2**27 // length, length), elem)
        for kernel, elem in (
            ("softmax", "T"),
            ("layernorm", "T"),
            ("bias_gelu", "T"),
            ("column_sum", "f32"),
        )
        for length in (3, 100, 1000, 10000)
    ),
    *(
        SuiteRow(kernel, (count, 2**27 // count), elem, scaled_axis=1)
        for kernel, elem in (("softmax", "T"), ("rmsnorm", "T"), ("column_sum", "f32"))
        for count in (8, 1)
    ),
    *(
        SuiteRow(kernel, (16384, 4096), elem)
        for kernel in ("swiglu", "softmax", "layernorm", "transposed")
        for elem in ("f16", "f64")
    ),
    SuiteRow("transposed", (2**26 // 3, 3), "f32"),
    SuiteRow("transposed", (8191, 8193), "f32"),
    SuiteRow("saxpy", (16384, 8192), "f32", "broadcast"),
    SuiteRow("swiglu", (16384, 8192), "T", "broadcast"),
    SuiteRow("saxpy", (16384, 8192), "f32", "transposed"),
    SuiteRow("softmax", (32768, 4096), "T", "transposed"),
    SuiteRow("total", (32768, 4096), "f32", "transposed"),
    SuiteRow("column_sum", (32768, 4096), "f32", "transposed"),
)

ROW_LENGTHS = tuple(
    SuiteRow("softmax", (2**27 // length, length))
    for lengths in (
        (16, 17, 24, 31, 33, 50, 63, 65, 100, 127, 197, 257, 384, 500, 1000, 1025, 1500, 3000),
        (5000, 20000, 50257, 100003, 151936, 262144, 262145, 1000003),
    )
    for length in lengths
)

BACKWARD = tuple(
    row
    for row in SUITE
    if row.kernel not in ("saxpy", "transposed", "total", "column_sum", *OUTSIDE_COPY_MEAN)
)

GROWING = tuple(row for row in SUITE if row.kernel in ("saxpy", "rmsnorm", "total", "running_sum"))
