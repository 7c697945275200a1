"""Checks and times one side's backward pass of one row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch._functorch.config

import klc
from benchmarks.peers import eager
from benchmarks.probes import products
from benchmarks.probes.sides import as_tensor, suite
from benchmarks.probes.timing import median_seconds
from benchmarks.probes.workload import PEER_TOLERANCES, workload
from benchmarks.product_rows import ProductRow
from benchmarks.results import KL, Measurement, failure_of
from benchmarks.rows import SuiteRow


def checked_time(row: SuiteRow, side: str, device: str, budget: float) -> Measurement:
    pair = getattr(suite(), row.kernel), getattr(eager, row.kernel)
    return _measured(*pair, workload(row, device).arguments, row.elem, side, budget)


def of_product(row: ProductRow, side: str, device: str, budget: float) -> Measurement:
    pair = getattr(products.kernels(), row.kernel), products.DEFINITIONS[row.kernel]
    # Unit variance keeps an activation off its flat ends.
    left, *rest = products.inputs_of(row, device)
    return _measured(*pair, (left * row.shape[2] ** -0.5, *rest), row.elem, side, budget)


def _measured(
    kernel: klc.Kernel,
    function: Callable[..., torch.Tensor],
    arguments: Sequence[torch.Tensor],
    elem: str,
    side: str,
    budget: float,
) -> Measurement:
    """PyTorch keeps what its forward pass saved. KL starts from the arguments alone."""
    with torch.no_grad():
        seed = torch.randn_like(function(*arguments))
    if side == KL:
        call = partial(kernel.gradient(), seed, *arguments)
    else:
        torch.compiler.reset()
        # A compiled backward pass that reuses its saved buffers can run only once.
        torch._functorch.config.donated_buffer = False
        timed = torch.compile(function, dynamic=False) if side == "compile" else function
        call = _backward(timed, arguments, seed)
    found = call()
    widened = [each.double() if each.is_floating_point() else each for each in arguments]
    wanted = _backward(function, widened, seed.double())()
    error = max(map(_error, found if isinstance(found, tuple) else (found,), wanted))
    del found, widened, wanted
    failure = failure_of(error, PEER_TOLERANCES[elem])
    return Measurement(median_seconds(call, seed.device.type, budget), error, failure=failure)


def _backward(
    function: Callable[..., torch.Tensor], arguments: Sequence[torch.Tensor], seed: torch.Tensor
) -> Callable[[], tuple[torch.Tensor, ...]]:
    leaves = [each.detach().requires_grad_(each.is_floating_point()) for each in arguments]
    wrt = [each for each in leaves if each.requires_grad]
    return partial(torch.autograd.grad, function(*leaves), wrt, seed, retain_graph=True)


def _error(found: Any, wanted: torch.Tensor) -> float:
    """As a workload measures it."""
    typical = torch.linalg.vector_norm(wanted) / wanted.numel() ** 0.5
    return float(((as_tensor(found) - wanted).abs_() / wanted.abs().add_(typical)).max())
