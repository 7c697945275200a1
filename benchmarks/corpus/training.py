"""The cases of `training.kl`."""

import torch
from torch.nn import functional

from benchmarks.corpus.cases import below, case, offsets, uniform, wide


@case(B=(16384, 2048, 9), N=(4096, 4096, 37), rstd=uniform(0.5, 2))
def layernorm_bwd(dy, x, w, mu, rstd, N):
    statistics = mu[:, None], rstd[:, None]
    return torch.ops.aten.native_layer_norm_backward(dy, x, [N], *statistics, w, w, [True] * 3)


@case(B=(8192, 512, 3), N=(11008, 11008, 37))
def swiglu_bwd(dy, a, b):
    return torch.ops.aten.silu_backward(dy * b, a), dy * functional.silu(a)


@case(B=(8192, 512, 3), N=(14336, 14336, 37))
def geglu(a, b):
    return functional.gelu(a, approximate="tanh") * b


@case(B=(64, 4, 2), C=(10, 10, 3), S=(4096, 4096, 19))
def group_norm(x, w, bias, G):
    return functional.group_norm(x, G, w, bias)


@case(B=(4096, 128, 3), V=(32000, 32000, 37))
def distil(student, teacher):
    lp, lq = wide(teacher).log_softmax(1), wide(student).log_softmax(1)
    p, q = lp.exp(), lq.exp()
    lm = (0.5 * (p + q)).log()
    return 0.5 * (p * (lp - lm) + q * (lq - lm)).sum(1)


@case(N=(1 << 26, 1 << 22, 1500), lr=0.01, t=10, v=uniform(0.01, 1))
def adamw(p, m, v, g, lr, t):
    m.lerp_(g, 0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    divisor = (v / (1 - 0.999**t)).sqrt_().add_(1e-8)
    return p.mul_(1 - lr * 0.01).addcdiv_(m, divisor, value=-lr / (1 - 0.9**t)), m, v


@case(N=(10**8, 10**7, 99), limit=1.0)
def clip_by_norm(g, limit):
    norm = torch.linalg.vector_norm(g)
    return g * (limit / (norm + 1e-6)).clamp(max=1), norm


@case(B=(131072, 8192, 9), N=(1024, 1024, 37), y=uniform())
def softmax_bwd(dy, y):
    return torch._softmax_backward_data(dy, y, 1, y.dtype)


@case(
    V=(1_000_000, 100_000, 19),
    D=(128, 128, 20),
    Z=(2_000_000, 100_000, 40),
    B=(100_000, 5000, 7),
    ids=below("V"),
    start=offsets("Z"),
    compiles=False,
)
def embedding_bag(table, ids, start):
    return functional.embedding_bag(ids, table, start, mode="sum", include_last_offset=True)


@case(B=(131072, 8192, 9), D=(768, 768, 37))
def cosine_similarity(a, b):
    return functional.cosine_similarity(a, b)


@case(B=(32768, 2048, 9), N=(3072, 3072, 37))
def bias_relu_bwd(dy, x, bias):
    dx = torch.where(x + bias > 0, dy, 0)
    return dx, dx.sum(0)


@case(B=(256, 16, 3), C=(512, 512, 5), S=(784, 784, 19), rstd=uniform(0.5, 2))
def batch_norm_bwd(dy, x, w, mu, rstd):
    return torch.ops.aten.native_batch_norm_backward(
        dy, x, w, None, None, mu, rstd, True, 1e-5, [True] * 3
    )


@case(
    B=(16, 2, 2),
    L=(1024, 128, 5),
    D=(2048, 1024, 19),
    N=16,
    dt=uniform(0, 0.5),
    a=uniform(-2, -0.1),
    compiles=False,
)
def selective_scan(u, dt, a, into, outof, B, L):
    h, y = a.new_zeros(B, *a.shape), torch.empty_like(u)
    for t in range(L):
        step = dt[:, t, :, None]
        h = (step * a).exp_().mul_(h).addcmul_(step * u[:, t, :, None], into[:, t, None])
        y[:, t] = (h @ outof[:, t, :, None])[..., 0]
    return y


@case(B=(16, 2, 2), D=(4096, 2048, 3), L=(2048, 2048, 37), K=4)
def causal_conv1d(x, w, bias, D, K, L):
    return functional.silu(functional.conv1d(x, w[:, None], bias, padding=K - 1, groups=D)[..., :L])


@case(B=(128, 8, 2), S=(1024, 1024, 19), scale=0.125)
def causal_softmax(x, scale, S):
    place = torch.arange(S, device=x.device)
    return (x * scale).masked_fill_(place > place[:, None], -torch.inf).softmax(2)


@case(N=(2_000_000, 200_000, 37), D=(50, 50, 5))
def standardise_columns(x):
    c = x - x.mean(0)
    return c / (c * c).mean(0).sqrt()
