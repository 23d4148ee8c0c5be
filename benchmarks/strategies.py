"""The chunked loss beside FSDP2, and predicted beside measured peaks for it, for experts and for split positions.

torchrun --standalone --nproc-per-node 2 benchmarks/strategies.py
"""

import torch
import torch.distributed as dist
import workloads
from measuring import Trainer, allocated_peak, median_times, say, start
from steps import fsdp
from torch.distributed.tensor import Shard

import autoshard


def trainer(make, rows, wrap, same_rows=False):
    torch.manual_seed(0)
    model = make().to(mesh.device_type)
    torch.manual_seed(1 if same_rows else 1 + dist.get_rank())
    batch = model.batch(rows).to(mesh.device_type)
    made = Trainer(wrap(model, batch), batch)
    made()
    return made


def ours(**options):
    return lambda model, batch: autoshard.auto_parallelize(model, mesh, (batch,), **options)


def large_vocabulary():
    return workloads.llama(vocabulary=32000, length=256)


def one_head():
    return workloads.llama(layers=2, hidden=64, mlp=192, vocabulary=256, length=4096)


mesh = start()
sharded = {"param_fraction": 1.1 / mesh.size()}
trainers = {
    "FSDP2": trainer(large_vocabulary, 4, lambda model, batch: fsdp(model, mesh, compiled=False)),
    "FSDP2, compiled": trainer(large_vocabulary, 4, lambda model, batch: fsdp(model, mesh, compiled=True)),
    "loss_only": trainer(large_vocabulary, 4, ours(loss_only=True, **sharded)),
}
for name, seconds in median_times(trainers, rounds=3).items():
    say(f"{name:20}{1e3 * seconds:8.0f} ms{allocated_peak(trainers[name]) / 2**20:8.1f} MiB")
trainers.clear()

say(f"\n{'eager backend':20}{'predicted':>10}{'measured':>10}{'error':>8}")
for name, (make, rows, options) in {
    "chunked loss": (large_vocabulary, 4, {"loss_only": True, **sharded}),
    "experts": (workloads.qwen3_moe, 16, {"constraints": {"*.experts.*": (Shard(0),)}, **sharded}),
    "split positions": (one_head, 1, {"batch_axes": ()}),
}.items():
    measured = trainer(make, rows, ours(backend="eager", **options), same_rows="batch_axes" in options)
    plan, peak = measured.model.plan, allocated_peak(measured)
    strategy = str(plan).partition("Strategy")[2].partition("Step time")[0].split()
    figures = f"{plan.peak_memory / 2**20:10.1f}{peak / 2**20:10.1f}{plan.peak_memory / peak - 1:8.1%}"
    say(f"{name:20}{figures}  {' '.join(strategy)}")
dist.destroy_process_group()
