"""The peers of `science.kl` in Numba."""

import math

import numpy as np
from numba import prange
from numpy import float32 as f32

from benchmarks.peers.with_numba import inline, jit, serial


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
