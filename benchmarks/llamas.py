"""Llama-3 models on the meta device, with the loss as their only output."""

import torch
import transformers

SIZES = {
    "tiny": {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "num_attention_heads": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "405B": {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "num_attention_heads": 128},
}
SEQUENCE, VOCABULARY = 8192, 128256


class Loss(torch.nn.Module):
    def __init__(self, llama):
        super().__init__()
        self.llama = llama

    def forward(self, tokens):
        return self.llama(input_ids=tokens, labels=tokens).loss


def llama(size, dtype=torch.bfloat16, **changes):
    fields = {
        "vocab_size": VOCABULARY,
        "num_key_value_heads": 8,
        "max_position_embeddings": SEQUENCE,
        "use_cache": False,
    }
    with torch.device("meta"):
        return Loss(transformers.LlamaForCausalLM(transformers.LlamaConfig(**fields | SIZES[size] | changes)).to(dtype))


def tokens(rows, length=SEQUENCE):
    return (torch.empty(rows, length, dtype=torch.int64, device="meta"),)
