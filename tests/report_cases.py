"""Small models for the tests of reports and of the command line."""

import dataclasses
import functools
import itertools

import torch
from torch import nn
from torch.distributed.tensor import Shard

import autoshard
from autoshard.plan.pipeline import schedule_name
from autoshard.report.step import optimizer_start, schedule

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


class Tokens(nn.Module):
    """A language model whose head is tied to its embedding."""

    def __init__(self, width=1024, depth=4):
        super().__init__()
        self.embed = nn.Embedding(512, width)
        self.layers = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, 512, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        logits = self.head(self.layers(self.embed(ids)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def plan_tokens(mesh, hardware="h100", **options):
    with torch.device("meta"):
        model, ids = Tokens(), torch.empty(8, 1024, dtype=torch.int64)
    return autoshard.make_plan(model, mesh, ids, cost_model=autoshard.CostModel.preset(hardware), **options)


@functools.cache
def pipeline_plan():
    return plan_tokens({"pp": 2, "dp": 2}, pipeline_axis="pp", microbatches=4, constraints={"*": (Shard(0),)})


@functools.cache
def microbatch_plan():
    return plan_tokens({"dp": 2}, microbatches=4, constraints={"*": (Shard(0),)})


def long_pipeline(ranks=16, each=8, microbatches=256, uneven=0.0):
    """A small plan with the stages of a large one. Each stage is slower than the one before by the share `uneven`."""
    plan = pipeline_plan()
    stages = [
        plan.stages[0]._replace(
            rank=number % ranks, first=f"layers.{number}", last=f"layers.{number}", blocks=1,
            compute=(0.01 * (1 + uneven * number), 0.02), transfer=(0.001, 0.001), opening=0.1, closing=0.2,
        )
        for number in range(ranks * each)
    ]  # fmt: skip
    plan = dataclasses.replace(
        plan,
        mesh_shape=(ranks, 2),
        stages=stages,
        microbatches=microbatches,
        schedule=schedule_name(ranks, len(stages)),
    )
    return dataclasses.replace(plan, step_time=optimizer_start(schedule(plan)) + 0.05)
