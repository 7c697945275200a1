"""The cases of `science.kl`."""

import math

import torch
from torch.nn import functional

from benchmarks.corpus.cases import case, chance, normal, uniform


def _nearby(it):
    return (torch.arange(it.N)[:, None] + torch.randint(-200, 200, it.shape)) % it.N


@case(N=(1_000_000, 50_000, 19), K=(48, 48, 5), cutoff=2.5, neighbour=_nearby, numba=True)
def lennard_jones(pos, neighbour, cutoff):
    d = pos[:, None] - pos[neighbour]
    r2 = (d * d).sum(2, keepdim=True) + 0.5
    s = 1 / r2**3
    return (torch.where(r2 < cutoff**2, 24 * s * (2 * s - 1) / r2, 0) * d).sum(1)


@case(N=(20_000_000, 1_000_000, 37), dt=0.01, mass=uniform(1, 2), numba=True)
def advance(pos, vel, mass, dt):
    drag = 0.1 * (vel * vel).sum(1).sqrt() / mass
    vel += dt * (vel.new_tensor([0, 0, -9.81]) - drag[:, None] * vel)
    return pos.add_(vel, alpha=dt), vel


@case(N=(8_000_000, 500_000, 37), h=0.1, numba=True)
def boris_push(vel, e, b, h):
    v, t, cross = vel + h * e, h * b, torch.linalg.cross
    return v + cross(v + cross(v, t), 2 * t / (1 + (t * t).sum(1, keepdim=True))) + h * e


@case(H=(4096, 768, 5), W=(2048, 768, 19), omega=1.2, f=uniform(0.5, 1), numba=True)
def lattice_boltzmann(f, omega):
    ways = (0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)
    here = [f[q].roll((y, x), (0, 1)) for q, (x, y) in enumerate(ways)]
    rho, g = sum(here), []
    ux, uy = (sum(way[k] * here[q] for q, way in enumerate(ways) if way[k]) / rho for k in (0, 1))
    still = 1 - 1.5 * (ux * ux + uy * uy)
    for each, (x, y) in zip(here, ways, strict=True):
        along, share = 3 * (x * ux + y * uy), 4 / 9 / 4 ** (x * x + y * y)
        g.append(each + omega * (share * rho * (still + along + along * along / 2) - each))
    return torch.stack(g)


@case(H=(6000, 1500, 7), W=(6000, 1500, 19), omega=1.5, numba=True)
def red_black(u, f, omega, H, W):
    parity = (
        torch.arange(H - 2, device=u.device)[:, None] + torch.arange(W - 2, device=u.device)
    ) % 2
    for colour in range(2):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        change = omega * ((around - f[1:-1, 1:-1]) / 4 - u[1:-1, 1:-1])
        u[1:-1, 1:-1] += change.where(parity == colour, 0)
    return u


@case(H=(16384, 2048, 5), W=(16384, 4096, 37), cells=chance(0.3), numba=True)
def life(cells):
    rows = cells + cells.roll(1, 0) + cells.roll(-1, 0)
    n = rows + rows.roll(1, 1) + rows.roll(-1, 1) - cells
    return ((n == 3) | (n == 2) & (cells == 1)).byte()


@case(N=(2_000_000, 20_000, 19), dt=0.005, steps=(100, 100, 5), compiles=False, numba=True)
def lorenz(first, dt, steps):
    def slope(s):
        x, y, z = s
        return torch.stack((10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z))

    s = first.T.contiguous()
    for _ in range(steps):
        k1 = slope(s)
        k2 = slope(s + dt / 2 * k1)
        k3 = slope(s + dt / 2 * k2)
        s = s + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(s + dt * k3))
    return s.T.contiguous()


@case(
    N=(2_000_000, 100_000, 37),
    S=(64, 64, 9),
    ray=lambda it: functional.normalize(torch.randn(it.shape)),
    centre=normal(4),
    radius=uniform(0.5, 2),
    flips=1e-4,
    numba=True,
)
def cast_rays(ray, centre, radius):
    along = (ray[:, None] * centre).sum(2)
    inside = along * along - (centre * centre).sum(1) + radius**2
    return torch.where((inside > 0) & (along > 0), along - inside.sqrt(), 100).amin(1)


@case(M=(16384, 1000, 19), N=(32768, 10_000, 37), h=0.5, numba=True)
def density(points, sample, h):
    return (-0.5 * ((points[:, None] - sample) / h) ** 2).exp().mean(1) / (
        h * math.sqrt(2 * math.pi)
    )


@case(
    N=(50_000_000, 1_000_000, 37),
    K=(1000, 1000, 9),
    x=uniform(),
    knot=lambda it: torch.linspace(0, 1, it.K) ** 1.5,
    numba=True,
)
def interpolate(x, knot, level, K):
    k = torch.searchsorted(knot, x).clamp_(1, K - 1)
    return level[k - 1].lerp(level[k], (x - knot[k - 1]) / (knot[k] - knot[k - 1]))
