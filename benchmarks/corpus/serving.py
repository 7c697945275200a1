"""The cases of `serving.kl`."""

import torch
from torch.nn import functional

from benchmarks.corpus.cases import below, case, distinct, uniform, wide


@case(B=(16384, 2048, 9), N=(4096, 4096, 37))
def add_rmsnorm(x, residual, w, N):
    return functional.rms_norm(residual.add_(x), (N,), w, 1e-6), residual


@case(B=(8192, 512, 3), D=(11008, 11008, 37))
def silu_and_mul(x, D):
    return functional.silu(x[:, :D]) * x[:, D:]


@case(
    S=(32768, 2048, 5),
    H=(32, 32, 3),
    D=(64, 64, 10),
    P=(8192, 8192, 7),
    position=below("P"),
    cosine=uniform(0.6, 0.8),
    sine=uniform(0.6, 0.8),
)
def rope_cached(q, position, cosine, sine):
    c, n, (a, b) = cosine[position, None], sine[position, None], q.chunk(2, 2)
    return q.copy_(torch.cat((a * c - b * n, b * c + a * n), 2))


@case(S=(32768, 2048, 5), H=(32, 32, 3), D=(64, 64, 19))
def rope_interleaved(x, cosine, sine):
    a, b, c, n = x[..., 0::2], x[..., 1::2], cosine[:, None], sine[:, None]
    return torch.stack((a * c - b * n, b * c + a * n), 3).flatten(2).to(x.dtype)


@case(B=(64, 8, 2), S=(1024, 1024, 5), V=(50257, 8000, 7), D=(1600, 768, 37), token=below("V"))
def embed(token, table, places):
    return functional.embedding(token, table).add_(places)


@case(B=(32768, 2048, 9), N=(4096, 4096, 37), flips=2e-3)
def quantise_rows(x):
    scale = wide(x.abs().amax(1)) / 127
    return (x / scale[:, None]).round_().to(torch.int8), scale


@case(G=(1 << 21, 1 << 17, 9), flips=5e-3)
def quantise_int4(w):
    low, high = wide(w.amin(1)), w.amax(1)
    scale = (high - low) / 15
    code = ((w - low[:, None]) / scale[:, None]).round_().to(torch.uint8)
    return code[:, 0::2] | code[:, 1::2] << 4, scale, low


@case(N=(28672, 2048, 3), G=(64, 32, 2), packed=below(2**31, -(2**31)))
def dequantise_int4(packed, scale, N, G):
    codes = (
        packed[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device) & 15
    )
    return ((codes - 8).view(N, G, 128) * scale[..., None]).flatten(1)


@case(B=(1 << 20, 65536, 9), E=(64, 64, 19))
def route(logits, K):
    best, which = logits.topk(K)
    return best.softmax(1), which


@case(B=(8192, 512, 5), K=4, R=(32768, 2048, 20), D=(4096, 4096, 37), row=distinct("R"))
def combine_experts(h, row, weight):
    return (h[row] * weight[..., None]).sum(1).to(h.dtype)


@case(B=(1 << 22, 1 << 18, 37), K=(8, 8, 3), E=(256, 256, 7), expert=below("E"))
def expert_offsets(expert, E):
    count = torch.bincount(expert.flatten(), minlength=E)
    return count.cumsum(0) - count


@case(
    B=(512, 32, 3),
    V=(128256, 128256, 37),
    S=(2048, 2048, 9),
    history=below("V"),
    repetition=uniform(1, 2),
)
def penalise(logits, history, repetition, frequency):
    ones = torch.ones_like(history, dtype=logits.dtype)
    count, r = torch.zeros_like(logits).scatter_add_(1, history, ones), repetition[:, None]
    damped = torch.where(logits > 0, logits / r, logits * r)
    return torch.where(count > 0, damped, logits) - frequency[:, None] * count


@case(B=(512, 32, 3), V=(128256, 128256, 37), share=uniform(0.01, 0.1), flips=1e-5, slack=5)
def min_p(logits, share):
    least = logits.amax(1, keepdim=True) + share.log()[:, None]
    return logits.masked_fill(logits < least, -torch.inf).softmax(1)


@case(P=(4, 4, 3), S=(8192, 512, 3), H=(32, 32, 2), D=(128, 128, 20))
def merge_attention(part, lse):
    return (part * lse.softmax(0)[..., None]).sum(0).to(part.dtype)


@case(B=(1024, 64, 3), W=(4008, 4008, 3), allowed=below(2**31, -(2**31)))
def mask_tokens(logits, allowed):
    bits = allowed[..., None] >> torch.arange(32, dtype=torch.int32, device=allowed.device) & 1
    return logits.masked_fill_(bits.flatten(1) == 0, -torch.inf)


@case(B=(16, 2, 2), S=(2048, 1024, 3), H=(16, 16, 2), D=(64, 64, 20))
def split_heads(qkv, wq, wk, D):
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    q, k = functional.rms_norm(q, (D,), wq, 1e-6), functional.rms_norm(k, (D,), wk, 1e-6)
    return q.contiguous(), k.contiguous(), v.contiguous()
