"""The peers of `algebra.kl` in Numba."""

import math

import numpy as np
from numba import prange
from numpy import float32 as f32

from benchmarks.peers.with_numba import THREADS, jit


@jit
def atax(a, x):
    y = np.zeros((THREADS, len(x)))
    for t in prange(THREADS):
        for i in range(t * len(a) // THREADS, (t + 1) * len(a) // THREADS):
            total = 0.0
            for j in range(len(x)):
                total += a[i, j] * x[j]
            for j in range(len(x)):
                y[t, j] += a[i, j] * total
    return y.sum(0)


@jit
def bicg(a, p, r):
    q, s = np.empty_like(r), np.zeros((THREADS, len(p)))
    for t in prange(THREADS):
        for i in range(t * len(a) // THREADS, (t + 1) * len(a) // THREADS):
            total, factor = 0.0, r[i]
            for j in range(len(p)):
                total += a[i, j] * p[j]
                s[t, j] += factor * a[i, j]
            q[i] = total
    return q, s.sum(0)


@jit
def gesummv(a, b, x, alpha, beta):
    y = np.empty_like(x)
    for i in prange(len(x)):
        first = second = 0.0
        for j in range(len(x)):
            first += a[i, j] * x[j]
            second += b[i, j] * x[j]
        y[i] = alpha * first + beta * second
    return y


@jit
def _jacobi_step(old, new):
    for i in prange(len(old) - 2):
        a, b, c, row = old[i], old[i + 1], old[i + 2], new[i + 1]
        for j in range(len(row) - 2):
            row[j + 1] = 0.2 * (b[j + 1] + b[j] + b[j + 2] + a[j + 1] + c[j + 1])


def jacobi_2d(a, b, steps):
    for _ in range(steps):
        _jacobi_step(a, b)
        _jacobi_step(b, a)
    return a, b


@jit
def heat_3d(a):
    n, b = len(a), np.empty_like(a)
    b[0], b[-1] = a[0], a[-1]
    for i in prange(n - 2):
        under, here, over, new = a[i], a[i + 1], a[i + 2], b[i + 1]
        new[0], new[-1] = here[0], here[-1]
        for j in range(1, n - 1):
            new[j, 0], new[j, -1] = here[j, 0], here[j, -1]
            for k in range(n - 2):
                around = under[j, k + 1] + over[j, k + 1] + here[j, k] + here[j, k + 2]
                around += here[j - 1, k + 1] + here[j + 1, k + 1]
                new[j, k + 1] = 0.25 * here[j, k + 1] + 0.125 * around
    return b


@jit
def fdtd_2d(ex, ey, hz, source):
    h, w = hz.shape
    for level in source:
        for j in range(w):
            ey[0, j] = level
        for i in prange(h - 1):
            for j in range(w):
                ey[i + 1, j] -= 0.5 * (hz[i + 1, j] - hz[i, j])
        for i in prange(h):
            for j in range(w - 1):
                ex[i, j + 1] -= 0.5 * (hz[i, j + 1] - hz[i, j])
        for i in prange(h - 1):
            for j in range(w - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])
    return ex, ey, hz


@jit
def floyd_warshall(edge):
    d = edge.copy()
    for k in range(len(d)):
        onward = d[k].copy()
        for i in prange(len(d)):
            there = d[i, k]
            for j in range(len(d)):
                d[i, j] = min(d[i, j], there + onward[j])
    return d


@jit
def cholesky(a):
    low = np.zeros_like(a)
    for s in prange(len(a)):
        for j in range(a.shape[1]):
            for i in range(j, a.shape[1]):
                rest = a[s, i, j]
                for k in range(j):
                    rest -= low[s, i, k] * low[s, j, k]
                low[s, i, j] = math.sqrt(rest) if i == j else rest / low[s, j, j]
    return low


@jit
def deriche(img, a, b, c):
    y, w = np.empty_like(img), img.shape[1]
    for i in prange(len(img)):
        last = before = f32(0)
        for j in range(w):
            last, before = f32(a) * img[i, j] + f32(b) * last + f32(c) * before, last
            y[i, j] = last
        last = before = f32(0)
        for j in range(w - 1, -1, -1):
            last, before = f32(a) * img[i, j] + f32(b) * last + f32(c) * before, last
            y[i, j] += last
    return y
