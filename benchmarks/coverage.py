"""Train many architectures on gloo ranks under a sharded plan and a random one, and compare with one process.

    python benchmarks/coverage.py [NAME ...] [--mesh 2] [--plans sharded,random1] [--changing] [--microbatches N]

A plan's name may end in "+pipeline", for stages along the first axis.

Prints a Markdown table, and exits with 1 if a model differs or leaves 1% or more of its arithmetic to the fallback.
"""

import argparse
import contextlib
import copy
import datetime
import math
import random
import sys
import tempfile
import warnings

import torch
import torch.distributed as dist
import transformers
from coverage_models import MODELS
from torch.distributed.device_mesh import init_device_mesh

import autoshard
from autoshard.partition.rows import RowsInteractError

STEPS, ROWS_PER_RANK = 2, 2
CHANGES = [(2, 0), (3, 3), (2, 1), (4, 2)]  # per step: the rows of a rank, and how much shorter its other sizes are
STORAGE_SLACK = 1.35  # under the sharded plan, a rank may store this much more than its share
FALLBACK_LIMIT = 0.01
PIPELINE = "+pipeline"
INTERACTS = "refused: rows interact"


def random_costs(seed):
    """Costs that drive the solver to valid plans that nobody would choose."""

    class RandomCosts(autoshard.CostModel):
        def op_time(self, op):
            return 1e-3 * random.Random(f"{seed}{op!r}").random()

        def collective_time(self, collective):
            return 1e-4 * random.Random(f"{seed}{collective!r}").random()

    return RandomCosts.preset("cpu")


def options(plan, ranks):
    if plan.endswith(PIPELINE):
        return options(plan.removesuffix(PIPELINE), ranks) | {"pipeline_axis": 0}
    if plan == "sharded":
        return {"param_fraction": STORAGE_SLACK / ranks}
    return {"cost_model": random_costs(int(plan.removeprefix("random")))}


class WithLoss(torch.nn.Module):
    """For `forward_backward`, which needs the loss from the model."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return loss_for(result_of(self.inner(**batch)))


def result_of(output):
    """The model's loss, or its rows where it computes none."""
    return output if isinstance(output, torch.Tensor) else output.loss


def loss_for(result):
    return result.sin().mean() if result.ndim else result


def my_rows(item, sets):
    if not isinstance(item, torch.Tensor) or not item.ndim:
        return item
    return item.chunk(sets)[dist.get_rank() % sets]


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    if isinstance(getattr(model, "_model", None), WithLoss):
        result = model.forward_backward(**batch)
    else:
        result = result_of(model(**batch))
        loss_for(result).backward()
    optimizer.step()
    return result.detach()


def shortened(batch, sizes, amount):
    """The batch with less on every dimension that has one of these sizes, apart from the rows."""

    def cut(tensor):
        return tensor[:, *(slice(size - amount if size in sizes else size) for size in tensor.shape[1:])].contiguous()

    return {key: cut(item) if isinstance(item, torch.Tensor) and item.ndim else item for key, item in batch.items()}


def changing_batches(model, make_batch, ranks):
    """The rows change, and so does every other size that the model allows, such as a length or an image's sides."""
    batches, free = [(make_batch(rows * ranks), amount) for rows, amount in CHANGES], set()
    tensors = [item for item in batches[0][0].values() if isinstance(item, torch.Tensor)]
    for size in sorted({size for tensor in tensors for size in tensor.shape[1:] if size >= 8}):
        with contextlib.suppress(Exception), torch.no_grad():
            for batch, amount in batches[1:]:
                copy.deepcopy(model)(**shortened(batch, free | {size}, amount))
            free.add(size)
    return [shortened(batch, free, amount) for batch, amount in batches]


