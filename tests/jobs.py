"""A small model and training loop for the tests of initialisation, checkpoints and the wrapper."""

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import autoshard
from autoshard._torch.tensors import strided_shard

ROWS, VOCABULARY = 8, 11


class Net(nn.Module):
    """Has a tie, a vocabulary that needs padding, a fused projection, a scalar, a buffer, and idle parameters."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8)
        self.qkv = nn.Linear(8, 24)
        self.head = nn.Linear(8, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.drop = nn.Dropout(dropout)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.frozen = nn.Parameter(torch.randn(3, 7), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(4))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def project(self, x):
        return x @ self.qkv.weight.T

    def forward(self, tokens):
        self.calls += 1
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, -1)
        logits = self.head(self.drop(torch.tanh(q * k) + v)) * self.scale + self.frozen.mean()
        return nn.functional.cross_entropy(logits, (tokens + 1) % VOCABULARY)


def build(seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options).double()


def batch(step, mesh=None):
    tokens = torch.randint(VOCABULARY, (ROWS,), generator=torch.Generator().manual_seed(step))
    return tokens if mesh is None else tokens.chunk(mesh.size())[mesh.get_rank()]


def layouts(mesh, plain=False):
    """Padded, strided, nested and replicated storage."""
    fused = Shard(0) if plain else strided_shard(0, 3)
    if mesh.ndim == 1:
        rows = {"embed.weight": Shard(0), "qkv.weight": fused, "qkv.bias": Replicate(), "frozen": Shard(1)}
        return {name: (placement,) for name, placement in rows.items()}
    return {
        "embed.weight": (Shard(0), Shard(1) if plain else Shard(0)),
        "qkv.weight": (Replicate(), fused),
        "qkv.bias": (Replicate(), Replicate()),
        "frozen": (Shard(0), Shard(1)),
    }


def wrap(model, mesh, planned=True, **options):
    options.setdefault("constraints", layouts(mesh, options.get("dtensor_params", False)))
    examples = (batch(0, mesh),) if planned else None
    return autoshard.auto_parallelize(model, mesh, examples, backend="eager", **options)


def train(model, optimizer, steps, mesh=None):
    losses = []
    for step in steps:
        loss = model(batch(step, mesh))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_same(model, reference):
    torch.testing.assert_close(model.full_state_dict(), reference.state_dict(), rtol=1e-9, atol=1e-9)


def tiny_llama(**changes):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=33, **sizes | changes))
