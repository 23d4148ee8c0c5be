"""Bad input raises the same clear error on every rank, and leaves the model usable."""

import copy
import inspect
import re

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import autoshard
from tests.twins import FreeLinks, Net, close, mlp, on_ranks, parallelize, place, refused, rows, step_both, train_both

BAD_OPTIONS = [
    ({"param_fracton": 0.5}, "Did you mean 'param_fraction'"),
    *[({"param_fraction": bad}, "param_fraction must be") for bad in (0, -1, "half", True, float("nan"))],
    ({"param_fraction": 0.2}, "param_fraction=0.2 cannot be met"),
    ({"param_fraction": 0.5, "constraints": {"0.weight": (Replicate(),)}}, "param_fraction=0.5 conflicts with constr"),
    ({"constraints": {"0.wieght": (Shard(0),)}}, "matches no parameter. Did you mean '0.weight'"),
    ({"constraints": {"0.weight": (Shard(0), Replicate())}}, "length 1"),
    ({"constraints": {"0.weight": Shard(0)}}, "length 1"),
    ({"constraints": {"0.weight": (Partial(),)}}, "made of Shard"),
    ({"constraints": {"0.bias": (Shard(1),)}}, "does not fit 0.bias"),
    ({"constraints": {"0.*": (Shard(0),), "*.weight": (Shard(1),)}}, "conflict on 0.weight"),
    ({"constraints": ["0.weight"]}, "constraints must be"),
    ({"batch_axes": ("data",)}, "unknown axis 'data'"),
    ({"batch_axes": (1,)}, "unknown axis 1"),
    ({"batch_axes": ("dp", 0)}, "distinct"),
    ({"backend": "inductr"}, "backend must be"),
    ({"cost_model": "h100"}, "cost_model must be"),
    ({"memory_budget": "lots"}, "memory_budget must be"),
    ({"memory_budget": 100}, "memory_budget of 100 B cannot be met"),
    ({"mixed_precision": torch.bfloat16}, "mixed_precision must be"),
    ({"mixed_precision": MixedPrecisionPolicy(torch.int8)}, "param_dtype must be"),
    ({"reshard_after_forward": 2}, "reshard_after_forward must be"),
    ({"passes": "bucket"}, "passes must be"),
    ({"passes": ("buckets",)}, "Did you mean 'bucket'"),
    ({"optimizer": "lion"}, "optimizer must be"),
    ({"time_limit": 0}, "time_limit must be"),
    ({"plan": "plan.json"}, "plan must be"),
    *[({name: "yes"}, f"{name} must be") for name in ("dtensor_params", "check_inputs", "fold", "accumulation")],
    ({"example_inputs": {"x": 1}}, "example_inputs must be"),
    ({"example_kwargs": [1]}, "example_kwargs must be"),
    ({"example_inputs": (torch.ones(2, 5),)}, r"float32\[2, 5\]"),
    ({"example_inputs": (torch.ones(0, 8),)}, "no rows"),
    ({"example_inputs": (torch.ones(2, 8).to_sparse(),)}, "Sparse"),
    ({"example_kwargs": {"surprise": 1}}, "surprise"),
]


@on_ranks(2)
def test_every_bad_option_is_named_and_the_model_stays_whole(mesh):
    torch.manual_seed(place(mesh))
    model = mlp()
    before = copy.deepcopy(model.state_dict())
    for options, message in BAD_OPTIONS:
        with refused(message):
            autoshard.auto_parallelize(
                model, mesh, **{"example_inputs": torch.ones(2, 8), "backend": "eager"} | options
            )
        close(model.state_dict(), before, 0)
    assert autoshard.auto_parallelize(model, mesh, backend="eager")(torch.ones(2, 8)).shape == (2, 8)


@on_ranks(2)
def test_an_option_that_one_rank_misspells_is_named_on_all(mesh):
    options = {"param_fracton" if place(mesh) else "param_fraction": 0.6, "backend": "eager"}
    for function in (autoshard.auto_parallelize, autoshard.verify):
        with refused("Did you mean 'param_fraction'"):
            function(mlp(), mesh, (torch.ones(2, 8),), **options)


@on_ranks(2)
def test_bad_models_and_meshes(mesh):
    for model, message in [(len, "nn.Module"), (parallelize(mlp(), mesh), "already"), (nn.LazyLinear(2), "lazy")]:
        with refused(message):
            autoshard.auto_parallelize(model, mesh, backend="eager")
    with refused("DeviceMesh"):
        parallelize(mlp(), (2,))
    with refused("no plan before the first call"):
        str(parallelize(mlp(), mesh).plan)
    with refused("unevenly"):
        parallelize(mlp(), mesh, distribute_tensor(torch.ones(3, 8), mesh, (Shard(0),)))


@on_ranks(4)
def test_ranks_outside_the_mesh_are_told_so(mesh):
    twin, part = mlp(), DeviceMesh("cpu", [3, 1])
    if part.get_coordinate() is None:
        with refused("not in the mesh"):
            parallelize(twin, part)
    else:
        train_both(part, parallelize(twin, part, param_fraction=0.5), twin, torch.randn(4, 8))


def branches(m, x):
    return m.net(x) if x.sum() > 0 else x


def loops(m, x):
    return sum(m.net(x) for _ in range(int(x.max())))


def filters(m, x):
    return m.net(x[x[:, 0] > 0]).sum()


