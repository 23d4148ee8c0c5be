"""QLoRA's step and Muon's beside FSDP2's, in one run.

torchrun --standalone --nproc-per-node 2 benchmarks/tuning.py

Under QLoRA, FSDP2 is timed with and without compiled blocks. The faster is the peer, and its peak is our budget.
"""

import argparse
import copy

import bitsandbytes as bnb
import peft
import torch
import torch.distributed as dist
import workloads
from measuring import Trainer, allocated_peak, median_times, say, start
from torch import nn
from torch.distributed.fsdp import fully_shard

import autoshard


def qlora(device):
    """The codes are stored as float32, without which FSDP2 cannot shard them beside the other weights."""
    torch.manual_seed(0)
    model = workloads.llama(layers=8, hidden=512, mlp=1536, vocabulary=1024)
    for name, layer in list(model.blocks.named_modules()):
        if isinstance(layer, nn.Linear):
            sizes = layer.in_features, layer.out_features
            new = bnb.nn.Linear4bit(*sizes, False, torch.float32, quant_type="nf4", quant_storage=torch.float32)
            new.load_state_dict(layer.state_dict())
            model.blocks.set_submodule(name, new)
    peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules="all-linear"), model.inner.to(device))
    return model


def fsdp2(model, mesh, compiles):
    for block in model.blocks:
        if compiles:
            block.compile()
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def compare_qlora(mesh, rounds):
    device = mesh.device_type
    batch = qlora(device).batch(1).to(device)
    peers = {compiles: Trainer(fsdp2(qlora(device), mesh, compiles), batch) for compiles in (False, True)}
    first = peers[False].model(batch).detach()
    speeds = median_times(peers, 1)
    choice = [min(speeds, key=speeds.get)]
    dist.broadcast_object_list(choice)
    say(f"FSDP2 takes {1e3 * speeds[False]:.0f} ms eagerly and {1e3 * speeds[True]:.0f} ms with compiled blocks")
    peak = allocated_peak(peer := peers[choice[0]])
    model = autoshard.auto_parallelize(qlora(device), mesh, (batch,), param_fraction=0.55, memory_budget=peak)
    torch.testing.assert_close(model(batch).detach(), first)
    ours = Trainer(model, batch)
    times = median_times({"ours": ours, "FSDP2": peer}, rounds)
    say(f"QLoRA step:    {show(times)}; peak {allocated_peak(ours) / 2**20:.1f} MiB, FSDP2 {peak / 2**20:.1f} MiB")


class MuonTrainer:
    def __init__(self, model, batch):
        self.model, self.batch = model, batch
        named = dict(model.named_parameters())
        matrices = [named.pop(name) for name in list(named) if ".layers." in name and named[name].ndim == 2]
        self.optimizers = torch.optim.Muon(matrices), torch.optim.AdamW(named.values(), lr=1e-5)

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def __call__(self):
        self.model.zero_grad()
        self.model(self.batch).backward()
        self.update()


def compare_muon(mesh, rounds):
    torch.manual_seed(0)
    model = workloads.llama(layers=4, hidden=128, mlp=384, vocabulary=1024).to(mesh.device_type)
    batch = model.batch(4).to(mesh.device_type)
    ours = autoshard.auto_parallelize(copy.deepcopy(model), mesh, (batch,), param_fraction=0.55, optimizer="muon")
    trainers = {"ours": MuonTrainer(ours, batch), "FSDP2": MuonTrainer(fsdp2(model, mesh, compiles=True), batch)}
    say(f"Muon step:     {show(median_times(trainers, rounds))}")
    say(f"  update only: {show(median_times({name: item.update for name, item in trainers.items()}, rounds))}")


def show(times):
    ratio = times["FSDP2"] / times["ours"]
    return f"{1e3 * times['ours']:.0f} ms, FSDP2 {1e3 * times['FSDP2']:.0f} ms, {ratio:.2f}x as fast"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    rounds, mesh = parser.parse_args().rounds, start()
    compare_qlora(mesh, rounds)
    compare_muon(mesh, rounds)
    dist.destroy_process_group()
