"""Prices published, hand-tuned configurations on "h100" as they were run, beside the plans that search_meshes finds.

python benchmarks/clusters.py [published] [JOB...]

The Llama figures are from llama3.1/README.md in NVIDIA/dgxc-benchmarking v25.04. Qwen3's is from
examples/model_verification_cards/qwen3-30b-a3b in Megatron-Bridge 067f987. All keep their weights gathered for a step,
take one row in a microbatch and recompute no product. Qwen3's routing was forced to be even, and so is priced in both.
"""

import dataclasses
import functools
import math
import sys
import time
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from llamas import SEQUENCE, Loss, llama
from torch.distributed.fsdp import MixedPrecisionPolicy

import autoshard
from autoshard.api import trace_for_planning
from autoshard.planner.search import PlanSearch
from autoshard.progress import Progress
from autoshard.rules import expert_shares

PRECISION = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def qwen3_30b_a3b():
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, use_cache=False)
    with torch.device("meta"):
        return Loss(transformers.Qwen3MoeForCausalLM(config))


class Megatron(autoshard.CostModel):
    """Prices the two things that the published runs do and autoshard does not.

    Their products add a weight's gradient to the total as they write it. Qwen3's dispatcher, HybridEP, sends a token to
    another node once, and copies it to its 8 experts over NVLink.
    """

    def op_time(self, op):
        is_accumulation = op.target is torch.ops.aten.add.Tensor and op.kind == "pointwise" and not op.flops
        return 0.0 if is_accumulation else super().op_time(op)

    def collective_time(self, collective):
        if collective.kind != "all_to_all" or collective.group_size <= self.node_size:
            return super().collective_time(collective)
        nodes = collective.group_size // self.node_size
        across = dataclasses.replace(collective, bytes=collective.bytes * nodes // 8)
        within = dataclasses.replace(collective, group_size=self.node_size, mesh_shape=(self.node_size,))
        return max(super().collective_time(across), super().collective_time(within))


class Job(NamedTuple):
    build: object
    rows: int
    length: int
    mesh: dict
    stages: int  # on each rank
    published: int  # tokens per second and GPU

    @property
    def gpus(self):
        return math.prod(self.mesh.values())

    def tokens(self, rows):
        return (torch.empty(rows, self.length, dtype=torch.int64, device="meta"),)

    def rate(self, step_time):
        return self.rows * self.length / self.gpus / step_time


llama_70b, llama_405b = (functools.partial(llama, size, torch.float32) for size in ("70B", "405B"))
JOBS = {
    "Qwen3-30B-A3B": Job(qwen3_30b_a3b, 1024, 4096, {"dp": 16}, 1, 13011),
    "70B": Job(llama_70b, 128, SEQUENCE, {"pp": 4, "dp": 2, "cp": 2, "tp": 4}, 5, 1118),
    "405B": Job(llama_405b, 256, SEQUENCE, {"pp": 8, "dp": 4, "cp": 2, "tp": 8}, 8, 207),
}


def as_published(job):
    """The textbook plan on the job's mesh, with its stages and without a zero-bubble schedule."""
    rows, ranks = job.rows // job.mesh["dp"], job.mesh.get("pp", 1)
    options = {"microbatches": rows, "batch_axes": ("dp",), "pipeline_axis": "pp" if ranks > 1 else None}
    options |= {"cost_model": Megatron.preset("h100"), "mixed_precision": PRECISION, "memory_budget": "400GiB"}
    with Progress() as progress:
        planner = trace_for_planning(job.build(), job.mesh, job.tokens(rows), None, options, progress)
    search = PlanSearch(next(planner.graphs.under(planner.options)), planner.options, lambda _: None)
    fitter = search.fitter(tuple(search._baseline("FSDP+TP" if ranks > 1 else "FSDP+EP").choices))
    starts = fitter._balancer.cut(job.stages * ranks, [1] * ranks, [math.inf] * ranks, None) if ranks > 1 else [0]
    return fitter._fit_cut(tuple(starts), planner.options.memory_budget)


def main(words):
    for name in [word for word in words if word in JOBS] or JOBS:
        job = JOBS[name]
        theirs = job.rate(as_published(job).step_time)
        print(f"{name} as published: {theirs:,.0f} tokens/s/GPU, {theirs / job.published:.2f} of {job.published:,}")
        if "published" in words:
            continue
        began, costs = time.perf_counter(), autoshard.CostModel.preset("h100")
        options = {"global_batch": job.rows, "microbatches": "auto", "cost_model": costs, "mixed_precision": PRECISION}
        ranking = autoshard.search_meshes(job.build(), job.gpus, job.tokens(1), **options)
        ours, seconds = job.rate(ranking.best.step_time), time.perf_counter() - began
        print(f"{name} as searched: {ours:,.0f} tokens/s/GPU, {ours / theirs:.2f}x that; {seconds:.0f} s")
        print(ranking, end="\n\n", flush=True)


if __name__ == "__main__":
    with mock.patch.object(expert_shares, "IMBALANCE", 1.0):
        main(sys.argv[1:])
