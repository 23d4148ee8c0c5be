"""Train Transformers' architectures with join_batches=False on two gloo ranks, and compare with DDP.

    python benchmarks/architectures.py [NAME ...] [--count 150] [--log results.jsonl]

They come from its auto mappings, in the order of their names' hashes, until DDP has trained `count` of them. Run again
with the same log, it goes on where it was. It exits with 1 if any gives another value than DDP.
"""

import argparse
import collections
import copy
import datetime
import faulthandler
import gc
import hashlib
import json
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tiny_configs import architectures, batch_makers, tiny_model
from torch.distributed.device_mesh import init_device_mesh
from torch.utils._pytree import tree_map_only

import autoshard

SHAPES = [[(2, 9), (3, 12)], [(3, 11), (2, 10)]]  # rows and length, for each step and rank
OPTIONS = {"join_batches": False, "backend": "eager", "param_fraction": 0.675, "memory_budget": "4GiB"}
NOT_TRAINED = "DDP cannot train it"
PATIENCE = 300


def everywhere(item):
    items = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def first_line(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def train(model, batches):
    """The losses. Adam would hide a gradient that is off by a constant factor."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02), []
    for batch in batches:
        torch.manual_seed(0)
        loss = model(**copy.deepcopy(batch)).loss.mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def workload(name):
    """The model and this rank's batches, if it trains on them in one process without random numbers."""
    model, failure = tiny_model(getattr(transformers, name)), ValueError("its inputs are not known")
    for make in batch_makers(model):
        try:
            torch.manual_seed(1)
            batches = [[make(*shape) for shape in shapes] for shapes in SHAPES]
            if train(copy.deepcopy(model), [batch for step in batches for batch in step]).isfinite().all():
                return model, [step[dist.get_rank()] for step in batches]
        except Exception as error:
            failure = error
    raise failure


def difference(model, batches, mesh):
    """The first way in which this rank departs from DDP, and the plan."""
    start = copy.deepcopy(model.state_dict())
    ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model), find_unused_parameters=True)
    want = train(ddp, batches)
    parallel = autoshard.auto_parallelize(model, mesh, **OPTIONS)
    got, trained = train(parallel, batches), parallel.full_state_dict()
    if not torch.allclose(got, want, rtol=2e-4, atol=2e-5):
        return f"the losses are {got.tolist()}, not {want.tolist()}", parallel.plan
    for key, value in ddp.module.state_dict().items():
        if value.numel() and (error := (trained[key].double() - value.double()).abs().max()):
            moved = (value.double() - start[key].double()).abs().max()
            if not error <= 2e-3 * moved + 1e-6 * max(1, value.abs().max()):
                return f"{key} is off by {error:.1e} after moving {moved:.1e}", parallel.plan
    return "", parallel.plan


def outcome(name, mesh):
    try:
        (model, batches), failure = workload(name), ""
    except Exception as error:
        failure = first_line(error)
    if any(everywhere(failure)):
        return {"result": NOT_TRAINED, "detail": failure}
    try:
        detail, plan = difference(copy.deepcopy(model), batches, mesh)
        if widened := any(everywhere(detail)):  # BatchNorm over a few rows can blow rounding errors up
            wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, batches)
            detail, plan = difference(model.double(), wide, mesh)
        found = {"result": "differs" if detail else "matches", "detail": detail, "inputs": list(batches[0])}
        found["float64"] = widened
        found |= {"eager": [f"{p.module or 'forward'}: {p.reason}" for p in plan.eager], "share": plan.eager_share}
    except Exception as error:
        found = {"result": "refused" if isinstance(error, autoshard.AutoshardError) else "fails"}
        found |= {"detail": first_line(error), "traceback": traceback.format_exc()}
    return next((theirs for theirs in everywhere(found) if theirs["result"] != "matches"), found)


def read(log):
    """The latest line for each name counts."""
    return {row["name"]: row for row in map(json.loads, log.read_text().splitlines())} if log.exists() else {}


def run(rank, store, names, count, log):
    def write(**row):
        if rank == 0:
            with log.open("a") as file:
                print(json.dumps(row), file=file)

    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=PATIENCE), 2, rank)
    mesh = init_device_mesh("cpu", (2,))
    for name in names:
        rows = everywhere(read(log) if rank == 0 else None)[0]
        if sum(row["result"] != NOT_TRAINED for row in rows.values()) >= count:
            break
        if name not in rows:
            write(name=name, result="is stopped", detail=f"it died, or took over {PATIENCE} s")
            faulthandler.dump_traceback_later(PATIENCE, exit=True)
            gc.collect()
            gc.freeze()
            start = time.monotonic()
            write(name=name, **outcome(name, mesh), seconds=round(time.monotonic() - start, 1))
    dist.destroy_process_group()


def report(rows):
    tried = [row for row in rows if row["result"] != NOT_TRAINED]
    counts = collections.Counter(row["result"] for row in tried)
    print(f"DDP trains {len(tried)} of the first {len(rows)}: {dict(counts)}")
    print("Compared in float64:", ", ".join(row["name"] for row in tried if row.get("float64")))
    print(f"{sum(bool(row.get('eager')) for row in tried)} have eager parts.\n")
    print("| Model | Result | Weights that eager code reads | Cause |\n|---|---|---|---|")
    for row in sorted(tried, key=lambda row: row["name"]):
        if row["result"] != "matches" or row["eager"]:
            cause = row["detail"] or "; ".join(row.get("eager", ()))
            print(f"| {row['name']} | {row['result']} | {row.get('share', 0):.0%} | {cause} |")
    return counts["differs"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="classes to run in place of the mappings'")
    parser.add_argument("--count", type=int, default=150)
    parser.add_argument("--log", type=Path)
    args = parser.parse_args()
    names = args.names or sorted(architectures(), key=lambda name: hashlib.sha1(name.encode()).digest())
    with tempfile.TemporaryDirectory() as folder:
        log = args.log or Path(folder, "log")
        for attempt in range(len(names)):
            try:
                torch.multiprocessing.spawn(run, (f"{folder}/store{attempt}", names, args.count, log), 2)
                break
            except torch.multiprocessing.ProcessExitedException:
                pass  # that model is in the log, and the rest get new ranks
        sys.exit(report(list(read(log).values())) > 0)


if __name__ == "__main__":
    main()
