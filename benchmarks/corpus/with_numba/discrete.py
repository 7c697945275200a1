"""The peers of `discrete.kl` in Numba."""

import numpy as np
from numba import prange
from numpy import float32 as f32

from benchmarks.peers.with_numba import jit, serial


@jit
def pagerank_step(start, source, rank, degree):
    share, new = rank / degree, np.empty_like(rank)
    for v in prange(len(rank)):
        total = f32(0)
        for e in range(start[v], start[v + 1]):
            total += share[source[e]]
        new[v] = 0.15 / len(rank) + 0.85 * total
    return new


@jit
def bfs_step(source, target, level, depth):
    new = level.copy()
    for e in prange(len(source)):
        if level[source[e]] == depth and level[target[e]] < 0:
            new[target[e]] = depth + 1
    return new


@serial
def relax_edges(source, target, length, distance):
    new = distance.copy()
    for e in range(len(source)):
        new[target[e]] = min(new[target[e]], distance[source[e]] + length[e])
    return new


@jit
def aggregate(start, source, weight, x):
    y = np.zeros_like(x)
    for v in prange(len(x)):
        for e in range(start[v], start[v + 1]):
            row, w = x[source[e]], weight[e]
            for d in range(len(row)):
                y[v, d] += w * row[d]
    return y


@jit
def edge_scores(source, target, x):
    y = np.empty(len(source), f32)
    for e in prange(len(y)):
        a, b, total = x[source[e]], x[target[e]], f32(0)
        for d in range(len(a)):
            total += a[d] * b[d]
        y[e] = total
    return y


@jit
def edit_distance(a, b):
    distance, n = np.empty(len(a), np.int32), b.shape[1]
    for s in prange(len(a)):
        row = np.arange(n + 1)
        for i in range(a.shape[1]):
            diagonal, left = i, i + 1
            for j in range(n):
                left = min(left + 1, row[j + 1] + 1, diagonal + (a[s, i] != b[s, j]))
                diagonal, row[j + 1] = row[j + 1], left
        distance[s] = row[n]
    return distance


@jit
def viterbi(emission, transition):
    batch, length, states = emission.shape
    path = np.empty((batch, length), np.int64)
    for b in prange(batch):
        score, best = emission[b, 0].copy(), np.empty(states, f32)
        came_from = np.zeros((length, states), np.int32)
        for t in range(1, length):
            best[:] = -3e38
            for i in range(states):
                for j in range(states):
                    option = score[i] + transition[i, j]
                    if option > best[j]:
                        best[j], came_from[t, j] = option, i
            for j in range(states):
                score[j] = best[j] + emission[b, t, j]
        state = score.argmax()
        for t in range(length - 1, -1, -1):
            path[b, t], state = state, came_from[t, state]
    return path


@jit
def knapsack(weight, worth, C):
    best, new = np.zeros(C + 1, np.int32), np.empty(C + 1, np.int32)
    for i in range(len(weight)):
        w, gain = weight[i], worth[i]
        new[:w] = best[:w]
        kept, into = best[w:], new[w:]
        for c in prange(len(kept)):
            into[c] = max(kept[c], np.int32(best[c] + gain))
        best, new = new, best
    return best
