"""The cases of `algebra.kl`."""

import torch

from benchmarks.corpus.cases import case, dominant, uniform


@case(M=(8000, 2000, 7), N=(8200, 2100, 37), numba=True)
def atax(a, x):
    return a.T @ (a @ x)


@case(M=(8000, 2000, 7), N=(8200, 2100, 37), numba=True)
def bicg(a, p, r):
    return a @ p, r @ a


@case(N=(6000, 1500, 19), alpha=1.5, beta=1.2, numba=True)
def gesummv(a, b, x, alpha, beta):
    return torch.addmv(b @ x, a, x, alpha=alpha, beta=beta)


@case(N=(8000, 2000, 19))
def gemver(a, u, v, y, z):
    x = 1.2 * (a.addmm_(u.T, v).T @ y) + z
    return x, 1.5 * (a @ x), a


@case(H=(5600, 1300, 7), W=(5600, 1300, 19), steps=2, numba=True)
def jacobi_2d(a, b, steps):
    for old, new in [(a, b), (b, a)] * steps:
        sides = old[1:-1, :-2] + old[1:-1, 2:] + old[:-2, 1:-1] + old[2:, 1:-1]
        new[1:-1, 1:-1] = 0.2 * (old[1:-1, 1:-1] + sides)
    return a, b


@case(N=(400, 160, 11), numba=True)
def heat_3d(a):
    b, m = a.clone(), slice(1, -1)
    around = a[:-2, m, m] + a[2:, m, m] + a[m, :-2, m] + a[m, 2:, m] + a[m, m, :-2] + a[m, m, 2:]
    b[m, m, m] = 0.25 * a[m, m, m] + 0.125 * around
    return b


@case(H=(4000, 1000, 7), W=(4800, 1200, 19), S=3, numba=True)
def fdtd_2d(ex, ey, hz, source, S):
    for t in range(S):
        ey[0] = source[t]
        ey[1:] -= 0.5 * (hz[1:] - hz[:-1])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    return ex, ey, hz


@case(N=(2000, 400, 19), edge=uniform(), compiles=False, numba=True)
def floyd_warshall(edge, N):
    d = edge.clone()
    for k in range(N):
        torch.minimum(d, d[:, k, None] + d[k], out=d)
    return d


@case(B=(16384, 1024, 3), N=(32, 32, 11), a=dominant, compiles=False, numba=True)
def cholesky(a):
    return torch.linalg.cholesky_ex(a).L


@case(H=(8192, 1080, 19), W=(4096, 1920, 11), compiles=False, numba=True)
def deriche(img, a, b, c, W):
    columns = a * img.T.contiguous()
    y = torch.zeros_like(columns)
    for order in (range(W), reversed(range(W))):
        last = before = torch.zeros_like(y[0])
        for j in order:
            last, before = columns[j].add(last, alpha=b).add_(before, alpha=c), last
            y[j] += last
    return y.T.contiguous()
