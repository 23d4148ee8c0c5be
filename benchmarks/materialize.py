"""Peak resident memory of each rank while a Llama of about 4 GB is materialised from meta.

torchrun --nproc-per-node 4 benchmarks/materialize.py
"""

import argparse
import resource
import sys
import time

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import autoshard

TARGET = 0.45


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=18)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    config = LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=args.layers, vocab_size=16000)
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    size = sum(parameter.nbytes for parameter in model.parameters())
    tokens = torch.zeros(1, 16, dtype=torch.int64)
    before, start = peak_bytes(), time.perf_counter()
    model = autoshard.auto_parallelize(
        model,
        dist.init_device_mesh("cpu", (ranks,)),
        example_kwargs={"input_ids": tokens, "labels": tokens},
        param_fraction=1.01 / ranks,
        memory_budget=4 * size,  # nothing is trained here, so the optimizer's state need not fit this machine
        backend="eager",
    )
    seconds, shards = time.perf_counter() - start, sum(p.to_local().nbytes for p in model.parameters())
    rows = [None] * ranks
    dist.all_gather_object(rows, (before, shards, peak_bytes()))
    if dist.get_rank() == 0:
        print(f"A model of {size / 1e9:.2f} GB on {ranks} ranks, planned and materialised in {seconds:.0f} s")
        for rank, (before, shards, peak) in enumerate(rows):
            print(
                f"rank {rank}: {before / 1e9:.2f} GB before, shards {shards / 1e9:.2f} GB, "
                f"peak {peak / 1e9:.2f} GB, {peak / size:.1%} of the model (target: under {TARGET:.0%})"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
