"""The corpus's scientific kernels as Numba's users write them: loops, `prange` and `fastmath`."""

import math

import numpy as np
from numba import njit, prange
from numpy import float32 as f32

from benchmarks.peers.with_numba import THREADS, inline, jit

serial = njit(fastmath=True, error_model="numpy", cache=True)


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


# everyday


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


# images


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


# algebra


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


# science


@jit
def lennard_jones(pos, neighbour, cutoff):
    force = np.empty_like(pos)
    for i in prange(len(pos)):
        fx = fy = fz = f32(0)
        for j in neighbour[i]:
            dx, dy, dz = pos[i, 0] - pos[j, 0], pos[i, 1] - pos[j, 1], pos[i, 2] - pos[j, 2]
            r2 = dx * dx + dy * dy + dz * dz + f32(0.5)
            s = f32(1) / (r2 * r2 * r2)
            w = f32(24) * s * (s + s - f32(1)) / r2 if r2 < f32(cutoff * cutoff) else f32(0)
            fx, fy, fz = fx + w * dx, fy + w * dy, fz + w * dz
        force[i, 0], force[i, 1], force[i, 2] = fx, fy, fz
    return force


@jit
def advance(pos, vel, mass, dt):
    for i in prange(len(pos)):
        drag = f32(0.1) * math.sqrt(vel[i, 0] ** 2 + vel[i, 1] ** 2 + vel[i, 2] ** 2) / mass[i]
        for k in range(3):
            vel[i, k] += f32(dt) * (f32(-9.81 * (k == 2)) - drag * vel[i, k])
            pos[i, k] += f32(dt) * vel[i, k]
    return pos, vel


@jit
def boris_push(vel, e, b, h):
    pushed = np.empty_like(vel)
    for i in prange(len(vel)):
        vx, vy, vz = vel[i, 0] + h * e[i, 0], vel[i, 1] + h * e[i, 1], vel[i, 2] + h * e[i, 2]
        tx, ty, tz = h * b[i, 0], h * b[i, 1], h * b[i, 2]
        s = 2 / (1 + tx * tx + ty * ty + tz * tz)
        wx, wy, wz = vx + vy * tz - vz * ty, vy + vz * tx - vx * tz, vz + vx * ty - vy * tx
        pushed[i, 0] = vx + s * (wy * tz - wz * ty) + h * e[i, 0]
        pushed[i, 1] = vy + s * (wz * tx - wx * tz) + h * e[i, 1]
        pushed[i, 2] = vz + s * (wx * ty - wy * tx) + h * e[i, 2]
    return pushed


@serial
def _lattice_row(f, g, i, omega):
    _, h, w = f.shape
    cx, cy = (0, 1, 0, -1, 0, 1, -1, -1, 1), (0, 0, 1, 0, -1, 1, 1, -1, -1)
    here, rho, ux, uy = (
        np.empty((9, w), f32),
        np.zeros(w, f32),
        np.zeros(w, f32),
        np.zeros(w, f32),
    )
    for q in range(9):
        row, x, y = f[q][(i - cy[q]) % h], f32(cx[q]), f32(cy[q])
        inner = row[1 - cx[q] :]
        for j in range(w - 2):
            here[q, j + 1] = inner[j]
        here[q, 0], here[q, -1] = row[-cx[q]], row[(-1 - cx[q]) % w]
        for j in range(w):
            rho[j] += here[q, j]
            ux[j] += x * here[q, j]
            uy[j] += y * here[q, j]
    for q in range(9):
        x, y, share = (
            f32(3 * cx[q]),
            f32(3 * cy[q]),
            f32(4 / 9 / 4 ** (cx[q] ** 2 + cy[q] ** 2)),
        )
        for j in range(w):
            u, v = ux[j] / rho[j], uy[j] / rho[j]
            along = x * u + y * v
            rest = f32(1) + along + f32(0.5) * along * along - f32(1.5) * (u * u + v * v)
            g[q, i, j] = here[q, j] + f32(omega) * (share * rho[j] * rest - here[q, j])


@jit
def lattice_boltzmann(f, omega):
    g = np.empty_like(f)
    for i in prange(f.shape[1]):
        _lattice_row(f, g, np.int64(i), omega)
    return g


@jit
def red_black(u, f, omega):
    for colour in range(2):
        for i in prange(1, len(u) - 1):
            for j in range(1 + (i + 1 + colour) % 2, u.shape[1] - 1, 2):
                around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                u[i, j] += omega * ((around - f[i, j]) / 4 - u[i, j])
    return u


@jit
def life(cells):
    (h, w), new = cells.shape, np.empty_like(cells)
    for i in prange(h):
        a, b, c, rows = (
            cells[(i + h - 1) % h],
            cells[i],
            cells[(i + 1) % h],
            np.empty(w + 2, np.uint8),
        )
        for j in range(w):
            rows[j + 1] = a[j] + b[j] + c[j]
        rows[0], rows[-1] = rows[-2], rows[1]
        for j in range(w):
            n = np.uint8(rows[j] + rows[j + 1] + rows[j + 2] - b[j])
            new[i, j] = (n == 3) | (n == 2) & (b[j] == 1)
    return new


@inline
def _lorenz_slope(x, y, z):
    return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z


@jit
def lorenz(first, dt, steps):
    last = np.empty_like(first)
    for i in prange(len(first)):
        x, y, z = first[i, 0], first[i, 1], first[i, 2]
        for _ in range(steps):
            ax, ay, az = _lorenz_slope(x, y, z)
            bx, by, bz = _lorenz_slope(x + dt / 2 * ax, y + dt / 2 * ay, z + dt / 2 * az)
            cx, cy, cz = _lorenz_slope(x + dt / 2 * bx, y + dt / 2 * by, z + dt / 2 * bz)
            dx, dy, dz = _lorenz_slope(x + dt * cx, y + dt * cy, z + dt * cz)
            x += dt / 6 * (ax + 2 * bx + 2 * cx + dx)
            y += dt / 6 * (ay + 2 * by + 2 * cy + dy)
            z += dt / 6 * (az + 2 * bz + 2 * cz + dz)
        last[i, 0], last[i, 1], last[i, 2] = x, y, z
    return last


@jit
def cast_rays(ray, centre, radius):
    depth = np.empty(len(ray), f32)
    for i in prange(len(ray)):
        nearest = f32(100)
        for s in range(len(radius)):
            x, y, z = centre[s, 0], centre[s, 1], centre[s, 2]
            along = ray[i, 0] * x + ray[i, 1] * y + ray[i, 2] * z
            inside = along * along - (x * x + y * y + z * z) + radius[s] ** 2
            if inside > 0 and along > 0:
                nearest = min(nearest, along - math.sqrt(inside))
        depth[i] = nearest
    return depth


@jit
def density(points, sample, h):
    y = np.empty_like(points)
    for i in prange(len(y)):
        total = f32(0)
        for j in range(len(sample)):
            total += math.exp(f32(-0.5) * ((points[i] - sample[j]) / f32(h)) ** 2)
        y[i] = total / (len(sample) * h * math.sqrt(2 * math.pi))
    return y


@jit
def interpolate(x, knot, level):
    y = np.empty_like(x)
    for i in prange(len(x)):
        k = min(max(np.searchsorted(knot, x[i]), 1), len(knot) - 1)
        share = (x[i] - knot[k - 1]) / (knot[k] - knot[k - 1])
        y[i] = level[k - 1] + share * (level[k] - level[k - 1])
    return y


# discrete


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


# held_out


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
