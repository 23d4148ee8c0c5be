"""Fine-tunes distilgpt2 on a new length in every step, beside one process and beside programs made for one length.

torchrun --standalone --nproc-per-node 2 benchmarks/lengths.py [--steps 200] [--timed 8,61,509]

Exits with 1 if a loss differs from that of one process.
"""

import argparse
import copy
import math
import os
import random
import sys

import torch
import torch.distributed as dist
import transformers
from measuring import median_times, now, say, start

import autoshard

SHORTEST, LONGEST = 8, 512
TOLERANCE = 1e-3  # of a loss


class Trainer:
    """Adam would hide a gradient that is off by a constant factor, and would add the same time to every step."""

    def __init__(self, model):
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters(), lr=1e-4)

    def __call__(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def lengths(steps):
    """Log-uniform, and with both ends."""
    draw = random.Random(0)
    found = [round(SHORTEST * (LONGEST / SHORTEST) ** draw.random()) for _ in range(steps - 2)] + [SHORTEST, LONGEST]
    draw.shuffle(found)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=1, help="on each rank")
    parser.add_argument("--timed", default="8,61,509", help="the lengths that also get a program of their own")
    parser.add_argument("--rounds", type=int, default=3, help="of timing")
    parser.add_argument("--backend", choices=["inductor", "eager"], default="inductor")
    args = parser.parse_args()
    mesh = start()
    transformers.logging.set_verbosity_error()
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
    original = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **quiet)
    original = original.to(mesh.device_type).train()

    def parallel():
        return Trainer(autoshard.auto_parallelize(copy.deepcopy(original), mesh, backend=args.backend, optimizer="sgd"))

    def batch(length):
        return torch.randint(original.config.vocab_size, (args.rows * mesh.size(), length)).to(mesh.device_type)

    def mine(tokens):
        return tokens.chunk(mesh.size())[dist.get_rank()]

    torch.manual_seed(0)
    batches, changing, losses = list(map(batch, lengths(args.steps))), parallel(), []
    engine = changing.model._engine
    for step, tokens in enumerate(batches):
        plans, began = engine.step_builder.plans, now()
        losses.append(changing(mine(tokens)))
        if engine.step_builder.plans > plans:
            planned = engine.latest.step.plan.inputs[0]
            say(f"step {step}, length {tokens.shape[1]}: a plan for {planned}, {now() - began:.1f} s with the step")
    say(
        f"{args.steps} steps on {len({tokens.shape for tokens in batches})} lengths: {engine.builder.traces} traces, "
        f"{engine.step_builder.plans} plans, {engine.step_builder.steps} training programs"
    )
    for length in map(int, filter(None, args.timed.split(","))):
        tokens, fixed = mine(batch(length)), parallel()
        steps = {"changing": lambda t=tokens: changing(t), "fixed": lambda t=tokens, f=fixed: f(t)}
        times = median_times(steps, args.rounds)
        kind = "symbolic" if engine.latest.sizes else "fixed"
        say(
            f"length {length}: {1e3 * times['changing']:.0f} ms in a {kind} program, {1e3 * times['fixed']:.0f} ms in "
            f"one planned for it alone ({times['changing'] / times['fixed'] - 1:+.1%})"
        )
        del fixed, steps
    leads, cores = dist.get_rank() == 0, min(mesh.size(), os.cpu_count())
    dist.barrier()
    dist.destroy_process_group()
    if leads:
        torch.set_num_threads(cores)
        expected = list(map(Trainer(original), batches))
        worst = max(abs(ours - theirs) / theirs for ours, theirs in zip(losses, expected, strict=True))
        print(f"The losses differ from those of one process by at most {worst:.1e} of their size.")
        sys.exit(not (math.isfinite(sum(losses)) and worst < TOLERANCE))


if __name__ == "__main__":
    main()
