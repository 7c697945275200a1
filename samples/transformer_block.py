"""A transformer block in PyTorch, with its norm, softmax and activation swapped for KL's.

It runs on the GPU if there is one, both eagerly and from a CUDA graph. Autograd follows KL's
kernels as it does PyTorch's own, so the block can be trained too.

    python samples/transformer_block.py
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from klc.stdlib import nn

EPS = 1e-6


class Operations(NamedTuple):
    rmsnorm: Callable[..., torch.Tensor]
    softmax: Callable[..., torch.Tensor]
    swiglu: Callable[..., torch.Tensor]


PYTORCH = Operations(
    rmsnorm=lambda x, weight, eps: functional.rms_norm(x, weight.shape, weight, eps),
    softmax=lambda x: functional.softmax(x, dim=-1),
    swiglu=lambda a, gate: functional.silu(a) * gate,
)
KL = Operations(nn.rmsnorm, nn.softmax, nn.swiglu)


class Block(torch.nn.Module):
    def __init__(self, width: int = 256, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = torch.nn.Parameter(torch.rand(width) + 0.5)
        self.feed_norm = torch.nn.Parameter(torch.rand(width) + 0.5)
        self.qkv = torch.nn.Linear(width, 3 * width)
        self.mix = torch.nn.Linear(width, width)
        self.up = torch.nn.Linear(width, 4 * width)
        self.down = torch.nn.Linear(2 * width, width)

    def forward(self, x: torch.Tensor, ops: Operations) -> torch.Tensor:
        qkv = self.qkv(ops.rmsnorm(x, self.attention_norm, EPS))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = ops.softmax(q @ k.mT * q.shape[-1] ** -0.5)
        x = x + self.mix((weights @ v).transpose(1, 2).flatten(2))
        # The two halves are strided views, which KL reads where they lie.
        a, gate = self.up(ops.rmsnorm(x, self.feed_norm, EPS)).chunk(2, dim=-1)
        return x + self.down(ops.swiglu(a, gate))


def from_graph(block: Block, x: torch.Tensor) -> torch.Tensor:
    """Captures the block on other data, and replays it on `x`."""
    placeholder, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    block(placeholder, KL)
    with torch.cuda.graph(graph):
        y = block(placeholder, KL)
    placeholder.copy_(x)
    graph.replay()
    return y.clone()


@torch.no_grad()
def outputs(device: str) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    block = Block().to(device, torch.bfloat16)
    x = torch.randn(2, 50, 256).to(device, torch.bfloat16)
    results = {"PyTorch": block(x, PYTORCH), "KL": block(x, KL)}
    if device == "cuda":
        results["KL in a CUDA graph"] = from_graph(block, x)
    return results


def losses(device: str, ops: Operations, steps: int = 3) -> list[float]:
    """Trains the block to leave its input alone."""
    torch.manual_seed(0)
    block, x = Block().to(device), torch.randn(2, 50, 256).to(device)
    optimizer, history = torch.optim.SGD(block.parameters(), lr=5), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = functional.mse_loss(block(x, ops), x)
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = outputs(device)
    reference = results.pop("PyTorch").float()
    for name, y in results.items():
        difference = (y.float() - reference).abs().max() / reference.abs().max()
        print(f"{name} differs from PyTorch by at most {difference:.2%} of the largest output")
    for name, ops in {"PyTorch": PYTORCH, "KL": KL}.items():
        print(f"losses with {name}:", *(f"{loss:.6f}" for loss in losses(device, ops)))
