"""The models that the step, memory and prediction benchmarks train. Each returns its loss."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


class Mlp(nn.Module):
    def __init__(self, blocks, width, hidden):
        super().__init__()
        self.width = width
        self.blocks = nn.Sequential(*(Block(width, hidden) for _ in range(blocks)))

    def forward(self, x):
        return self.blocks(x).square().mean()

    def batch(self, rows):
        return torch.randn(rows, self.width)


class Language(nn.Module):
    """A Hugging Face model, and where its blocks are."""

    def __init__(self, architecture, blocks, length, **fields):
        import transformers

        super().__init__()
        kind = getattr(transformers, architecture)
        self.inner, self._blocks, self.length = kind(kind.config_class(use_cache=False, **fields)), blocks, length

    @property
    def blocks(self):
        return self.inner.get_submodule(self._blocks)

    def forward(self, tokens):
        return self.inner(input_ids=tokens, labels=tokens).loss

    def batch(self, rows):
        return torch.randint(self.inner.config.vocab_size, (rows, self.length))


def llama(layers=4, hidden=256, mlp=768, vocabulary=4096, length=128):
    sizes = {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "vocab_size": vocabulary,
        "num_attention_heads": hidden // 64,
    }
    return Language("LlamaForCausalLM", "model.layers", length, num_hidden_layers=layers, **sizes)


def qwen3_moe(layers=4, hidden=256, experts=32, width=256, top=2, vocabulary=1024, length=128):
    sizes = {"hidden_size": hidden, "vocab_size": vocabulary, "num_hidden_layers": layers, "head_dim": 64}
    sizes |= {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 64}
    routing = {"num_experts": experts, "moe_intermediate_size": width, "num_experts_per_tok": top}
    return Language("Qwen3MoeForCausalLM", "model.layers", length, **sizes, **routing)


def gpt2(layers=6, hidden=128, vocabulary=512, length=128):
    sizes = {"n_layer": layers, "n_embd": hidden, "n_head": 4, "n_positions": length, "vocab_size": vocabulary}
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    return Language("GPT2LMHeadModel", "transformer.h", length, **sizes, **quiet)


# The model, and its rows per rank.
WORKLOADS = {
    "deep": (lambda: Mlp(24, 64, 256), 16),
    "wide": (lambda: Mlp(4, 1024, 4096), 16),
    "llama": (llama, 4),
    "experts": (qwen3_moe, 4),
}
