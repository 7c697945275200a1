"""Which kernels of `products.kl` are measured, at which shapes and types."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

PRODUCTS_SOURCE = Path(__file__).with_name("products.kl")

MOST_CPU_TERMS = 2**34
"""Keeps a CPU's product to tens of milliseconds."""
IMAGE_SIDE = 56
GPU_ONLY = ("scaled_f8", "integer")


@dataclass(frozen=True)
class ProductRow:
    kernel: str
    shape: tuple[int, int, int]
    """Rows, columns and depth."""
    target: float
    elem: str = "T"
    """`T` stands for the device's usual float, until `fitted` chooses it."""
    layout: str = "NT"
    """As BLAS names them: whether each operand is stored transposed."""
    batch: int = 1

    @property
    def name(self) -> str:
        extents = "x".join(map(str, self.shape))
        extents = extents if self.batch == 1 else f"{self.batch}x({extents})"
        return f"{self.kernel} {extents} {self.elem} {self.layout}"

    @property
    def operations(self) -> int:
        products = 2 if self.kernel == "gated" else 1
        return 2 * products * self.batch * math.prod(self.shape)

    def fitted(self, device: str, shrink: int) -> ProductRow:
        """This row, which is written for the GPU, as `device` runs it."""
        usual = "bf16" if device == "cuda" else "f32"
        divisor = shrink
        while device == "cpu" and math.prod(self.shape) > MOST_CPU_TERMS * divisor**3:
            divisor *= 2
        rows, columns, depth = (max(extent // divisor, 1) for extent in self.shape)
        if self.kernel == "convolve":
            rows, columns, depth = max(rows // IMAGE_SIDE**2, 1) * IMAGE_SIDE**2, *self.shape[1:]
        elif self.kernel == "linear_i4":
            depth = max(depth // 128, 1) * 128
        elem = usual if self.elem == "T" else self.elem
        return replace(self, shape=(rows, columns, depth), elem=elem)


_LAYERS = (8192, 14336, 4096), (16384, 3072, 768)

PRODUCTS = (
    *(ProductRow("matmul", (4096,) * 3, 0.95, layout=each) for each in ("NN", "NT", "TN", "TT")),
    *(ProductRow("matmul", shape, 0.95) for shape in ((8192,) * 3, *_LAYERS)),
    ProductRow("matmul", (4095,) * 3, 0.8, layout="NN"),
    ProductRow("matmul", (256, 256, 64), 0.8, layout="NN", batch=512),
    ProductRow("matmul", (128, 128, 262144), 0.8, layout="NN"),
    *(ProductRow("matmul", (rows, 8192, 8192), 0.8) for rows in (1, 16)),
    *(ProductRow("matmul", (4096,) * 3, 0.8, elem, "NN") for elem in ("f32", "f64")),
    *(ProductRow(kernel, shape, 1) for kernel in ("linear_gelu", "gated") for shape in _LAYERS),
    ProductRow("scaled_f8", (8192,) * 3, 0.85, "f8e4m3"),
    *(ProductRow("linear_i4", (rows, 28672, 8192), 2) for rows in (1, 16)),
    ProductRow("convolve", (64 * IMAGE_SIDE**2, 128, 9 * 128), 0.7),
    ProductRow("experts", (32768, 4096, 4096), 0.85),
    ProductRow("integer", (8192,) * 3, 0.85, "i8"),
)
BACKWARD_PRODUCTS = (
    ProductRow("matmul", (4096,) * 3, 0.9, layout="NN"),
    ProductRow("linear_gelu", _LAYERS[0], 0.6),
)
