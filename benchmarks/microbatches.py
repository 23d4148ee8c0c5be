"""Steps of 8 microbatches: sharded beside FSDP2's accumulation, and pipelined beside a model that is split by hand.

torchrun --standalone --nproc-per-node 2 benchmarks/microbatches.py [sharded] [pipeline]

Predicted times are under a cost model that is calibrated first. Peaks are measured by the allocator.
"""

import contextlib
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
import workloads
from measuring import Trainer, allocated_peak, median_times, say, start
from steps import fsdp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh

import autoshard

MICROBATCHES = 8


class Stepper(Trainer):
    """`passes` runs forward and backward over all microbatches."""

    def __init__(self, model, batch, passes):
        super().__init__(model, batch)
        self.passes = passes
        self()

    def __call__(self):
        self.passes(self.model, self.batch)
        self.optimizer.step()
        self.optimizer.zero_grad()


def built(layers, rows, seed):
    torch.manual_seed(0)
    model = workloads.llama(layers=layers).to(mesh.device_type)
    torch.manual_seed(seed)
    return model, model.batch(rows).to(mesh.device_type)


def whole_step(model, batch):
    model.forward_backward(batch)


def by_hand(model, batch, between=contextlib.nullcontext):
    *earlier, last = batch.chunk(MICROBATCHES)
    for part in earlier:
        with between():
            (model(part) / MICROBATCHES).backward()
    (model(last) / MICROBATCHES).backward()


def fsdp_holding(model, batch):
    """Weights stay gathered, and gradients are reduced after the last microbatch."""

    @contextlib.contextmanager
    def holding():
        for hold in (False, True):
            model.set_requires_gradient_sync(hold)
            model.set_reshard_after_backward(hold)
            if not hold:
                yield

    model.set_reshard_after_forward(False)
    by_hand(model, batch, holding)


def report(trainers):
    say(f"{'':38}{'step':>10}{'predicted':>11}{'peak by rank, MiB':>22}{'predicted':>18}")
    for name, seconds in median_times(trainers, rounds=5).items():
        peaks = gathered(allocated_peak(trainers[name]))
        time, memory, plan = "", "", getattr(trainers[name].model, "plan", None)
        if plan is not None and plan.microbatches > 1:
            predicted = [stage.peak_memory for stage in plan.stages[: mesh.size()]] or [plan.peak_memory]
            time, memory = f"{1e3 * plan.step_time:.0f} ms", " ".join(f"{size / 2**20:.1f}" for size in predicted)
        say(f"{name:38}{1e3 * seconds:7.0f} ms{time:>11}{' '.join(f'{p / 2**20:.1f}' for p in peaks):>22}{memory:>18}")
    say()


def sharded():
    def fresh():
        return built(4, MICROBATCHES, 1 + dist.get_rank())

    def peer(compiled, passes):
        model, batch = fresh()
        return Stepper(fsdp(model, mesh, compiled=compiled), batch, passes)

    def ours(passes=whole_step, **options):
        model, batch = fresh()
        options = {"microbatches": MICROBATCHES, "param_fraction": 1.1 / mesh.size(), "cost_model": costs} | options
        return Stepper(autoshard.auto_parallelize(model, mesh, **options), batch, passes)

    trainers = {
        "FSDP2": peer(False, by_hand),
        "FSDP2, compiled": peer(True, by_hand),
        "FSDP2, compiled, holding": peer(True, fsdp_holding),
    }
    lean, roomy = (max(gathered(allocated_peak(trainers[name]))) for name in ("FSDP2", "FSDP2, compiled, holding"))
    trainers["autoshard, in FSDP2's peak"] = ours(memory_budget=lean)
    trainers["autoshard, in its peak when holding"] = ours(memory_budget=roomy)
    trainers["the same, eager"] = ours(memory_budget=roomy, backend="eager")
    trainers["autoshard, by hand under no_sync"] = ours(
        lambda model, batch: by_hand(model, batch, model.no_sync),
        microbatches=1,
        accumulation=True,
        memory_budget=roomy,
        join_batches=False,  # as the frameworks run it
    )
    report(trainers)


def gathered(item):
    items = [None] * mesh.size()
    dist.all_gather_object(items, item)
    return items


class HandStage(nn.Module):
    """Consecutive layers of a Llama, with the embedding on the first rank and the head on the last."""

    def __init__(self, llama, layers, is_first, is_last):
        super().__init__()
        self.embed, self.rotary = llama.model.embed_tokens if is_first else None, llama.model.rotary_emb
        self.layers = nn.ModuleList(llama.model.layers[index] for index in layers)
        self.head = nn.Sequential(llama.model.norm, llama.lm_head) if is_last else None

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        tables = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=tables)
        return x if self.head is None else self.head(x)


def next_token_loss(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), F.pad(tokens[:, 1:], (0, 1), value=-100).flatten())


def split_by_hand(layers, rows, compiled):
    """The head counts as a layer."""
    (model, batch), rank, ranks = built(layers, rows, 1), dist.get_rank(), mesh.size()
    bounds = [min(layers, round((layers + 1) * place / ranks)) for place in range(ranks + 1)]
    module = HandStage(model.inner, range(*bounds[rank : rank + 2]), rank == 0, rank == ranks - 1)
    if compiled:
        for part in filter(None, [*module.layers, module.head]):
            part.compile()
    stage = pipelining.PipelineStage(module, rank, ranks, batch.device)
    schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, torch.compile(next_token_loss, disable=not compiled))

    def passes(module, batch):
        schedule.step(*[batch] * (rank == 0), target=batch if rank == ranks - 1 else None, return_outputs=False)

    return Stepper(module, batch, passes)


def pipeline():
    layers, rows = 4 * mesh.size() - 1, 2 * MICROBATCHES
    stages = DeviceMesh(mesh.device_type, mesh.mesh, mesh_dim_names=("pp",))

    def ours(**options):
        model, batch = built(layers, rows, 1)
        options |= {"pipeline_axis": "pp", "microbatches": MICROBATCHES, "cost_model": costs}
        return Stepper(autoshard.auto_parallelize(model, stages, **options), batch, whole_step)

    trainers = {
        "split by hand": split_by_hand(layers, rows, compiled=False),
        "split by hand, compiled": split_by_hand(layers, rows, compiled=True),
        "autoshard": ours(),
        "autoshard, eager": ours(backend="eager"),
    }
    plan = trainers["autoshard"].model.plan
    say(plan.schedule, [(stage.first, stage.last) for stage in plan.stages])
    report(trainers)


mesh = start()
costs = autoshard.calibrate(mesh)
for run in (sharded, pipeline):
    if run.__name__ in (sys.argv[1:] or [run.__name__]):
        run()
dist.destroy_process_group()
