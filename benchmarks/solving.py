"""CPU seconds that the solver takes for all the ILPs of one make_plan, with and without its bounding layers.

python benchmarks/solving.py [FOLDER]

The problems are kept in FOLDER, if one is given, so that a second run need not trace the models.
"""

import contextlib
import math
import pickle
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import transformers
from llamas import Loss, llama, tokens

import autoshard
import autoshard_solver
from autoshard_solver import relax, search

SECONDS = 20  # for one solve


def mixtral():
    with torch.device("meta"):
        return Loss(transformers.MixtralForCausalLM(transformers.MixtralConfig(use_cache=False)).bfloat16())


CASES = {
    "8B on 64": (lambda: llama("8B"), (64,), {}),
    "8B on 8x8": (lambda: llama("8B"), (8, 8), {}),
    "8B on 4x2x8": (lambda: llama("8B"), (4, 2, 8), {}),
    "405B on 128x8": (lambda: llama("405B"), (128, 8), {}),
    "8B on 8x8 in 12 GiB": (lambda: llama("8B"), (8, 8), {"memory_budget": "12GiB"}),
    "8B on 4x2x8 in 12 GiB": (lambda: llama("8B"), (4, 2, 8), {"memory_budget": "12GiB"}),
    "6 layers on 2x2x8, one row, in 1.5 GiB": (
        lambda: llama("8B", num_hidden_layers=6),
        (2, 2, 8),
        {"batch_axes": (), "memory_budget": "1.5GiB"},
    ),
    "Mixtral on 8x8": (mixtral, (8, 8), {}),
    "Mixtral on 4x2x8": (mixtral, (4, 2, 8), {}),
    "8 unfolded layers on 8x8": (lambda: llama("8B", num_hidden_layers=8), (8, 8), {"fold": False}),
}


def whole_ilp(self, core, seeds):
    """In place of the growing cores, everything that the masks allow goes to HiGHS at once."""
    yield core, math.inf


VARIANTS = {
    "all layers": contextlib.nullcontext(),
    "no message passing": mock.patch.object(relax, "DIRECT_PAIRS", math.inf),
    "no growing cores": mock.patch.object(search, "FIRST_WIDTH", 10**9),
    "plain PuLP and HiGHS": mock.patch.object(search._BoundedSearch, "_cores", whole_ilp),
}


def record(build, mesh, options):
    """The problem and the arguments of each solve."""
    calls = []

    def recording(problem, **arguments):
        calls.append(pickle.dumps((problem, arguments)))
        return autoshard_solver.solve(problem, **arguments)

    make_plan = autoshard.make_plan  # imports the planner
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("autoshard.") and getattr(module, "solve", None) is autoshard_solver.solve:
                stack.enter_context(mock.patch.object(module, "solve", recording))
        with contextlib.suppress(autoshard.MemoryBudgetError):
            make_plan(build(), mesh, tokens(1), cost_model=autoshard.CostModel.preset("h100"), **options)
    return list(map(pickle.loads, calls))


def measure(calls):
    began, stopped = time.process_time(), False
    for problem, arguments in calls:
        try:
            stopped |= autoshard_solver.solve(problem, **arguments | {"time_limit": SECONDS}).timed_out
        except autoshard_solver.SolverTimeout:
            stopped = True
        except autoshard_solver.Infeasible:
            continue
    return f"{'over ' if stopped else ''}{time.process_time() - began:.2f}"


def main(folder):
    print(f"| Problems of | Solves | {' | '.join(VARIANTS)} |\n|---|---|{'---|' * len(VARIANTS)}")
    for name, case in CASES.items():
        if not (path := folder / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(record(*case)))
        calls, cells = pickle.loads(path.read_bytes()), []
        for variant in VARIANTS.values():
            with variant:
                cells.append(measure(calls))
        print(f"| {name} | {len(calls)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
