"""Train a small transformer with sharded parameters, and show its losses beside one process's.

torchrun --standalone --nproc-per-node 2 examples/demo.py

It runs on GPUs where there are some. Ranks that share one use gloo.
"""

import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import autoshard

TEXT = b"Write the model for one device, and let the planner choose where each tensor lives. "
WIDTH, HEADS, LAYERS, LENGTH = 64, 4, 2, 32
ROWS_PER_RANK, STEPS = 8, 30


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    """Predicts the next byte. Nothing in it knows about ranks."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Parameter(0.1 * torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, tokens, targets):
        logits = self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions)))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train_step(model, optimizer, rows):
    loss = model(rows[:, :-1], rows[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def start():
    """Joins the other ranks, and returns this one's device."""
    gpus = torch.cuda.device_count()
    if not gpus:
        dist.init_process_group("gloo")
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus))
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return device


def main():
    device = start()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,), mesh_dim_names=("dp",))

    def say(text):
        if rank == 0:
            print(text, flush=True)

    torch.manual_seed(0)
    windows = torch.tensor(list(2 * TEXT)).unfold(0, LENGTH + 1, 1)
    batches = windows[torch.randint(len(TEXT), (STEPS, ranks, ROWS_PER_RANK))]
    model = Transformer()
    single = copy.deepcopy(model)  # stays on the CPU

    example = batches[0, rank].to(device)
    model = autoshard.auto_parallelize(model, mesh, (example[:, :-1], example[:, 1:]), param_fraction=1.1 / ranks)
    say(model.plan)
    stored, whole = sum(p.to_local().numel() for p in model.parameters()), sum(p.numel() for p in model.parameters())
    say(f"\nEach of the {ranks} {device.type.upper()} ranks stores {stored:,} of the {whole:,} parameters.")
    say("The first step compiles.\n")

    optimizer, single_optimizer = (torch.optim.AdamW(m.parameters(), lr=3e-3) for m in (model, single))
    say(f"step  {f'{ranks} ranks':>11}  one process")
    differences = []
    for step, batch in enumerate(batches, 1):
        loss = train_step(model, optimizer, batch[rank].to(device))
        expected = train_step(single, single_optimizer, batch.flatten(0, 1))
        differences.append(abs(loss - expected))
        if step == 1 or step % 5 == 0:
            say(f"{step:4}  {loss:11.5f}  {expected:11.5f}")
    worst = torch.tensor(differences).max().item()  # unlike Python's max, this keeps a NaN
    say(f"\nThe largest difference in {STEPS} steps is {worst:.1e}.")
    dist.destroy_process_group()
    if not worst < 1e-3:
        raise SystemExit("The losses should have matched.")


if __name__ == "__main__":
    main()
