"""The histogram and Mandelbrot as CuPy raw kernels. Each function gives its tunings as calls.

CuPy and PyTorch share the default stream, so PyTorch's events time these too.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np
from torch import Tensor

SOURCE = r"""
// Blocks of 256 threads. Each warp counts into a table of its own, from 16-byte loads.
extern "C" __global__ void histogram(const unsigned char *x, long long n, unsigned *counts) {
    __shared__ unsigned tables[8][256];
    for (int warp = 0; warp < 8; ++warp) tables[warp][threadIdx.x] = 0;
    __syncthreads();

    unsigned *own = tables[threadIdx.x / 32];
    const long long first = blockIdx.x * 256LL + threadIdx.x;
    for (long long i = first; i < n / 16; i += gridDim.x * 256LL) {
        const uint4 chunk = __ldg(reinterpret_cast<const uint4 *>(x) + i);
        const unsigned words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
        #pragma unroll
        for (int k = 0; k < 16; ++k) atomicAdd(own + (words[k / 4] >> k % 4 * 8 & 255), 1u);
    }
    if (first < n % 16) atomicAdd(own + x[n - 1 - first], 1u);
    __syncthreads();

    unsigned count = 0;
    for (int warp = 0; warp < 8; ++warp) count += tables[warp][threadIdx.x];
    atomicAdd(counts + threadIdx.x, count);
}

extern "C" __global__ void mandelbrot(int h, int w, int limit, int *steps) {
    const int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= h || j >= w) return;
    const float cx = 3.0f * j / w - 2, cy = 2.0f * i / h - 1;
    float x = 0, y = 0;
    int n = 0;
    for (; n < limit && x * x + y * y <= 4; ++n) {
        const float next = x * x - y * y + cx;
        y = 2 * x * y + cy;
        x = next;
    }
    steps[(long long)i * w + j] = n;
}
"""

MODULE = cupy.RawModule(code=SOURCE)


def histogram(x: Tensor) -> list[Callable[[], Any]]:
    kernel, values = MODULE.get_function("histogram"), cupy.from_dlpack(x)
    multiprocessors = cupy.cuda.Device().attributes["MultiProcessorCount"]

    def count(blocks: int) -> Any:
        counts = cupy.zeros(256, np.int32)
        kernel((blocks,), (256,), (values, np.int64(values.size), counts))
        return counts

    return [partial(count, each * multiprocessors) for each in (4, 8)]


def mandelbrot(height: int, width: int, limit: int) -> list[Callable[[], Any]]:
    kernel = MODULE.get_function("mandelbrot")

    def draw(across: int, down: int) -> Any:
        steps = cupy.empty((height, width), np.int32)
        grid = (-(-width // across), -(-height // down))
        kernel(grid, (across, down), (np.int32(height), np.int32(width), np.int32(limit), steps))
        return steps

    return [partial(draw, 32, 8), partial(draw, 8, 16)]
