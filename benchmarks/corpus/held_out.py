"""The cases of `held_out.kl`."""

import torch
from torch.nn import functional

from benchmarks.corpus.cases import below, case, chance, dominant, offsets, uniform, wide


@case(B=(4096, 256, 3), V=(32000, 32000, 37), p=uniform())
def kl_divergence(log_q, p):
    return functional.kl_div(wide(log_q), wide(p), reduction="none").sum(1)


@case(B=(1_000_000, 50_000, 9), C=(80, 80, 7), label=below("C"))
def focal_loss(logits, label, alpha, C):
    is_label = label[:, None] == torch.arange(C, device=label.device)
    z = torch.where(is_label, -logits, logits)
    return (
        torch.where(is_label, alpha, 1 - alpha) * z.sigmoid() ** 2 * functional.softplus(z)
    ).sum()


@case(S=(256, 256, 5), B=(65536, 8192, 37), done=chance(0.02), compiles=False, numba=True)
def advantages(reward, value, done, gamma, decay, S):
    keep = gamma * (~done).to(reward.dtype)
    y = reward + keep * value[1:] - value[:-1]
    for t in reversed(range(S - 1)):
        y[t].addcmul_(keep[t], y[t + 1], value=decay)
    return y


@case(M=(8192, 1024, 7), N=(8192, 1024, 19), D=(64, 64, 5), numba=True)
def manhattan_distances(a, b):
    return torch.cdist(a, b, p=1)


@case(
    S=(65536, 4096, 9),
    H=(8, 8, 2),
    D=(128, 128, 20),
    P=16,
    NB=(4608, 288, 2),
    slot=lambda it: torch.randperm(it.NB * it.P)[: it.S],
)
def write_cache(k, slot, pages, P):
    pages[slot // P, :, slot % P] = k
    return pages


@case(N=(28672, 4096, 9), K=(8192, 4096, 37), w=below(128, -128))
def matvec_int8(w, scale, x):
    return ((w * x).sum(1) * scale).to(x.dtype)


@case(B=(256, 32, 3), V=(128256, 128256, 37), temperature=uniform(0.5, 1), noise=uniform(0.01, 5))
def sample_gumbel(logits, temperature, noise):
    return (logits / temperature[:, None] - noise.log()).argmax(1)


@case(B=(2048, 256, 3), V=(32000, 32000, 37), p=uniform(), u=uniform(), flips=0.03)
def sample_inverse(p, u):
    running = p.cumsum(1)
    return torch.searchsorted(running, u[:, None] * running[:, -1:])[:, 0]


def _flow(it):
    turn = torch.tensor([[0.9, 0.2, 0], [-0.2, 0.9, 0]]).expand(it.B, 2, 3)
    return functional.affine_grid(turn, (it.B, 1, it.P, it.Q), True) + 0.01 * torch.randn(it.shape)


@case(
    B=(32, 2, 2),
    C=(32, 16, 3),
    H=(256, 256, 5),
    W=(256, 256, 7),
    P=(256, 256, 3),
    Q=(256, 256, 19),
    grid=_flow,
)
def grid_sample(x, grid):
    return functional.grid_sample(x, grid, align_corners=True)


@case(B=(64, 4, 2), C=(64, 64, 2), H=(56, 56, 3), W=(56, 56, 19))
def im2col(x):
    return functional.unfold(x, 3, padding=1)


@case(B=(256, 16, 2), H=(8, 8, 2), W=(8, 8, 1), C=(96, 96, 19))
def shifted_windows(x, B, H, W, P, C):
    shifted = x.roll((-(P // 2), -(P // 2)), (1, 2))
    return shifted.view(B, H, P, W, P, C).transpose(2, 3).contiguous()


@case(H=(8640, 2160, 3), W=(7680, 3840, 37), img=below(256), numba=True)
def to_grey(img):
    r, g, b = img.int().unbind(2)
    return (77 * r + 150 * g + 29 * b + 128 >> 8).byte()


@case(H=(8188, 2044, 5), W=(8188, 2044, 37), img=uniform(), numba=True)
def harris(img, H, W):
    gx, gy = img[1:-1, 2:] - img[1:-1, :-2], img[2:, 1:-1] - img[:-2, 1:-1]
    xx, yy, xy = (
        sum(each[u : u + H, v : v + W] for u in range(3) for v in range(3))
        for each in (gx * gx, gy * gy, gx * gy)
    )
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


@case(H=(2160, 480, 3), W=(3840, 640, 19), left=below(256), right=below(256), numba=True)
def disparity(left, right, D, H, W):
    gaps = (left.short() - right.short().unfold(1, W + 4, 1).transpose(0, 1)).abs()
    across = sum(gaps[..., v : v + W] for v in range(5))
    return sum(across[:, u : u + H] for u in range(5)).argmin(0).byte()


@case(N=(20000, 2000, 19), D=(1200, 300, 7))
def correlation(x):
    c = x - x.mean(0)
    z = c / (c * c).sum(0).sqrt()
    return z.T @ z


@case(B=(8192, 512, 3), N=(96, 96, 11), lower=dominant, compiles=False, numba=True)
def trisolv(lower, b):
    return torch.linalg.solve_triangular(lower, b[..., None], upper=False)[..., 0]


@case(
    N=(20_000_000, 1_000_000, 37),
    G=(1024, 256, 5),
    pos=lambda it: it.G * torch.rand(it.shape),
    numba=True,
)
def deposit(pos, charge, G):
    (i, j), (fi, fj), rho = pos.long().T, pos.frac().T, pos.new_zeros(G * G)
    for u, wi in enumerate((1 - fi, fi)):
        for v, wj in enumerate((1 - fj, fj)):
            rho.index_add_(0, (i + u) % G * G + (j + v) % G, charge * wi * wj)
    return rho.view(G, G)


@case(
    N=(500_000, 10_000, 3),
    spot=uniform(80, 120),
    strike=uniform(80, 120),
    up=1.03125,
    p=0.5,
    discount=0.999,
    compiles=False,
    numba=True,
)
def binomial_put(spot, strike, up, p, discount, S):
    stock = (
        spot * up ** (2 * torch.arange(S + 1, dtype=spot.dtype, device=spot.device) - S)[:, None]
    )
    value = (strike - stock).clamp(min=0)
    for _ in range(S):
        stock = stock[:-1] * up
        value = torch.maximum(discount * value[:-1].lerp(value[1:], p), strike - stock)
    return value[0]


@case(C=(64, 8, 2), N=(480_000, 120_000, 37), K=(63, 63, 5), numba=True)
def fir(x, taps):
    return functional.conv1d(x[:, None], taps[None, None])[:, 0]


@case(
    N=(500_000, 30_000, 9),
    E=(8_000_000, 480_000, 40),
    H=(8, 8, 3),
    start=offsets("E"),
    compiles=False,
    numba=True,
)
def edge_softmax(start, score, E):
    def spread(x, how):
        each = torch.segment_reduce(x, how, offsets=start, unsafe=True)
        return each.repeat_interleave(start.diff(), 0, output_size=E)

    e = (score - spread(score, "max")).exp_()
    return e / spread(e, "sum")


@case(H=(100, 100, 5), W=(1_000_000, 100_000, 37), cost=below(10), compiles=False, numba=True)
def cheapest_path(cost):
    total = cost[0]
    for row in cost[1:]:
        p = torch.cat((total[:1], total, total[-1:]))
        total = row + p[:-2].minimum(total).minimum(p[2:])
    return total
