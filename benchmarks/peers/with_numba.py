"""The suite in Numba: parallel, fastmath, all in `f32`, with inner loops that can vectorise."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import get_num_threads, njit, prange
from numpy import float32 as f32

NumbaArray = np.ndarray[Any, Any]

jit = njit(parallel=True, fastmath=True, error_model="numpy", cache=True)
serial = njit(fastmath=True, error_model="numpy", cache=True)
inline = njit(inline="always", fastmath=True, error_model="numpy")

THREADS = get_num_threads()
TILE = 32
LANES = 64
LOWEST = f32(-3e38)


@jit
def saxpy(a: float, x: NumbaArray, y: NumbaArray) -> NumbaArray:
    z, factor = np.empty_like(x), f32(a)
    for i in prange(len(x)):
        z[i] = factor * x[i] + y[i]
    return z


@inline
def _normal_cdf(d: float) -> float:
    return f32(0.5) * (f32(1) + math.erf(d * f32(0.7071067811865476)))


@jit
def bias_gelu(x: NumbaArray, bias: NumbaArray) -> NumbaArray:
    y = np.empty_like(x)
    for i in prange(len(x)):
        for j in range(len(bias)):
            v = x[i, j] + bias[j]
            y[i, j] = v * _normal_cdf(v)
    return y


@jit
def swiglu(a: NumbaArray, g: NumbaArray) -> NumbaArray:
    y = np.empty_like(a)
    for i in prange(len(a)):
        for j in range(a.shape[1]):
            y[i, j] = a[i, j] * g[i, j] / (f32(1) + math.exp(-a[i, j]))
    return y


@jit
def black_scholes(s: NumbaArray, k: NumbaArray, t: NumbaArray) -> NumbaArray:
    call = np.empty_like(s)
    for i in prange(len(s)):
        v = f32(0.3) * math.sqrt(t[i])
        d = (math.log(s[i] / k[i]) + f32(0.065) * t[i]) / v
        call[i] = s[i] * _normal_cdf(d) - k[i] * math.exp(f32(-0.02) * t[i]) * _normal_cdf(d - v)
    return call


@jit
def stencil(x: NumbaArray) -> NumbaArray:
    y = np.empty((x.shape[0] - 2, x.shape[1] - 2), f32)
    for i in prange(len(y)):
        above, row, below, out = x[i], x[i + 1], x[i + 2], y[i]
        for j in range(len(out)):
            out[j] = f32(0.2) * (row[j + 1] + above[j + 1] + below[j + 1] + row[j] + row[j + 2])
    return y


@jit
def transposed(x: NumbaArray) -> NumbaArray:
    height, width = x.shape
    y = np.empty((width, height), x.dtype)
    across, down = (width + TILE - 1) // TILE, (height + TILE - 1) // TILE
    for tile in prange(across * down):
        top, left = np.int64(tile) % down * TILE, np.int64(tile) // down * TILE
        source, target = x[top : top + TILE, left : left + TILE], y[left:, top:]
        for j in range(source.shape[1]):
            for i in range(source.shape[0]):
                target[j, i] = source[i, j]
    return y


@inline
def _row_max(row: NumbaArray) -> float:
    top = LOWEST
    for j in range(len(row)):
        top = max(top, row[j])
    return top


@jit
def softmax(x: NumbaArray) -> NumbaArray:
    y = np.empty_like(x)
    for i in prange(len(x)):
        row, out = x[i], y[i]
        top, mass = _row_max(row), f32(0)
        for j in range(len(row)):
            out[j] = math.exp(row[j] - top)
            mass += out[j]
        scale = f32(1) / mass
        for j in range(len(row)):
            out[j] *= scale
    return y


@jit
def rmsnorm(x: NumbaArray, w: NumbaArray) -> NumbaArray:
    y = np.empty_like(x)
    for i in prange(len(x)):
        squares = f32(0)
        for j in range(len(w)):
            squares += x[i, j] * x[i, j]
        scale = f32(1 / math.sqrt(squares / len(w) + 1e-6))
        for j in range(len(w)):
            y[i, j] = x[i, j] * scale * w[j]
    return y


@jit
def layernorm(x: NumbaArray, w: NumbaArray, bias: NumbaArray) -> NumbaArray:
    y = np.empty_like(x)
    for i in prange(len(x)):
        mass, squares = f32(0), f32(0)
        for j in range(len(w)):
            mass += x[i, j]
        mean = f32(mass / len(w))
        for j in range(len(w)):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = f32(1 / math.sqrt(squares / len(w) + 1e-5))
        for j in range(len(w)):
            y[i, j] = (x[i, j] - mean) * scale * w[j] + bias[j]
    return y


@jit
def cross_entropy(logits: NumbaArray, label: NumbaArray) -> NumbaArray:
    loss = np.empty(len(label), f32)
    for i in prange(len(label)):
        row = logits[i]
        top, mass = _row_max(row), f32(0)
        for j in range(len(row)):
            mass += math.exp(row[j] - top)
        loss[i] = math.log(mass) + top - row[label[i]]
    return loss


@jit
def total(x: NumbaArray) -> float:
    mass = f32(0)
    for i in prange(len(x)):
        mass += x[i]
    return mass


@inline
def _share(x: NumbaArray, part: int) -> NumbaArray:
    """One thread's run of the first axis."""
    number = np.int64(part)
    return x[len(x) * number // THREADS : len(x) * (number + 1) // THREADS]


@jit
def column_sum(x: NumbaArray) -> NumbaArray:
    # The padding keeps two threads' sums out of one cache line.
    partial = np.zeros((THREADS, x.shape[1] + 16), f32)
    for part in prange(THREADS):
        rows, sums = _share(x, part), partial[part]
        for i in range(len(rows)):
            for j in range(x.shape[1]):
                sums[j] += rows[i, j]
    s = np.empty(x.shape[1], f32)
    for j in prange(len(s)):
        column = f32(0)
        for k in range(THREADS):
            column += partial[k, j]
        s[j] = column
    return s


@jit
def running_sum(x: NumbaArray) -> NumbaArray:
    y, totals = np.empty_like(x), np.empty(THREADS, f32)
    for part in prange(THREADS):
        values, mass = _share(x, part), f32(0)
        for i in range(len(values)):
            mass += values[i]
        totals[part] = mass
    for part in prange(THREADS):
        values, out, carry = _share(x, part), _share(y, part), f32(0)
        for earlier in range(part):
            carry += totals[earlier]
        for i in range(len(values)):
            carry += values[i]
            out[i] = carry
    return y


@jit
def histogram(x: NumbaArray) -> NumbaArray:
    # Four tables for each thread, so that equal neighbours do not wait for each other.
    tables = np.zeros((THREADS, 4, 256), np.uint32)
    for part in prange(THREADS):
        values, own = _share(x, part), tables[part]
        for group in range(len(values) // 4):
            for k in range(4):
                own[k, values[4 * group + k]] += np.uint32(1)
        for i in range(len(values) // 4 * 4, len(values)):
            own[0, values[i]] += np.uint32(1)
    return tables.reshape(-1, 256).sum(0)


@serial
def _mandelbrot_row(out: NumbaArray, cy: float, limit: int) -> None:
    """Steps `LANES` pixels together without a branch, which is what lets LLVM use SIMD."""
    width = len(out)
    cx, x, y = np.empty(LANES, f32), np.empty(LANES, f32), np.empty(LANES, f32)
    steps = np.empty(LANES, np.int32)
    for start in range(0, width, LANES):
        for k in range(LANES):
            cx[k] = f32(3) * f32(start + k) / f32(width) - f32(2)
            x[k], y[k], steps[k] = 0, 0, 0
        for _ in range(limit):
            any_inside = False
            for k in range(LANES):
                a, b = x[k], y[k]
                inside = a * a + b * b <= f32(4)
                x[k] = a * a - b * b + cx[k] if inside else f32(4)
                y[k] = f32(2) * a * b + cy if inside else f32(4)
                steps[k] += inside
                any_inside |= inside
            if not any_inside:
                break
        for k in range(min(LANES, width - start)):
            out[start + k] = steps[k]


@jit
def mandelbrot(height: int, width: int, limit: int) -> NumbaArray:
    steps = np.empty((height, width), np.int32)
    # Rows are dealt out in turn, since those in the middle cost the most.
    for part in prange(THREADS):
        for i in range(np.int64(part), height, THREADS):
            _mandelbrot_row(steps[i], f32(2) * f32(i) / f32(height) - f32(1), limit)
    return steps
