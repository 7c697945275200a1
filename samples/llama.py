"""The Llama of `transformers`, with KL's norms, rotary embedding, attention, activation and loss.

There is no backward code here: autograd follows the kernels. This trains a tiny model both ways, on
the GPU if there is one.

    python samples/llama.py
"""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm

from klc.stdlib import nn


def normalise(self: LlamaRMSNorm, x: Tensor) -> Tensor:
    return nn.rmsnorm(x, self.weight, self.variance_epsilon)


def feed_forward(self: LlamaMLP, x: Tensor) -> Tensor:
    return self.down_proj(nn.swiglu(self.gate_proj(x), self.up_proj(x)))


def attend(
    self: LlamaAttention,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or options.get("use_cache"):
        raise ValueError("this attention is for training: it takes no padding mask and no cache")
    q, k, v = (
        project(hidden_states).unflatten(-1, (-1, self.head_dim))
        for project in (self.q_proj, self.k_proj, self.v_proj)
    )
    # Both halves of a table are alike, and it serves every head.
    cosine, sine = (table[..., None, : self.head_dim // 2] for table in position_embeddings)
    q, k = nn.rope(q, cosine, sine), nn.rope(k, cosine, sine)
    y = nn.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=True)
    return self.o_proj(y.transpose(1, 2).flatten(2)), None


FORWARDS = {LlamaRMSNorm: normalise, LlamaMLP: feed_forward, LlamaAttention: attend}


def swap_in_kernels(model: LlamaForCausalLM) -> LlamaForCausalLM:
    for module in model.modules():
        if forward := FORWARDS.get(type(module)):
            module.forward = MethodType(forward, module)
    return model


def loss_with_kernels(model: LlamaForCausalLM, tokens: Tensor) -> Tensor:
    # The last place has no next token. Dropping its loss is cheaper than slicing the logits.
    losses = nn.cross_entropy(model(tokens).logits, tokens.roll(-1, 1))
    return losses[:, :-1].float().mean()


def usual_loss(model: LlamaForCausalLM, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


def tiny_model(device: str) -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = LlamaConfig(
        vocab_size=203,
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        use_cache=False,
    )
    return LlamaForCausalLM(sizes).to(device)


def train(
    model: LlamaForCausalLM, loss_of: Callable[..., Tensor], tokens: Tensor, steps: int = 5
) -> list[float]:
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history


if __name__ == "__main__":
    original = tiny_model("cuda" if torch.cuda.is_available() else "cpu")
    swapped = swap_in_kernels(copy.deepcopy(original))
    text = torch.randint(original.config.vocab_size, (2, 77), device=original.device)
    for name, losses in (
        ("PyTorch", train(original, usual_loss, text)),
        ("KL", train(swapped, loss_with_kernels, text)),
    ):
        print(f"losses with {name}:", *(f"{loss:.5f}" for loss in losses))
