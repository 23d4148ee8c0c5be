"""What search_meshes picks on "h100" for jobs whose tuned throughput is published, and how long it searches.

python benchmarks/clusters.py

The Llama figures are from llama3.1/README.md in NVIDIA/dgxc-benchmarking v25.04. Qwen3's is from
examples/model_verification_cards/qwen3-30b-a3b in Megatron-Bridge 067f987.
"""

import functools
import time

import torch
import transformers
from llamas import SEQUENCE, Loss, llama
from torch.distributed.fsdp import MixedPrecisionPolicy

import autoshard


def qwen3_30b_a3b():
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, use_cache=False)
    with torch.device("meta"):
        return Loss(transformers.Qwen3MoeForCausalLM(config))


llama_70b, llama_405b = (functools.partial(llama, size, torch.float32) for size in ("70B", "405B"))
JOBS = [  # the model, GPUs, rows, tokens a row, published tokens per second and GPU
    ("Qwen3-30B-A3B", qwen3_30b_a3b, 16, 1024, 4096, 13011),
    ("Llama-3 70B", llama_70b, 64, 128, SEQUENCE, 1118),
    ("Llama-3 405B", llama_405b, 512, 256, SEQUENCE, 207),
    ("Llama-3 405B", llama_405b, 8192, 2048, SEQUENCE, None),
]

for name, build, gpus, rows, length, published in JOBS:
    model, began = build(), time.perf_counter()
    ranking = autoshard.search_meshes(
        model,
        gpus,
        (torch.empty(1, length, dtype=torch.int64, device="meta"),),
        global_batch=rows,
        microbatches="auto",
        cost_model=autoshard.CostModel.preset("h100"),
        mixed_precision=MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    )
    rate = rows * length / gpus / ranking.best.step_time
    beside = f", {rate / published:.2f} of the published {published:,}" if published else ""
    print(f"{name} on {gpus}: {rate:,.0f} tokens/s/GPU{beside}; {time.perf_counter() - began:.0f} s", flush=True)
    print(ranking, end="\n\n")
