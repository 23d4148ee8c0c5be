"""The allocator's peak beside the plan's, for Llama-3 8B's layers on one GPU under a budget that needs offloading.

python benchmarks/offloading.py [--layers 32] [--memory 70GiB]
"""

import argparse
import time

import llamas
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore

import autoshard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=32)
parser.add_argument("--vocabulary", type=int, default=llamas.VOCABULARY)
parser.add_argument("--length", type=int, default=4096)
parser.add_argument("--memory", help="the budget (default: 90%% of the device)")
parser.add_argument("--host-memory")
parser.add_argument("--backend", default="inductor")
given = parser.parse_args()

dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
batch = torch.randint(given.vocabulary, (1, given.length)).cuda()
model = autoshard.auto_parallelize(
    llamas.llama("8B", torch.float32, num_hidden_layers=given.layers, vocab_size=given.vocabulary),
    init_device_mesh("cuda", (1,)),
    (batch,),
    memory_budget=given.memory,
    host_memory_budget=given.host_memory,
    mixed_precision=MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    loss_only=True,
    backend=given.backend,
)
plan, optimizer = model.plan, torch.optim.AdamW(model.parameters(), lr=1e-5)
print("On the host:", ", ".join(f"{kind} {size / 2**30:.2f} GiB" for kind, size in plan.on_host.items() if size))
print(f"Budget {plan.memory_budget / 2**30:.2f} GiB, plan {plan.peak_memory / 2**30:.2f} GiB, {plan.step_time:.2f} s")
for step in range(3):
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    model(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    peak, seconds = torch.cuda.max_memory_allocated(), time.perf_counter() - began
    print(f"Step {step}: peak {peak / 2**30:.2f} GiB ({peak / plan.peak_memory - 1:+.1%} of the plan), {seconds:.2f} s")
dist.destroy_process_group()
