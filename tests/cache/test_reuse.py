"""A later launch reuses plans and compiled code, and sees every edit."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import autoshard
from autoshard.cache import folder
from autoshard.planner.search import PlanSearch
from tests.ranks import launch
from tests.twins import FreeLinks, Net, close, gather, mlp, on_ranks, parallelize, place, train_both

FIXED_BUDGET = {"param_fraction": 0.6, "memory_budget": "1GiB"}  # the default is shared with earlier tests' models
SOURCE = """
import os, pathlib, torch
SCALE = 2.0

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.shift = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8), 0.5

    def forward(self, x):
        outside = float(os.environ.get("OFFSET", 0)) + float(pathlib.Path(__file__).with_suffix(".txt").read_text())
        return self.down(torch.nn.functional.silu(self.up(x) * SCALE + self.shift)) + outside
"""


def counting_searches():
    return mock.patch.object(PlanSearch, "run", autospec=True, side_effect=PlanSearch.run)


def searches(model, cache, mesh=(2,), rows=4, **options):
    with counting_searches() as run:
        plan = autoshard.make_plan(model, mesh, (torch.ones(rows, 8),), cache=cache, **options)
    return run.call_count, plan


def test_a_cached_plan_is_the_same_plan_and_can_be_solved_again(tmp_path):
    (first, solved), (second, cached) = (searches(mlp(), tmp_path, param_fraction=0.6) for _ in range(2))
    assert (first, second) == (1, 0) and "solve" not in cached.timings
    cached.timings = solved.timings
    assert cached == solved and cached.explain("0.weight") == solved.explain("0.weight")
    assert cached.replan(param_fraction=None).peak_memory > 0
    assert searches(mlp(), False, param_fraction=0.6)[0] == 1


def frozen():
    model = mlp()
    model[0].bias.requires_grad_(False)
    return model


CHANGES = {
    "mesh": {"mesh": (4,)},
    "rows": {"rows": 6},
    "budget": {"memory_budget": "1GiB"},
    "optimizer": {"optimizer": "sgd"},
    "passes": {"passes": ()},
    "backend": {"backend": "eager"},
    "meaning": {"join_batches": False},
    "cost model": {"cost_model": autoshard.CostModel.preset("h100", launch_time=1e-3)},
    "shape": {"model": mlp(hidden=32)},
    "frozen": {"model": frozen()},
    "names": {"model": nn.Sequential(mlp())},
}


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_a_plan_depends_on_is_in_its_key(tmp_path, change):
    usual = {"model": mlp(), "cache": tmp_path, "cost_model": autoshard.CostModel.preset("h100")}
    assert [searches(**given)[0] for given in (usual, usual | CHANGES[change], usual)] == [1, 1, 0]


def test_other_software_and_a_cost_model_with_code_of_its_own_always_solve(tmp_path, monkeypatch):
    searches(mlp(), tmp_path)
    monkeypatch.setattr(torch, "__version__", "2.99")
    monkeypatch.setattr(folder, "software_digest", folder.software_digest.__wrapped__)
    assert [searches(mlp(), tmp_path)[0] for _ in range(2)] == [1, 0]
    assert [searches(mlp(), tmp_path, cost_model=FreeLinks())[0] for _ in range(2)] == [1, 1]


@on_ranks(2)
def test_an_edit_to_the_code_or_to_anything_that_it_reads_is_seen(mesh, tmp_path):
    home = tmp_path / str(place(mesh))  # and each rank has a cache of its own, as on two nodes
    home.mkdir()

    def restart(source=SOURCE, text="0", **attributes):
        (home / "edited.py").write_text(source)
        (home / "edited.txt").write_text(text)
        with mock.patch.object(sys, "path", [str(home)]), mock.patch.object(sys, "dont_write_bytecode", True):
            sys.modules.pop("edited", None)
            importlib.invalidate_caches()
            twin = importlib.import_module("edited").Model()
        vars(twin).update(attributes)
        with counting_searches() as run:
            model = parallelize(twin, mesh, cache=home / "cache", **FIXED_BUDGET)
            train_both(mesh, model, twin, torch.randn(4, 8))
        return run.call_count

    solves = int(place(mesh) == 0)
    assert [restart(), restart()] == [solves, 0]
    assert restart(SOURCE.replace("silu", "gelu")) == restart(SOURCE.replace("2.0", "3.0")) == solves
    assert restart(shift=1.5) == restart(text="1") == solves
    with mock.patch.dict(os.environ, OFFSET="2"):
        assert restart() == solves
    with mock.patch.object(torch.nn.functional, "silu", torch.tanh):
        assert restart() == solves
    assert restart() == 0


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * (1 if x.isfinite().all() else 0)


def searches_in_one_launch(mesh, cache):
    counts = []
    for twin, options in ((mlp(), {}), (Branching(mlp(), mlp()), {"join_batches": False})):
        with counting_searches() as run:
            model = parallelize(twin, mesh, cache=cache, param_fraction=0.6, **options)
            for length in (3, 5, 6):
                train_both(mesh, model, twin, torch.randn(4, length, 8))
        counts.append(run.call_count)
    return counts


def test_a_new_process_reuses_the_plans_for_sizes_that_change_and_for_eager_parts(tmp_path):
    first, second = (launch(searches_in_one_launch, (2,), tmp_path) for _ in range(2))
    assert min(first[0]) > 1 and second == [[0, 0], [0, 0]]


@on_ranks(2)
def test_ranks_that_need_the_same_code_compile_it_once(mesh, tmp_path):
    def hits():
        return counters["inductor"]["fxgraph_cache_hit"]

    twin, before = Net(lambda net, x: (x * net.w + 1).tanh(), w=torch.ones(8)), hits()
    model, x = parallelize(twin, mesh, backend="inductor", cache=tmp_path), torch.randn(4, 8)
    with torch.compiler.config.patch(cache_key_tag=f"{tmp_path} {os.getppid()}"):  # new to Inductor's own cache
        close(model(x), twin(x))
    assert sorted(gather(mesh, torch.tensor([hits() - before])).flatten().tolist()) == [0, 1]


LAUNCH = """
import json, sys, torch, autoshard
from torch._dynamo.utils import counters
from torch._inductor import config, cpp_builder
from torch.distributed.device_mesh import init_device_mesh

