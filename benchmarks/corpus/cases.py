"""How a set declares a kernel's sizes, data and peer. Shapes and types come from its signature."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

SCALES = "cuda", "cpu", "small"

Maker = Callable[[SimpleNamespace], Tensor]
"""Draws a tensor on the default device, in any type. It sees `shape`, and the sizes and the earlier
arguments by name."""


@dataclass(frozen=True)
class Case:
    peer: Callable[..., Any]
    """Takes any of the arguments and sizes by name. Gives the results, then the `mut` arguments."""
    given: Mapping[str, Any]
    compiles: bool
    numba: bool
    slack: float
    flips: float


def case(
    *, compiles: bool = True, numba: bool = False, slack: float = 1, flips: float = 0, **given: Any
) -> Callable[[Callable[..., Any]], Case]:
    """Declares the kernel that has the name of the function below, which is its peer.

    given       For each dimension, `const` and scalar, one number or one for each of `SCALES`. For
                a tensor, a `Maker`, if it is not to be standard normal. `T` is `bf16` on a GPU, and
                `f32` on a CPU.
    compiles    False if `torch.compile` would unroll a long loop, or has no code of its own.
    numba       Whether the set's module in `with_numba` has a peer too.
    slack       How many times the usual error an ill-conditioned result may have.
    flips       The share of elements that may be wrong, since a rounding decides a comparison.
    """
    return lambda peer: Case(peer, given, compiles, numba, slack, flips)


def uniform(low: float = 0, high: float = 1) -> Maker:
    return lambda it: torch.empty(it.shape).uniform_(low, high)


def normal(deviation: float) -> Maker:
    return lambda it: deviation * torch.randn(it.shape)


def below(limit: int | str, least: int = 0) -> Maker:
    """Integers under a number, or under the size of that name."""
    return lambda it: torch.randint(least, vars(it).get(limit, limit), it.shape)


def ascending(limit: str) -> Maker:
    return lambda it: below(limit)(it).sort().values


def chance(share: float) -> Maker:
    return lambda it: torch.rand(it.shape) < share


def distinct(limit: str) -> Maker:
    """Integers under that size, no two alike."""
    return lambda it: torch.randperm(vars(it)[limit])[: it.shape.numel()].view(it.shape)


def offsets(total: str) -> Maker:
    """The bounds of uneven segments that fill that size."""

    def draw(it: SimpleNamespace) -> Tensor:
        bounds = torch.randint(vars(it)[total] + 1, it.shape).sort().values
        bounds[0], bounds[-1] = 0, vars(it)[total]
        return bounds

    return draw


def boxes(side: int | str) -> Maker:
    """Rows of `x0, y0, x1, y1` within a square."""

    def draw(it: SimpleNamespace) -> Tensor:
        corners = vars(it).get(side, side) * torch.rand(it.shape[0], 2, 2)
        return corners.sort(1).values.flatten(1)

    return draw


def dominant(it: SimpleNamespace) -> Tensor:
    """Symmetric matrices whose diagonals outweigh the rest."""
    x, n = torch.rand(it.shape), it.shape[-1]
    return (x + x.mT) / 2 + n * torch.eye(n)


def edged(img: Tensor, margin: int) -> Tensor:
    return torch.nn.functional.pad(img[None], [margin] * 4, mode="replicate")[0]


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
