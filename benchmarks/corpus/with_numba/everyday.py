"""The peers of `everyday.kl` in Numba."""

import math

import numpy as np
from numba import prange
from numpy import float32 as f32

from benchmarks.peers.with_numba import THREADS, inline, jit


@jit
def nbody(pos, mass, soft):
    acc = np.empty_like(pos)
    for i in prange(len(pos)):
        ax = ay = az = 0.0
        for j in range(len(pos)):
            dx, dy, dz = pos[j, 0] - pos[i, 0], pos[j, 1] - pos[i, 1], pos[j, 2] - pos[i, 2]
            r2 = dx * dx + dy * dy + dz * dz + soft * soft
            w = mass[j] / (r2 * math.sqrt(r2))
            ax, ay, az = ax + dx * w, ay + dy * w, az + dz * w
        acc[i, 0], acc[i, 1], acc[i, 2] = ax, ay, az
    return acc


@jit
def kmeans(x, centres):
    (n, d), k = x.shape, len(centres)
    label, total, count = np.empty(n, np.int64), np.zeros((THREADS, k, d)), np.zeros((THREADS, k))
    for t in prange(THREADS):
        for i in range(t * n // THREADS, (t + 1) * n // THREADS):
            best, least = 0, f32(3e38)
            for c in range(k):
                distance = f32(0)
                for j in range(d):
                    distance += (x[i, j] - centres[c, j]) ** 2
                if distance < least:
                    best, least = c, distance
            label[i] = best
            count[t, best] += 1
            for j in range(d):
                total[t, best, j] += x[i, j]
    return label, (total.sum(0) / np.maximum(count.sum(0), 1).reshape(k, 1)).astype(f32)


@jit
def spmv(start, column, value, x):
    y = np.empty(len(start) - 1)
    for i in prange(len(y)):
        total = 0.0
        for z in range(start[i], start[i + 1]):
            total += value[z] * x[column[z]]
        y[i] = total
    return y


@inline
def _between(i, old, new):
    """The two neighbours of a position in a resized axis, and the share of the second."""
    at = f32((i + 0.5) * old / new - 0.5)
    low = math.floor(at)
    return max(low, 0), min(low + 1, old - 1), at - f32(low)


@jit
def resize(img, h, w):
    y = np.empty((h, w, img.shape[2]), f32)
    for i in prange(h):
        y0, y1, fy = _between(i, img.shape[0], h)
        for j in range(w):
            x0, x1, fx = _between(j, img.shape[1], w)
            for c in range(img.shape[2]):
                top = img[y0, x0, c] + fx * (img[y0, x1, c] - img[y0, x0, c])
                bottom = img[y1, x0, c] + fx * (img[y1, x1, c] - img[y1, x0, c])
                y[i, j, c] = top + fy * (bottom - top)
    return y


@jit
def inv4(m):
    inv = np.empty_like(m)
    for t in prange(THREADS):
        a = np.empty((4, 8), f32)
        for b in range(t * len(m) // THREADS, (t + 1) * len(m) // THREADS):
            for i in range(4):
                for j in range(4):
                    a[i, j], a[i, 4 + j] = m[b, i, j], i == j
            for k in range(4):
                p = k
                for i in range(k + 1, 4):
                    p = i if abs(a[i, k]) > abs(a[p, k]) else p
                s = f32(1) / a[p, k]
                for j in range(8):
                    a[p, j], a[k, j] = a[k, j], a[p, j] * s
                for i in range(4):
                    f = a[i, k] if i != k else f32(0)
                    for j in range(8):
                        a[i, j] -= f * a[k, j]
            for i in range(4):
                for j in range(4):
                    inv[b, i, j] = a[i, 4 + j]
    return inv


@jit
def tridiag(a, b, c, d):
    x, cp = np.empty_like(d), np.empty_like(d)
    for i in prange(len(a)):
        cl = dl = 0.0
        for k in range(a.shape[1]):
            r = 1 / (b[i, k] - a[i, k] * cl)
            cl, dl = c[i, k] * r, (d[i, k] - a[i, k] * dl) * r
            cp[i, k], x[i, k] = cl, dl
        for k in range(a.shape[1] - 2, -1, -1):
            x[i, k] -= cp[i, k] * x[i, k + 1]
    return x


@jit
def _filtered(x, w):
    y = np.empty((x.shape[0] - 4, x.shape[1] - 4), f32)
    for i in prange(y.shape[0]):
        for j in range(y.shape[1]):
            total = f32(0)
            for a in range(5):
                for b in range(5):
                    total += x[i + a, j + b] * w[a, b]
            y[i, j] = total
    return y


def two_filters(x, w):
    return _filtered(np.tanh(_filtered(x, w)), w)


@jit
def _relaxed(a, b):
    for i in prange(len(a) - 2):
        b[i + 1] = 0.5 * (a[i] + a[i + 2])


def relax(a, b, steps):
    for _ in range(steps):
        _relaxed(a, b)
        a, b = b, a
    return a, b