@pytest.mark.parametrize("forward", [branches, loops, filters])
@on_ranks(2)
def test_dependence_on_values_names_the_file_and_line(mesh, forward):
    model, line = Net(forward, net=mlp()), inspect.getsourcelines(forward)[1] + 1
    with refused(re.escape(f"test_refusals.py:{line}")):
        autoshard.auto_parallelize(model, mesh, (torch.ones(2, 8),), backend="eager")
    assert model(torch.ones(2, 8)).requires_grad and model.net[0].weight.shape == (16, 8)


@pytest.mark.parametrize("reduces", [False, True])
@on_ranks(2)
def test_mismatched_calls_are_refused_and_training_goes_on(mesh, reduces):
    def forward(m, x, scale=1):
        y = m.net(x) * scale
        return y.mean() if reduces else y

    twin, x, rank = Net(forward, net=mlp()), torch.randn(512, 8), place(mesh)
    model = parallelize(twin, mesh, constraints={"*": (Replicate(),)}, cost_model=FreeLinks.preset("cpu"))
    with refused(r"(?s)rank 0: .*float32\[2, 8\].*rank 1: .*float32\[3, 8\].*drop_last"):
        model(x[: 2 + rank])
    train_both(mesh, model, twin, x)
    model(x[:128])
    calls = {
        r"\[256, 8\].*\[128, 8\]": lambda: model(x[: 256 >> rank]),  # both are known
        r"\[256, 8\].*\[5, 8\]": lambda: model(x[: 5 if rank else 256]),
        "float32.*float64": lambda: model(x[:256].double() if rank else x[:256]),
        "scale=1.*scale=2": lambda: model(x[:256], scale=1 + rank),
        "train.*eval": lambda: model.train(not rank)(x[:256]),
        "rank 1: .*no_grad": lambda: torch.set_grad_enabled(not rank)(model.train())(x[:256]),
    }
    for message, call in calls.items():
        with refused(f"(?s){message}"):
            call()
    train_both(mesh, model, twin, x)


@on_ranks(2)
def test_the_check_of_inputs_can_be_turned_off(mesh):
    twin = mlp()
    model = parallelize(twin, mesh, check_inputs=False, param_fraction=0.5)
    for count in (4, 6, 4):
        train_both(mesh, model, twin, torch.randn(count, 8))


@on_ranks(2)
def test_trouble_on_one_rank_reaches_all(mesh):
    class Fussy(autoshard.CostModel):
        def op_time(self, op):
            raise ValueError("no price")

    def forward(m, x):
        if rank:
            raise KeyError("only here")
        return x

    rank, x = place(mesh), torch.ones(2, 8)
    with refused("only here"):
        parallelize(Net(forward), mesh, x)
    with refused("no price"):
        parallelize(mlp(), mesh, x, cost_model=Fussy.preset("cpu"))
    with refused("param_fraction must be"):
        parallelize(mlp(), mesh, x, param_fraction=-1 if rank else 1)
    with refused("differ in their models"):
        parallelize(mlp(8, 8 + rank), mesh, x)
    with refused("differ in their models"):
        parallelize(mlp(), mesh, *[x] * rank)
    with refused("depend on the rank"):
        parallelize(Net(lambda m, x: m.net(x) * (2 + rank), net=mlp()), mesh, x)
    with refused("ZeroDivisionError"):
        parallelize(mlp(), mesh, x, backend=lambda module, inputs: 1 / (1 - rank) and module)(x)


@on_ranks(2)
def test_a_tensor_from_outside_the_model_is_not_silently_frozen(mesh):
    outside = torch.ones(8, requires_grad=True)
    with refused("needs a gradient"):
        parallelize(Net(lambda m, x: m.net(x) * outside, net=mlp()), mesh, torch.ones(2, 8))


@on_ranks(2)
def test_a_plan_made_beforehand_is_followed(mesh):
    twin, x = mlp(), torch.randn(4, 8)
    constraints = {"0.*": (Shard(0),), "2.weight": (Shard(1),)}
    plan = autoshard.make_plan(twin, (2,), (x.to("meta"),), batch_axes=(), constraints=constraints)
    model = parallelize(twin, mesh, plan=plan)
    for net in (model, twin):
        net(x).sin().mean().backward()
    step_both(model, twin)
    assert (model.plan.placements, model.plan.collectives) == (plan.placements, plan.collectives)
    close(model(x[:3]), twin(x[:3]))


@on_ranks(2)
def test_a_plan_that_does_not_fit_is_refused(mesh):
    twin, x = mlp(), torch.randn(4, 8)
    mine = rows(mesh, x)
    plan = autoshard.make_plan(twin, (2,), (mine,), constraints={"*": (Replicate(),)})
    misfits = [
        ("the mesh", twin, mine, {"plan": autoshard.make_plan(twin, (4,), (mine,))}),
        ("the parameter 0.weight", mlp(8, 12), mine, {}),
        ("the inputs", twin, x, {}),
        ("batch_axes", twin, mine, {"batch_axes": ()}),
        ("constraints", twin, mine, {"constraints": {"0.weight": (Shard(0),)}}),
        ("param_fraction", twin, mine, {"param_fraction": 0.6}),
        ("memory_budget", twin, mine, {"memory_budget": plan.peak_memory - 1}),
    ]
    for message, model, example, options in misfits:
        with refused(f"does not fit.*{message}"):
            parallelize(model, mesh, example, **{"plan": plan} | options)
    twin[1] = nn.Sigmoid()  # the same parameters in another graph
    train_both(mesh, parallelize(twin, mesh, plan=plan), twin, x)
