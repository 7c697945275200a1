"""The cases of `everyday.kl`."""

import torch
from torch.nn import functional

from benchmarks.corpus.cases import below, case, distinct, normal, offsets, uniform, wide


@case(B=(16384, 2048, 9), N=(4096, 4096, 37), rstd=uniform(0.5, 2))
def rmsnorm_bwd(dy, x, w, rstd):
    xhat, g = x * rstd[:, None], wide(dy) * w
    dx = (g - xhat * (g * xhat).mean(1, keepdim=True)) * rstd[:, None]
    return dx.to(x.dtype), (dy * xhat).sum(0).to(x.dtype)


def _targets(it):
    return torch.randint(it.V, it.shape).where(torch.arange(it.B) % 8 != 3, -100)


@case(B=(2048, 64, 9), V=(128256, 128256, 37), target=_targets)
def cross_entropy(logits, target, V):
    counts = target != -100
    logs, share = (
        torch.log_softmax(wide(logits), 1),
        counts.to(wide(logits[0]).dtype) / counts.sum(),
    )
    is_target = torch.arange(V, device=target.device) == target[:, None]
    dlogits = (logs.exp() - is_target.to(logs.dtype)) * share[:, None]
    return functional.nll_loss(logs, target), dlogits.to(logits.dtype)


@case(
    B=(64, 16, 2),
    HK=(8, 8, 2),
    G=4,
    D=(128, 128, 16),
    P=16,
    MB=(128, 32, 3),
    NB=(8192, 512, 7),
    table=distinct("NB"),
    lens=lambda it: 1 + torch.randint(it.MB * it.P, it.shape),
)
def paged_decode(q, kc, vc, table, lens, HK, G):
    k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (kc, vc))
    seen = torch.arange(k.shape[2], device=q.device) < lens[:, None, None, None]
    return functional.scaled_dot_product_attention(q.unflatten(1, (HK, G)), k, v, seen).flatten(
        1, 2
    )


@case(B=(256 * 64, 8 * 64, 3), H=(112, 112, 9), W=(112, 112, 37))
def max_pool2d(x):
    return functional.max_pool2d(x, 3, 2, 1)


@case(B=(128, 8, 3), C=(256, 256, 5), H=(56, 56, 7), W=(56, 56, 9))
def batch_norm(x, w, bias):
    return torch.native_batch_norm(x, w, bias, None, None, True, 0, 1e-5)


@case(B=(16384, 2048, 19), D=(4096, 4096, 37), V=(32000, 4000, 7), ids=below("V"))
def embedding_bwd(dy, ids, V, D):
    terms = wide(dy)
    return terms.new_zeros(V, D).index_add_(0, ids, terms)


@case(B=(64, 2, 2), C=(64, 64, 3), H=(56, 56, 6), W=(56, 56, 19), O=(64, 64, 5), R=3, w=normal(0.1))
def conv2d(x, w, bias):
    return functional.conv2d(x, w, bias, padding=1)


@case(N=(10**8, 10**7, 999), limit=0.0)
def compact(x, limit, N):
    kept = x[x > limit]
    return functional.pad(kept, (0, N - len(kept))), len(kept)


@case(N=(12000, 2000, 37), soft=0.1, mass=uniform(), numba=True)
def nbody(pos, mass, soft):
    d = pos[None] - pos[:, None]
    return (d * (((d * d).sum(2) + soft**2) ** -1.5 * mass)[..., None]).sum(1)


@case(N=(2_000_000, 200_000, 99), K=(32, 32, 5), D=16, flips=1e-4, slack=20, numba=True)
def kmeans(x, centres, K):
    label = ((centres * centres).sum(1) - 2 * x @ centres.T).argmin(1)
    count = x.new_zeros(K).index_add_(0, label, torch.ones_like(x[:, 0]))
    return label, torch.zeros_like(centres).index_add_(0, label, x) / count.clamp(min=1)[:, None]


@case(
    M=(4_000_000, 400_000, 37),
    Z=(32_000_000, 3_200_000, 200),
    N=(200_000, 200_000, 19),
    start=offsets("Z"),
    column=below("N"),
    compiles=False,
    numba=True,
)
def spmv(start, column, value, x, M, N):
    return torch.sparse_csr_tensor(start, column, value, (M, N), check_invariants=False) @ x


# Positions in `f32` are off by a thousandth of a pixel at the far edge.
@case(
    H=(3072, 768, 7),
    W=(3072, 768, 9),
    C=3,
    h=(8192, 2048, 19),
    w=(8192, 2048, 23),
    img=uniform(),
    slack=10,
    numba=True,
)
def resize(img, h, w):
    planes = functional.interpolate(img[None].permute(0, 3, 1, 2), (h, w), mode="bilinear")
    return planes[0].permute(1, 2, 0)


@case(
    B=(6_000_000, 200_000, 37),
    m=lambda it: torch.rand(it.shape) + 4 * torch.eye(4).flip(0),
    compiles=False,
    numba=True,
)
def inv4(m):
    return torch.linalg.inv_ex(m).inverse


@case(
    B=(1_500_000, 100_000, 37), K=(20, 20, 5), a=uniform(), b=uniform(3, 4), c=uniform(), numba=True
)
def tridiag(a, b, c, d, K):
    cs, xs = [c[:, 0] / b[:, 0]], [d[:, 0] / b[:, 0]]
    for k in range(1, K):
        r = 1 / (b[:, k] - a[:, k] * cs[-1])
        cs.append(c[:, k] * r)
        xs.append((d[:, k] - a[:, k] * xs[-1]) * r)
    for k in reversed(range(K - 1)):
        xs[k] = xs[k] - cs[k] * xs[k + 1]
    return torch.stack(xs, 1)


@case(H=(8192, 2048, 13), W=(8192, 2048, 37), w=normal(0.2), numba=True)
def two_filters(x, w):
    taps = w[None, None]
    return functional.conv2d(functional.conv2d(x[None], taps).tanh(), taps)[0]


@case(N=(1 << 25, 1 << 22, 99), steps=(10, 10, 3), numba=True)
def relax(a, b, steps):
    for _ in range(steps):
        b[1:-1] = 0.5 * (a[:-2] + a[2:])
        a, b = b, a
    return a, b


@case(
    S=(32768, 8192, 48),
    B=(2048, 512, 3),
    D=(64, 64, 8),
    q=normal(0.2),
    start=lambda it: 16 * torch.arange(it.B + 1),
)
def packed_attention(q, k, v, B):
    q, k, v = (each.unflatten(0, (B, 1, -1)) for each in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, scale=1).flatten(0, 2)
