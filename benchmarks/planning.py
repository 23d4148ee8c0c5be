"""How long planning takes for Llama-3 on "h100", in multiples of one bare AOTAutograd trace of the 8B model.

python benchmarks/planning.py [speed depth large folding]
"""

import contextlib
import resource
import sys
import time

import torch
import workloads
from llamas import llama, tokens
from torch._export.utils import _compiling_state_context
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors

import autoshard
from autoshard.compile.emit import to_module
from autoshard.lower.lowering import lower
from autoshard.lower.split import backward_for, split
from autoshard.schedule.passes import schedule_backward, schedule_forward

H100 = autoshard.CostModel.preset("h100")


def timed(function, *args, **kwargs):
    began = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - began


def bare_trace(model):
    """Without the loss: on meta, torch traces no backward graph through it."""

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.llama = model.llama

        def forward(self, ids):
            return self.llama(input_ids=ids).logits

    with contextlib.ExitStack() as stack, _compiling_state_context():
        aot_export_joint_with_descriptors(stack, Logits(), tokens(64))


def lower_all(plan):
    """What each rank does with a plan before compiling."""
    planner, decisions, mesh = plan.solver.planner, plan.decisions, plan.mesh_shape
    parts = split(lower(planner.analysis, planner.options, decisions), decisions.recomputed)
    backward = schedule_backward(parts, backward_for(parts, [True], mesh), decisions, mesh)
    for graph, _ in (schedule_forward(parts, decisions, mesh), backward):
        to_module(graph, {}, mesh, str, in_place=False)


def show(name, model, mesh, rows=1, **options):
    plan, seconds = timed(autoshard.make_plan, model, mesh, tokens(rows), cost_model=H100, **options)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    stages = ", ".join(f"{stage} {took:.1f}" for stage, took in plan.timings.items())
    print(
        f"{name} on {mesh}: {seconds:.1f} s ({stages}), gap {plan.optimality_gap:.2%}, {resident:.2f} GiB resident; "
        f"predicts {plan.step_time:.2f} s and {plan.peak_memory / 2**30:.1f} GiB",
        flush=True,
    )
    return plan, seconds


def speed():
    model = llama("8B")
    bare = timed(bare_trace, model)[1]
    print(f"bare trace: {bare:.1f} s")
    for mesh in ((64,), (8, 8), (4, 2, 8)):
        plan, seconds = show("8B", model, mesh)
        print(f"  {seconds / bare:.2f} bare traces; lowering {timed(lower_all, plan)[1] / bare:.2f}")


def depth():
    for layers in (32, 320):
        show(f"{layers} layers", llama("8B", num_hidden_layers=layers), (8, 8))


def large():
    show("70B", llama("70B"), (32, 8))
    show("405B", llama("405B"), (128, 8))


def folding():
    cpu = autoshard.CostModel.preset("cpu")
    for name, model, rows in (
        ("llama", workloads.llama(), 2),
        ("gpt2", workloads.gpt2(), 2),
        ("mlp", workloads.Mlp(6, 512, 2048), 16),
    ):
        for mesh in ((4,), (2, 2)):
            plan = autoshard.make_plan(model, mesh, (model.batch(rows),), cost_model=cpu, param_fraction=0.35)
            print(
                f"{name} on {mesh}: folded/unfolded step time {plan.step_time / plan.replan(fold=False).step_time:.3f}"
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (speed, depth, large, folding)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
