"""The training of examples/trainer.py, with empty compiler caches, beside the same on FSDP2.

    python benchmarks/trainer_run.py [--steps 100] [--only FSDP2 autoshard] [the example's options]

It evaluates once, at the end, and saves nothing. Accelerate offers FSDP2 only on GPUs, so it is applied by hand here.
"""

import argparse
import itertools
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CANDIDATES = ("FSDP2", "FSDP2-compiled", "autoshard", "autoshard-sharded")


def fsdp_trainer(arguments, compiled):
    import torch.distributed as dist
    import transformers
    from torch.distributed.fsdp import fully_shard

    model = arguments["model"]
    mesh = dist.init_device_mesh(arguments["args"].device.type, (dist.get_world_size(),))
    for block in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
        if compiled:
            block.compile()
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    trainer = transformers.Trainer(**arguments)
    trainer.accelerator.prepare_model = lambda model, *args, **kwargs: model  # which would add DDP
    return trainer


def measure(candidate, argv):
    import transformers

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            ends.append(time.perf_counter())
            control.should_save = control.should_evaluate = False

    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "trainer.py"))
    args = example["parse_arguments"](argv)
    if candidate.startswith("FSDP2"):
        trainer = fsdp_trainer(example["trainer_arguments"](args), compiled=candidate != "FSDP2")
    else:
        args.param_fraction = None if candidate == "autoshard" else 1.1 / int(os.environ["WORLD_SIZE"])
        trainer = example["make_trainer"](args)
    trainer.add_callback(Clock())
    began = time.perf_counter()
    trainer.train()
    loss = trainer.evaluate()["eval_loss"]
    steady = statistics.median(end - start for start, end in itertools.pairwise(ends[len(ends) // 2 :]))
    if trainer.is_world_process_zero():
        print(f"\n{time.perf_counter() - began} {ends[0] - began} {steady} {loss}")
    trainer.accelerator.end_training()


def launch(candidate, ranks, argv):
    with tempfile.TemporaryDirectory() as cache:
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "AUTOSHARD_CACHE_DIR", "TMPDIR"), cache)
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        command = [*torchrun, __file__, "--measure", candidate, "--out", cache, *argv]
        output = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, text=True, check=True).stdout
    whole, first, steady, loss = map(float, output.split()[-4:])
    print(f"| {candidate} | {whole:.0f} | {first:.0f} | {steady:.2f} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", default="100")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=CANDIDATES, default=CANDIDATES)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments, rest = parser.parse_known_args()
    rest += ["--steps", arguments.steps]
    if arguments.measure:
        measure(arguments.measure, rest)
    else:
        print("| Under | Whole run, s | First step, s | Steady step, s | Evaluation loss |\n|---|---|---|---|---|")
        for name in arguments.only:
            launch(name, arguments.ranks, rest)
