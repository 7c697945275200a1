"""One training step of `samples/llama.py`, in the shape of Llama 3.2 1B, with random weights."""

from __future__ import annotations

import runpy
import statistics
import timeit
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.results import KL, Measurement, failure_of

SAMPLE = Path(__file__).parents[2] / "samples" / "llama.py"
STEPS = 7
TOLERANCE = 0.05
"""Of the norm of the gradients' difference from eager's, over their own. Both round to `bf16`."""


def step(side: str, shape: tuple[int, int], shrink: int) -> tuple[Measurement, Measurement]:
    """Its time and its peak memory, on the GPU. `shape` is the sequences and their length."""
    sample, model = runpy.run_path(str(SAMPLE)), _model(shrink)
    tokens = torch.randint(model.config.vocab_size, shape, device="cuda")
    expected = _gradients(model, sample["usual_loss"], tokens)
    outside = _outside_pytorch()
    if side == KL:
        sample["swap_in_kernels"](model)
    loss_of = sample["loss_with_kernels" if side == KL else "usual_loss"]
    if side == "compile":
        # The layers share their code, so this compiles far sooner than the whole model would.
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    error = float((_gradients(model, loss_of, tokens) - expected).norm() / expected.norm())
    failure = failure_of(error, TOLERANCE)
    del expected
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def train() -> int:
        loss_of(model, tokens).backward()
        # Scratch stays with its pool until the next synchronisation.
        scratch = _outside_pytorch() - outside
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return scratch

    train()
    torch.cuda.reset_peak_memory_stats()
    peak = train() + torch.cuda.max_memory_allocated()
    seconds = statistics.median(timeit.repeat(train, number=1, repeat=STEPS))
    return Measurement(seconds, error, failure=failure), Measurement(peak)


def _model(shrink: int) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=max(16 // shrink, 1),
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        return LlamaForCausalLM(sizes).bfloat16()


def _gradients(model: LlamaForCausalLM, loss_of: Any, tokens: torch.Tensor) -> torch.Tensor:
    found = torch.autograd.grad(loss_of(model, tokens), list(model.parameters()))
    return torch.cat([each.flatten() for each in found]).float()


def _outside_pytorch() -> int:
    """Bytes that PyTorch does not count, such as those of KL's scratch."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()
