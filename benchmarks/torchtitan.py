"""Predicted throughput beside the figures that torchtitan has published, from one set of constants.

python benchmarks/torchtitan.py
"""

import functools

import torch
from llamas import SEQUENCE, llama, tokens
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

import autoshard

# Their cards: H100s with 96 GB at 2.4 TB/s, limited to 500 W. The limit's effect is one factor on the arithmetic rate,
# which is fitted to the first row. The other rows are not used for fitting.
POWER_LIMIT = 0.67
costs = autoshard.CostModel.preset("h100", device_memory=95 * 2**30, memory_bandwidth=2.4e12)
costs.flops = {dtype: POWER_LIMIT * rate for dtype, rate in costs.flops.items()}


def recompute(module):
    module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)


def every_other_product(block):
    """As torchtitan's selective mode: attention and every other product are saved, and the rest is recomputed."""
    for part in (block.input_layernorm, block.post_attention_layernorm):
        recompute(part)
    return block.self_attn.k_proj, block.self_attn.o_proj, block.mlp.up_proj


ROWS = [
    ("8B", (8,), "FSDP", 2, 6667),
    ("8B", (128,), "FSDP", 2, 6514),
    ("70B", (32, 8), "FSDP+TP", 16, 597),
]
for size, mesh, strategy, rows, published in ROWS:
    model, again = llama(size, torch.float32), 0.0
    for block in model.llama.model.layers:
        if size == "70B":
            recompute(block)
        else:
            weights = sum(linear.weight.numel() for linear in every_other_product(block))
            products = autoshard.costs.Op("mm", 2 * rows * SEQUENCE * weights, 0, torch.bfloat16, "matmul")
            again += costs.op_time(products) / costs.sustained
    plan = autoshard.make_plan(
        model,
        mesh,
        tokens(rows),
        cost_model=costs,
        batch_axes=("dp",),
        reshard_after_forward=True,
        passes=[name for name in autoshard.PASSES if name != "overlap"],  # these runs have no asynchronous TP
        memory_budget="200GiB",  # so that nothing is recomputed beyond what they recompute
        mixed_precision=MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    )
    predicted = rows * SEQUENCE / (mesh[1:] or (1,))[0] / (plan.baselines[strategy].step_time + again)
    print(
        f"{size} {strategy} on {mesh}: {predicted:.0f} tokens/s/GPU predicted, "
        f"{published} published, {predicted / published - 1:+.1%}",
        flush=True,
    )
