"""The cases of `discrete.kl`."""

import torch
from torch.nn import functional

from benchmarks.corpus.cases import ascending, below, case, offsets, uniform


@case(
    N=(2_000_000, 200_000, 19),
    E=(32_000_000, 3_200_000, 99),
    start=offsets("E"),
    source=below("N"),
    rank=uniform(),
    degree=uniform(1, 30),
    compiles=False,
    numba=True,
)
def pagerank_step(start, source, rank, degree, N):
    return 0.15 / N + 0.85 * torch.segment_reduce(
        (rank / degree)[source], "sum", offsets=start, unsafe=True
    )


@case(
    N=(4_000_000, 400_000, 19),
    E=(40_000_000, 4_000_000, 99),
    source=ascending("N"),
    target=below("N"),
    level=below(3, -3),
    depth=2,
    numba=True,
)
def bfs_step(source, target, level, depth):
    hits = torch.zeros_like(level).index_add_(0, target, (level[source] == depth).int())
    return torch.where((hits > 0) & (level < 0), depth + 1, level)


@case(
    N=(4_000_000, 400_000, 19),
    E=(40_000_000, 4_000_000, 99),
    source=ascending("N"),
    target=below("N"),
    length=uniform(),
    distance=uniform(0, 10),
    numba=True,
)
def relax_edges(source, target, length, distance):
    return distance.scatter_reduce(0, target.long(), distance[source] + length, "amin")


@case(
    N=(500_000, 30_000, 9),
    E=(8_000_000, 480_000, 40),
    D=(64, 64, 19),
    start=offsets("E"),
    source=below("N"),
    compiles=False,
    numba=True,
)
def aggregate(start, source, weight, x):
    return functional.embedding_bag(
        source, x, start, mode="sum", per_sample_weights=weight, include_last_offset=True
    )


@case(
    N=(500_000, 30_000, 9),
    E=(4_000_000, 240_000, 40),
    D=(64, 64, 19),
    source=ascending("N"),
    target=below("N"),
    numba=True,
)
def edge_scores(source, target, x):
    return (x[source] * x[target]).sum(1)


@case(
    B=(200_000, 4000, 19),
    M=(64, 64, 5),
    N=(64, 64, 7),
    a=below(4),
    b=below(4),
    compiles=False,
    numba=True,
)
def edit_distance(a, b, B, M, N):
    ramp = torch.arange(N + 1, dtype=torch.int32, device=a.device)
    row = ramp.expand(B, -1)
    for i in range(M):
        inner = torch.minimum(row[:, 1:] + 1, row[:, :-1] + (a[:, i, None] != b))
        row = (functional.pad(inner, (1, 0), value=i + 1) - ramp).cummin(1).values + ramp
    return row[:, N]


@case(B=(4096, 64, 2), L=(256, 128, 5), S=(32, 32, 7), flips=1e-3, compiles=False, numba=True)
def viterbi(emission, transition, L):
    score, came_from = emission[:, 0], []
    for t in range(1, L):
        best, which = (score[..., None] + transition).max(1)
        score = best + emission[:, t]
        came_from.append(which)
    path = [score.argmax(1, keepdim=True)]
    for which in reversed(came_from):
        path.append(which.gather(1, path[-1]))
    return torch.cat(path[::-1], 1)


@case(
    N=(200, 200, 9),
    C=(4_000_000, 100_000, 37),
    weight=lambda it: torch.randint(1, it.C // 10, it.shape),
    worth=below(1000),
    compiles=False,
    numba=True,
)
def knapsack(weight, worth, C):
    best = worth.new_zeros(C + 1)
    for w, gain in zip(weight.tolist(), worth.tolist(), strict=True):
        torch.maximum(best[w:], best[:-w] + gain, out=best[w:])
    return best
