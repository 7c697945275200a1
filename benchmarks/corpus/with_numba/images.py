"""The peers of `images.kl` in Numba."""

import math

import numpy as np
from numba import prange
from numpy import float32 as f32

from benchmarks.peers.with_numba import THREADS, jit, serial


@jit
def edged(img, margin):
    """The picture with its edges repeated, so that the loops over windows have no branches."""
    h, w = img.shape
    wider = np.empty((h + 2 * margin, w + 2 * margin), img.dtype)
    for i in prange(len(wider)):
        row, into = img[min(max(i - margin, 0), h - 1)], wider[i, margin:]
        for j in range(w):
            into[j] = row[j]
        wider[i, :margin], into[w:] = row[0], row[-1]
    return wider


@jit
def gaussian_blur(img, taps):
    (h, w), across, y = img.shape, np.empty_like(img), np.empty_like(img)
    p = edged(img, 4)
    for i in prange(h):
        for j in range(w):
            total = f32(0)
            for k in range(9):
                total += taps[k] * p[i + 4, j + k]
            across[i, j] = total
    for i in prange(h):
        y[i] = 0
        for k in range(9):
            row, tap = across[min(max(i + k - 4, 0), h - 1)], taps[k]
            for j in range(w):
                y[i, j] += tap * row[j]
    return y


@jit
def sobel(img):
    y = np.empty((img.shape[0] - 2, img.shape[1] - 2), f32)
    for i in prange(len(y)):
        a, b, c = img[i], img[i + 1], img[i + 2]
        for j in range(y.shape[1]):
            gx = a[j + 2] - a[j] + f32(2) * (b[j + 2] - b[j]) + c[j + 2] - c[j]
            gy = c[j] - a[j] + f32(2) * (c[j + 1] - a[j + 1]) + c[j + 2] - a[j + 2]
            y[i, j] = math.sqrt(gx * gx + gy * gy)
    return y


@jit
def median_filter(img):
    p, y = edged(img, 1), np.empty_like(img)
    for i in prange(len(y)):
        window = np.empty(9, f32)
        for j in range(y.shape[1]):
            for k in range(9):
                window[k] = p[i + k // 3, j + k % 3]
            for done in range(5):
                for k in range(8 - done):
                    a, b = window[k], window[k + 1]
                    window[k], window[k + 1] = min(a, b), max(a, b)
            y[i, j] = window[4]
    return y


@jit
def bilateral(img, space, tone):
    p, y = edged(img, 2), np.empty_like(img)
    for i in prange(len(y)):
        for j in range(y.shape[1]):
            total = weight = f32(0)
            for u in range(5):
                for v in range(5):
                    other, far = p[i + u, j + v], f32(((u - 2) ** 2 + (v - 2) ** 2) * space)
                    w = math.exp(-far - (other - img[i, j]) ** 2 * f32(tone))
                    total, weight = total + w * other, weight + w
            y[i, j] = total / weight
    return y


@jit
def to_hsv(img):
    y = np.empty_like(img)
    for i in prange(len(y)):
        for j in range(y.shape[1]):
            r, g, b = img[i, j, 0], img[i, j, 1], img[i, j, 2]
            top = max(r, g, b)
            span = top - min(r, g, b)
            turn = (
                g - b if top == r else f32(2) * span + b - r if top == g else f32(4) * span + r - g
            )
            hue = turn / (f32(6) * span) if span > 0 else f32(0)
            y[i, j, 0], y[i, j, 1], y[i, j, 2] = hue + f32(hue < 0), span / top, top
    return y


@serial
def integral_image(img):
    y, above = np.empty(img.shape, np.int64), np.zeros(img.shape[1], np.int64)
    for i in range(len(y)):
        total = 0
        for j in range(y.shape[1]):
            total += img[i, j]
            y[i, j] = above[j] + total
        above = y[i]
    return y


@jit
def equalise(img):
    count, y = np.zeros((THREADS, 256), np.int64), np.empty_like(img)
    for t in prange(THREADS):
        for i in range(t, len(img), THREADS):
            for j in range(img.shape[1]):
                count[t, img[i, j]] += 1
    level = (count.sum(0).cumsum() * 255 // img.size).astype(np.uint8)
    for i in prange(len(img)):
        for j in range(img.shape[1]):
            y[i, j] = level[img[i, j]]
    return y


@jit
def dilate(img):
    p, y = edged(img, 2), np.empty_like(img)
    for i in prange(len(y)):
        for j in range(y.shape[1]):
            top = np.uint8(0)
            for u in range(5):
                for v in range(5):
                    top = max(top, p[i + u, j + v])
            y[i, j] = top
    return y


@jit
def rotate(img, angle):
    (h, w), y = img.shape, np.empty_like(img)
    c, s, ci, cj = math.cos(angle), math.sin(angle), (h - 1) / 2, (w - 1) / 2
    for i in prange(h):
        for j in range(w):
            si, sj = ci + (i - ci) * c + (j - cj) * s, cj + (j - cj) * c - (i - ci) * s
            i0, j0, total = math.floor(si), math.floor(sj), 0.0
            for u in range(2):
                for v in range(2):
                    if 0 <= i0 + u < h and 0 <= j0 + v < w:
                        share = (1 - abs(si - i0 - u)) * (1 - abs(sj - j0 - v))
                        total += share * img[i0 + u, j0 + v]
            y[i, j] = total
    return y


@jit
def demosaic(raw):
    y, half = np.empty((raw.shape[0] - 2, raw.shape[1] - 2, 3), f32), f32(0.5)
    for i in prange(len(y)):
        a, b, c = raw[i], raw[i + 1], raw[i + 2]
        for j in range(y.shape[1]):
            own, across, down = b[j + 1], (b[j] + b[j + 2]) * half, (a[j + 1] + c[j + 1]) * half
            corners, sides = (a[j] + a[j + 2] + c[j] + c[j + 2]) * f32(0.25), (across + down) * half
            if i % 2 == 0:
                pixel = (own, sides, corners) if j % 2 == 0 else (across, own, down)
            else:
                pixel = (down, own, across) if j % 2 == 0 else (corners, sides, own)
            y[i, j, 0], y[i, j, 1], y[i, j, 2] = pixel
    return y


@jit
def block_dct(img, basis):
    y = np.empty_like(img)
    for i in prange(len(img) // 8):
        row = np.empty(img.shape[1], f32)
        for u in range(8):
            for j in range(len(row)):
                total = f32(0)
                for k in range(8):
                    total += basis[u, k] * img[8 * i + k, j]
                row[j] = total
            for j in range(len(row) // 8):
                for v in range(8):
                    total = f32(0)
                    for k in range(8):
                        total += row[8 * j + k] * basis[v, k]
                    y[8 * i + u, 8 * j + v] = total
    return y


@jit
def blend(top, under):
    y = np.empty_like(under)
    for i in prange(len(y)):
        for j in range(y.shape[1]):
            alpha = top[i, j, 3]
            for c in range(3):
                y[i, j, c] = (top[i, j, c] * alpha + under[i, j, c] * (255 - alpha) + 127) // 255
    return y
