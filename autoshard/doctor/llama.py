"""A Llama in plain PyTorch, so that the checks need neither Transformers nor a download."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LlamaSizes(NamedTuple):
    """Holds the sizes of the model, and of one rank's batch."""

    layers: int
    width: int
    hidden: int
    kv_heads: int  # each serves two query heads
    head_width: int
    vocabulary: int
    rows: int
    length: int

    def tokens(self, seed: int) -> Tensor:
        """One token more than `length` in each row, since each position's target is the next."""
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(self.vocabulary, (self.rows, self.length + 1), generator=generator)


class RMSNorm(nn.Module):
    """Computes the RMS norm, in at least float32."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = _widen(x)
        return self.weight * (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype)


class LlamaBlock(nn.Module):
    """Applies causal attention with rotary positions and grouped queries, then a gated MLP."""

    def __init__(self, sizes: LlamaSizes) -> None:
        super().__init__()
        self.head_width = sizes.head_width
        width, hidden, kv = sizes.width, sizes.hidden, sizes.kv_heads * sizes.head_width
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.q, self.k, self.v = (nn.Linear(width, size, bias=False) for size in (2 * kv, kv, kv))
        self.out = nn.Linear(2 * kv, width, bias=False)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """This model is a small Llama whose forward returns its loss."""

    cos: Tensor
    sin: Tensor

    def __init__(self, sizes: LlamaSizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.blocks = nn.ModuleList(LlamaBlock(sizes) for _ in range(sizes.layers))
        self.norm, self.head = RMSNorm(sizes.width), nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        frequencies = 10000.0 ** -(torch.arange(0, sizes.head_width, 2) / sizes.head_width)
        angles = torch.arange(sizes.length).unsqueeze(1) * frequencies.repeat(2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        cos, sin = self.cos.to(x.dtype), self.sin.to(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.loss(x, tokens[:, 1:])

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(_widen(self.head(self.norm(x))).flatten(0, 1), targets.flatten())


def build(sizes: LlamaSizes) -> Llama:
    """On the CPU, with the same weights every time."""
    torch.manual_seed(0)
    return Llama(sizes)


def _widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin
