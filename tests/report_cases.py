"""Small models for the tests of reports and of the command line."""

import functools
import itertools

import torch
from torch import nn
from torch.distributed.tensor import Shard

import autoshard

GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 96, "n_positions": 16}
GPT2 |= {"bos_token_id": 0, "eos_token_id": 0}
MARKUP = [
    "[bold red]x[/]",
    "<img src=x onerror=\"document['title']='run'\">",
    "</script><b id=planted>",
    "\x1b[2J\n$title &amp; 層",
]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Stack(nn.Module):
    def __init__(self, width=4096, depth=3):
        super().__init__()
        self.layers = nn.Sequential(*(Block(width) for _ in range(depth)))

    def forward(self, x):
        return self.layers(x).square().mean()


def stack(batch=8):
    return Stack(), (torch.empty(batch, 4096),)


def plan_stack(mesh=(2, 4), rows=8, **options):
    with torch.device("meta"):
        model, args = stack(rows)
    return autoshard.make_plan(model, mesh, args, cost_model=autoshard.CostModel.preset("h100"), **options)


@functools.cache
def stack_plan():
    return plan_stack()


@functools.cache
def two_axis_plan():
    """The network is so slow that weights cross it while others are gathered within the nodes."""
    with torch.device("meta"):
        model, (rows,) = stack(4096)
    return autoshard.make_plan(
        model.bfloat16(),
        (4, 8),
        rows.bfloat16(),
        batch_axes=("dp",),
        constraints={"*.up.weight": (Shard(0), Shard(0)), "*.down.weight": (Shard(0), Shard(1))},
        cost_model=autoshard.CostModel.preset("h100", inter_node={"bandwidth": 2e9}),
    )


def overlapping(plan):
    """Each pair of collectives that run at the same time, with the middle of that time."""
    pairs = itertools.combinations(plan.collectives, 2)
    spans = [(a, b, max(a.start, b.start), min(a.start + a.time, b.start + b.time)) for a, b in pairs]
    return [(a, b, (start + end) / 2) for a, b, start, end in spans if end - start > 0.005 * plan.step_time]


@functools.cache
def markup_plan():
    model = nn.Sequential()
    for name in MARKUP:
        model.add_module(name, nn.Linear(8, 8))
    return autoshard.make_plan(model, {"<i>": 2}, (torch.empty(4, 8),))