def compare(mesh, name, plan, changing, microbatches):
    """The ways in which this rank departs from one process, and the model that it trained."""
    _, make_model, make_batch = MODELS[name]
    torch.manual_seed(0)
    reference, sets = make_model(), mesh.size() // (mesh.size(0) if plan.endswith(PIPELINE) else 1)
    if microbatches > 1 or plan.endswith(PIPELINE):
        reference = WithLoss(reference)
    start = copy.deepcopy(reference.state_dict())
    model = autoshard.auto_parallelize(
        copy.deepcopy(reference), mesh, backend="eager", microbatches=microbatches, **options(plan, mesh.size())
    )
    # Adam would hide a gradient that is off by a constant factor.
    theirs, ours = (torch.optim.SGD(each.parameters(), lr=0.02) for each in (reference, model))
    faults = []
    if changing:
        batches = changing_batches(reference, make_batch, sets)
    else:
        batches = [make_batch(ROWS_PER_RANK * microbatches * sets) for _ in range(STEPS)]
    for step, batch in enumerate(batches):
        want = my_rows(train_step(reference, theirs, batch), sets)
        got = train_step(model, ours, {key: my_rows(item, sets) for key, item in batch.items()})
        if got.shape != want.shape or not torch.allclose(got, want, rtol=2e-4, atol=2e-5):
            faults.append(f"the output differs at step {step}")
    trained = model.full_state_dict()
    for key, want in reference.state_dict().items():
        moved = (want.double() - start[key].double()).abs().max()
        error = (trained[key].double() - want.double()).abs().max()
        if not error <= 2e-3 * moved + 1e-6 * max(1, want.abs().max()):
            faults.append(f"{key} is off by {error:.1e} after moving {moved:.1e}")
    return faults, model


def sweep_row(mesh, name, plans, changing, microbatches):
    """One model's cells of the table, and whether it passes."""
    results, fallbacks, share, traces = [], set(), 0.0, 0
    for label in plans:
        try:
            faults, model = compare(mesh, name, label, changing, microbatches)
            plan, traces = model.plan, max(traces, model._engine.builder.traces)
            left = sum(fallback.flops for fallback in plan.fallbacks)
            share = max(share, left / max(plan.flops, left, 1))
            fallbacks.update(fallback.op for fallback in plan.fallbacks)
        except RowsInteractError as error:
            faults = [f"{INTERACTS} in {str(error).partition(' interact in ')[2].partition(',')[0]}"]
        except Exception as error:  # one model's failure is a result, and the sweep goes on
            faults = [f"{type(error).__name__}: {error}".splitlines()[0][:300]]
        by_rank = [None] * mesh.size()
        dist.all_gather_object(by_rank, faults)
        results.append(next((found[0] for found in by_rank if found), "matches"))
    cells = [name, MODELS[name][0], *results, " ".join([f"{share:.1%}", *sorted(fallbacks)])]
    if changing:
        cells.append(str(traces))
    return cells, all(text.startswith(("matches", INTERACTS)) for text in results) and share < FALLBACK_LIMIT


def run(rank, store, shape, names, plans, changing, microbatches):
    def say(*cells):
        if rank == 0:
            print("| " + " | ".join(cells) + " |", flush=True)

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, math.prod(shape), rank)
    mesh = init_device_mesh("cpu", shape)
    header = ["model", "group", *plans, "fallback"]
    if changing:
        header.append(f"traces for {len(CHANGES)} shapes")
    say(*header)
    say(*["---"] * len(header))
    passed = 0
    for name in names:
        cells, good = sweep_row(mesh, name, plans, changing, microbatches)
        passed += good
        say(*cells)
    if rank == 0:
        print(f"\n{passed} of {len(names)} pass on a mesh of shape {shape}.", flush=True)
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(passed < len(names))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="run the models whose name or group contains one of these")
    parser.add_argument("--mesh", default="2")
    parser.add_argument("--plans", default="sharded,random1")
    parser.add_argument("--changing", action="store_true", help="change the rows, lengths and image sides in each step")
    parser.add_argument("--microbatches", type=int, default=1, help="train with forward_backward in so many")
    args = parser.parse_args()
    names = [name for name in MODELS if any(part in f"{name} {MODELS[name][0]}" for part in args.names or [""])]
    if not names:
        parser.error(f"no model matches {args.names}; the models are {', '.join(MODELS)}")
    shape = tuple(int(size) for size in args.mesh.split(","))
    with tempfile.TemporaryDirectory() as folder:
        try:
            arguments = f"{folder}/store", shape, names, args.plans.split(","), args.changing, args.microbatches
            torch.multiprocessing.spawn(run, arguments, math.prod(shape))
        except torch.multiprocessing.ProcessExitedException:
            sys.exit(1)


if __name__ == "__main__":
    main()
