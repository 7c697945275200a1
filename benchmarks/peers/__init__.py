"""The rivals. Each module has a function for each kernel of the suite that it takes on."""

from __future__ import annotations

from benchmarks.rows import SuiteRow

PEERS = {
    "cpu": ("eager", "compile", "numpy", "numba"),
    "cuda": ("eager", "compile", "triton", "cupy"),
}

COMPILING = ("compile", "numba", "triton")
"""Peers that are slow to compile, and keep what they compile on disk."""


def takes_on(peer: str, row: SuiteRow) -> bool:
    match peer:
        case "triton":
            by_rows = row.kernel in ("softmax", "cross_entropy")
            norm = row.kernel in ("rmsnorm", "layernorm") and row.shape[-1] <= 32768
            return (by_rows or norm) and not row.layout and row.elem != "f64"
        case "cupy":
            return row.kernel in ("histogram", "mandelbrot")
        case "numba":
            return not row.layout and row.elem in ("f32", "u8")
        case _:
            return row.kernel != "mandelbrot"
