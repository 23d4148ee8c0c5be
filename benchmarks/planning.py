"""How long make_plan takes on "h100": for Llama-3 beside an earlier commit, and for models with long loops.

python benchmarks/planning.py [speed large folding loops] [--against COMMIT]
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
CASES = {
    "speed": [("8B", (64,)), ("8B", (8, 8)), ("8B", (4, 2, 8))],
    "large": [("70B", (32, 8)), ("405B", (128, 8))],
}
# Transformers' default configs, with their lengths. Those of the first two are Qwen3.5-35B-A3B and Qwen3-Next-80B-A3B.
LOOPS = {"Qwen3_5MoeText": (4096, 8192, 32768), "Qwen3Next": (8192,), "xLSTM": (8192,), "Mamba": (2048,)}


def looping_model(name):
    import torch
    import transformers
    from llamas import Loss

    config = getattr(transformers, f"{name}Config")(**{"mode": "train"} if name == "xLSTM" else {})
    with torch.device("meta"):
        return Loss(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))


def measure(size, mesh, length=None):
    """In a process of its own, after a tiny plan has imported what planning needs."""
    from llamas import SEQUENCE, llama, tokens

    import autoshard

    costs = autoshard.CostModel.preset("h100")
    autoshard.make_plan(llama("tiny"), (2,), tokens(1), cost_model=costs)
    model, options = (looping_model(size), {"loss_only": True}) if size in LOOPS else (llama(size), {})
    began, cpu = time.perf_counter(), time.process_time()
    plan = autoshard.make_plan(model, mesh, tokens(1, length or SEQUENCE), cost_model=costs, **options)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    stages = ", ".join(f"{stage} {took:.1f}" for stage, took in plan.timings.items())
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    text = (
        f"{seconds:.1f} s ({stages}), {cpu:.1f} s of CPU, {resident:.2f} GiB resident; "
        f"predicts {plan.step_time:.3f} s and {plan.peak_memory / 2**30:.1f} GiB, gap {plan.optimality_gap:.2%}"
    )
    print(json.dumps([seconds, text]))


def launch(tree, *case):
    path = {"PYTHONPATH": os.pathsep.join([str(tree), str(Path(tree, "solver"))]), "OMP_NUM_THREADS": "1"}
    path["AUTOSHARD_CACHE_DIR"] = os.devnull
    command = [sys.executable, __file__, "--measure", json.dumps(case)]
    output = subprocess.run(command, env=os.environ | path, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def compare(cases, commit):
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "x", "-C", earlier], input=archive, check=True)
        for size, mesh in cases:
            (theirs, then), (ours, now) = launch(earlier, size, mesh), launch(ROOT, size, mesh)
            print(f"{size} on {mesh}: {theirs / ours:.1f}x as fast\n  {commit}: {then}\n  now: {now}", flush=True)


def loops():
    for name, lengths in LOOPS.items():
        for length in lengths:
            print(f"{name} on (4, 8) with {length} tokens: {launch(ROOT, name, (4, 8), length)[1]}", flush=True)


def folding():
    import workloads

    import autoshard

    cpu = autoshard.CostModel.preset("cpu")
    models = {"llama": (workloads.llama(), 2), "gpt2": (workloads.gpt2(), 2), "mlp": (workloads.Mlp(6, 512, 2048), 16)}
    for name, (model, rows) in models.items():
        for mesh in ((4,), (2, 2)):
            plan = autoshard.make_plan(model, mesh, (model.batch(rows),), cost_model=cpu, param_fraction=0.35)
            ratio = plan.step_time / plan.replan(fold=False).step_time
            print(f"{name} on {mesh}: folded/unfolded step time {ratio:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*CASES, "folding", "loops"])
    parser.add_argument("--against", default="0d90f7a", help="the commit to compare with")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*json.loads(arguments.measure))
        sys.exit()
    compare([case for part in arguments.parts for case in CASES.get(part, ())], arguments.against)
    if "folding" in arguments.parts:
        folding()
    if "loops" in arguments.parts:
        loops()