config.cpp_cache_precompile_headers = False  # they are slow to make
built, build = [], cpp_builder.CppBuilder.build
cpp_builder.CppBuilder.build = lambda builder: built.append(builder.get_target_file_path()) or build(builder)

class Model(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x) * float(sys.argv[1])).tanh()

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
twin, x = Model(8, 8).requires_grad_(False), torch.randn(4, 8)
expected = twin(x)
torch.testing.assert_close(autoshard.auto_parallelize(twin, init_device_mesh("cpu", (1,)))(x), expected)
print(json.dumps([counters["inductor"]["fxgraph_cache_hit"], any(path.endswith(".main.so") for path in built)]))
"""


@pytest.mark.slow
def test_compiled_code_outlives_the_temporary_folder_and_damage_to_either(tmp_path):
    ours, inductors = tmp_path / "ours", tmp_path / "inductors"

    def restart(scale):
        variables = {"AUTOSHARD_CACHE_DIR": str(ours), "TORCHINDUCTOR_CACHE_DIR": str(inductors)}
        command = [sys.executable, "-c", LAUNCH, scale]
        return json.loads(subprocess.check_output(command, env=os.environ | variables).splitlines()[-1])

    def truncate(files):
        assert [os.truncate(file, 100) for file in files]

    assert restart("2") == [0, True]
    shutil.rmtree(inductors)
    assert restart("2") == [1, False]
    truncate(Path(inductors).rglob("*.main.so"))
    assert restart("2") == [1, False]
    assert restart("3") == [0, True]
    shutil.rmtree(inductors)
    truncate(ours.iterdir())
    assert restart("2") == [0, True]
