"""Train a small GPT-2 as a pipeline, with microbatches, and compare its losses with one process's.

    torchrun --standalone --nproc-per-node 2 examples/pipeline.py
    torchrun --standalone --nproc-per-node 4 examples/pipeline.py --stages 2

Ranks beyond the stages' get other rows. It runs on GPUs where there is one for each rank.
"""

import argparse
import copy
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import autoshard

ROWS, LENGTH, TOLERANCE = 16, 64, 1e-3  # the rows are each rank's


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", type=int, default=int(os.environ.get("WORLD_SIZE", 1)), help="ranks in a pipeline")
    parser.add_argument("--microbatches", type=int, default=4)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    return parser.parse_args()


def global_batch(text, step, rows):
    starts = torch.randint(len(text) - LENGTH, (rows, 1), generator=torch.Generator().manual_seed(step))
    return text[starts + torch.arange(LENGTH)]


def main():
    args = parse_arguments()
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    mesh = dist.init_device_mesh(
        device.type, (args.stages, dist.get_world_size() // args.stages), mesh_dim_names=("pp", "dp")
    )
    text = torch.tensor(list(Path(__file__).with_name("lighthouse.txt").read_bytes()), device=device)

    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 128, "n_layer": 4, "n_head": 4}
    alone = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout)).to(device)
    model = autoshard.auto_parallelize(
        copy.deepcopy(alone), mesh, pipeline_axis="pp", microbatches=args.microbatches, backend=args.backend
    )
    optimizers = [torch.optim.AdamW(each.parameters(), lr=1e-3) for each in (model, alone)]

    for step in range(args.steps):
        whole = global_batch(text, step, ROWS * mesh["dp"].size())
        mine = whole.chunk(mesh["dp"].size())[mesh.get_local_rank("dp")]  # the same on all stages
        loss = model.forward_backward(input_ids=mine, labels=mine)
        model.clip_grad_norm_(1.0)

        expected = alone(input_ids=whole, labels=whole).loss
        expected.backward()
        torch.nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            if not step:
                print(model.plan, end="\n\n")
            print(f"step {step}: loss {loss:.4f}, and in one process {expected:.4f}")
        if abs(loss - expected) > TOLERANCE:
            raise SystemExit("The pipeline differs from one process.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
