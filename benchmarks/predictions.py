"""Predicted beside measured step time for many different plans, after calibrating on the same ranks.

torchrun --standalone --nproc-per-node 2 benchmarks/predictions.py
"""

import statistics

import torch
import torch.distributed as dist
import workloads
from measuring import Trainer, median_times, say, start
from scipy.stats import spearmanr
from torch.distributed.tensor import Replicate, Shard

import autoshard

MODELS = {
    "deep": (lambda: workloads.Mlp(12, 64, 256), 16),
    "square": (lambda: workloads.Mlp(4, 256, 1024), 256),
    "wide": (lambda: workloads.Mlp(2, 1024, 2048), 16),
    "gpt2": (lambda: workloads.gpt2(layers=3), 4),
    "llama": (lambda: workloads.llama(layers=2, vocabulary=2048), 2),
}
PLANS = {
    "free": {},
    "replicated": {"constraints": {"*": (Replicate(),)}},
    "sharded": {"constraints": {"*": (Shard(0),)}, "reshard_after_forward": True},
    "sharded, no passes": {"constraints": {"*": (Shard(0),)}, "reshard_after_forward": True, "passes": ()},
    "same rows": {"batch_axes": (), "param_fraction": 0.6},
}

mesh = start()
costs = autoshard.calibrate(mesh)
trainers = {}
for name, (make, rows) in MODELS.items():
    for label, options in PLANS.items():
        torch.manual_seed(0)
        model = make().to(mesh.device_type)
        batch = model.batch(rows).to(mesh.device_type)
        model = autoshard.auto_parallelize(model, mesh, (batch,), backend="eager", cost_model=costs, **options)
        if all(model.plan.step_time != other.model.plan.step_time for other in trainers.values()):
            trainers[name, label] = Trainer(model, batch)
rows_of_table = []
for (name, label), seconds in median_times(trainers, rounds=4).items():
    predicted = trainers[name, label].model.plan.step_time
    rows_of_table.append((predicted, seconds))
    say(f"{name:8}{label:20}{1e3 * predicted:8.1f} ms predicted{1e3 * seconds:8.1f} measured")
correlation = spearmanr(*zip(*rows_of_table, strict=True)).statistic
error = statistics.median(abs(predicted / seconds - 1) for predicted, seconds in rows_of_table)
say(f"{len(rows_of_table)} plans: rank correlation {correlation:.3f}, median error {error:.1%}")
dist.destroy_process_group()
