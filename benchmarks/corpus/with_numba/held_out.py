"""The peers of `held_out.kl` in Numba."""

import math

import numpy as np
from numba import prange
from numpy import float32 as f32

from benchmarks.peers.with_numba import THREADS, jit


@jit
def advantages(reward, value, done, gamma, decay):
    y, (steps, n) = np.empty_like(reward), reward.shape
    for part in prange(THREADS):
        first, last = part * n // THREADS, (part + 1) * n // THREADS
        later = np.zeros(last - first, f32)
        for t in range(steps - 1, -1, -1):
            r, ends = reward[t, first:last], done[t, first:last]
            now, then = value[t, first:last], value[t + 1, first:last]
            for b in range(len(later)):
                keep = f32(0) if ends[b] else f32(gamma)
                later[b] = r[b] + keep * then[b] - now[b] + keep * f32(decay) * later[b]
            y[t, first:last] = later
    return y


@jit
def manhattan_distances(a, b):
    y = np.empty((len(a), len(b)), f32)
    for i in prange(len(a)):
        for j in range(len(b)):
            total = f32(0)
            for d in range(a.shape[1]):
                total += abs(a[i, d] - b[j, d])
            y[i, j] = total
    return y


@jit
def to_grey(img):
    flat, y = img.reshape(len(img), -1), np.empty(img.shape[:2], np.uint8)
    for i in prange(len(y)):
        row = flat[i]
        for j in range(y.shape[1]):
            y[i, j] = 77 * row[3 * j] + 150 * row[3 * j + 1] + 29 * row[3 * j + 2] + 128 >> 8
    return y


@jit
def harris(img):
    y = np.empty((img.shape[0] - 4, img.shape[1] - 4), f32)
    for i in prange(len(y)):
        for j in range(y.shape[1]):
            xx = yy = xy = f32(0)
            for u in range(3):
                for v in range(3):
                    gx = img[i + u + 1, j + v + 2] - img[i + u + 1, j + v]
                    gy = img[i + u + 2, j + v + 1] - img[i + u, j + v + 1]
                    xx, yy, xy = xx + gx * gx, yy + gy * gy, xy + gx * gy
            y[i, j] = xx * yy - xy * xy - f32(0.04) * (xx + yy) ** 2
    return y


@jit
def disparity(left, right):
    y = np.empty((left.shape[0] - 4, left.shape[1] - 4), np.uint8)
    for i in prange(len(y)):
        least = np.full(y.shape[1], 1 << 30, np.int32)
        for d in range(16):
            for j in range(y.shape[1]):
                cost = 0
                for u in range(5):
                    for v in range(5):
                        cost += abs(
                            np.int32(left[i + u, j + v]) - np.int32(right[i + u, j + d + v])
                        )
                if cost < least[j]:
                    least[j], y[i, j] = cost, d
    return y


@jit
def trisolv(lower, b):
    x = np.empty_like(b)
    for s in prange(len(b)):
        for i in range(b.shape[1]):
            total = 0.0
            for j in range(i):
                total += lower[s, i, j] * x[s, j]
            x[s, i] = (b[s, i] - total) / lower[s, i, i]
    return x


@jit
def deposit(pos, charge, G):
    rho = np.zeros((THREADS, G, G), f32)
    for t in prange(THREADS):
        for p in range(t * len(pos) // THREADS, (t + 1) * len(pos) // THREADS):
            i, j = int(pos[p, 0]), int(pos[p, 1])
            fi, fj = pos[p, 0] - i, pos[p, 1] - j
            for u in range(2):
                for v in range(2):
                    share = (fi if u else 1 - fi) * (fj if v else 1 - fj)
                    rho[t, (i + u) % G, (j + v) % G] += charge[p] * share
    return rho.sum(0)


@jit
def binomial_put(spot, strike, up, p, discount, S):
    price, moves = np.empty_like(spot), (up ** (2.0 * np.arange(S + 1) - S)).astype(f32)
    rise, fall = f32(discount * p), f32(discount * (1 - p))
    for n in prange(len(spot)):
        stock, limit = spot[n] * moves, strike[n]
        value = np.maximum(limit - stock, f32(0))
        for t in range(S, 0, -1):
            for j in range(t):
                stock[j] *= f32(up)
                value[j] = max(rise * value[j + 1] + fall * value[j], limit - stock[j])
        price[n] = value[0]
    return price


@jit
def fir(x, taps):
    y = np.empty((len(x), x.shape[1] - len(taps) + 1), f32)
    for c in prange(len(x)):
        for i in range(y.shape[1]):
            total = f32(0)
            for k in range(len(taps)):
                total += x[c, i + k] * taps[k]
            y[c, i] = total
    return y


@jit
def edge_softmax(start, score):
    y = np.empty_like(score)
    for v in prange(len(start) - 1):
        for h in range(score.shape[1]):
            top, total = f32(-3e38), f32(0)
            for e in range(start[v], start[v + 1]):
                top = max(top, score[e, h])
            for e in range(start[v], start[v + 1]):
                y[e, h] = math.exp(score[e, h] - top)
                total += y[e, h]
            for e in range(start[v], start[v + 1]):
                y[e, h] /= total
    return y


@jit
def cheapest_path(cost):
    total, new = cost[0].copy(), np.empty_like(cost[0])
    for i in range(1, len(cost)):
        new[0] = cost[i, 0] + min(total[0], total[1])
        new[-1] = cost[i, -1] + min(total[-2], total[-1])
        for j in prange(len(new) - 2):
            new[j + 1] = cost[i, j + 1] + min(total[j], total[j + 1], total[j + 2])
        total, new = new, total
    return total
