"""Every wait is in its place: results hold when collectives finish no earlier than they must."""

import pytest
import torch
from torch import fx, nn

import autoshard
from autoshard.comm.mesh import MeshContext
from autoshard.compile.backends import compile_module
from tests.jobs import tiny_llama
from tests.late import late_collectives
from tests.models.test_models import gpt2
from tests.models.test_random_programs import MESHES, check_late
from tests.twins import FreeLinks, mlp, on_ranks, parallelize, random_costs, refused, rows, step_both, verify

functional = torch.ops._c10d_functional


@on_ranks(2)
def test_a_late_collective_reads_and_writes_at_its_wait(mesh):
    with late_collectives():
        name = MeshContext(mesh, "a test").groups.name((0,))
        given = torch.zeros(2)
        outputs = [
            functional.all_gather_into_tensor(given, 2, name),
            functional.all_gather_into_tensor_out(given, 2, name, out=torch.zeros(4)),
            functional.reduce_scatter_tensor(given, "sum", 2, name),
            functional.all_to_all_single(given, [1, 1], [1, 1], name),
            functional.all_reduce_(torch.ones(1), "sum", name),
        ]
        assert torch.cat(outputs).isnan().all()
        given.fill_(3)
        assert [functional.wait_tensor(t).tolist() for t in outputs] == [[3] * 4, [3] * 4, [6], [3, 3], [2]]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("seed", "backend"), [*((seed, "eager") for seed in range(8, 16)), (17, "inductor")])
def test_a_random_program(ranks, seed, backend):
    assert all(ranks.run(check_late, MESHES[seed % len(MESHES)], seed, backend, timeout=300))


def _model(name):
    if name == "llama":
        ids = torch.randint(33, (4, 6))
        return tiny_llama(use_cache=False), {"input_ids": ids, "labels": ids}
    if name == "gpt2":
        model, batch = gpt2()
        return model.eval(), batch
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5)
    return nn.Sequential(*layers), {"input": torch.randn(8, 2, 5, 5)}


def _whole_model(mesh, name, backend, prices):
    model, batch = _model(name)
    mine = {key: rows(mesh, tensor) for key, tensor in batch.items()}
    costs = FreeLinks.preset("cpu") if prices == "free links" else random_costs(1)
    with late_collectives() as groups:
        autoshard.verify(model, mesh, None, mine, backend=backend, param_fraction=1.2 / mesh.size(), cost_model=costs)
    assert sum(group.finished for group in groups) > 3


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "shape", "backend", "prices"),
    [
        ("llama", (2, 2), "eager", "random"),
        ("gpt2", (2,), "eager", "free links"),
        ("llama", (2,), "inductor", "free links"),
        ("convolutions", (2,), "inductor", "random"),
        ("convolutions", (2, 2), "eager", "free links"),
    ],
    ids=str,
)
def test_a_model(ranks, name, shape, backend, prices):
    ranks.run(_whole_model, shape, name, backend, prices, timeout=400)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on_ranks(2)
def test_gloo_gathers_into_a_buffer(mesh, backend):
    twin, x = mlp(), torch.randn(1024, 8)
    with late_collectives():
        model = parallelize(twin, mesh, backend=backend, param_fraction=0.5)
        for _ in range(2):
            model(rows(mesh, x)).sin().mean().backward()
    assert "all_gather_into_tensor_out" in model.graphs()[0].code
    (2 * twin(x).sin().mean()).backward()
    step_both(model, twin)


@on_ranks(2)
def test_inductor_does_not_reuse_a_collectives_operand_before_the_wait(mesh):
    starts = [
        lambda t: functional.all_gather_into_tensor_out.default(t, 2, name, out=t.new_empty([8, 4])),
        lambda t: functional.all_gather_into_tensor.default(t, 2, name),
        lambda t: functional.reduce_scatter_tensor.default(t, "sum", 2, name),
        lambda t: functional.all_to_all_single.default(t, [2, 2], [2, 2], name),
        lambda t: functional.all_reduce.default(t, "sum", name),
    ]

    def overlapped(x):
        results = []
        for start in starts:
            started = start(x @ x)
            x = x @ x.T @ x  # these products need memory of the operand's size
            results.append(functional.wait_tensor.default(started))
        return (*results, x)

    x = torch.linalg.qr(torch.randn(4, 4)).Q.contiguous() * (-1) ** mesh.get_rank()
    with late_collectives():
        name = MeshContext(mesh, "a test").groups.name((0,))
        compiled = compile_module(fx.symbolic_trace(overlapped), [x], "inductor", 6)
        torch.testing.assert_close(tuple(compiled([x])), overlapped(x))


@on_ranks(2)
def test_reductions_that_no_sync_put_off(mesh):
    twin, x = mlp(), torch.randn(4096, 8)
    with late_collectives() as groups:
        model = parallelize(twin, mesh, cost_model=FreeLinks.preset("cpu"))
        with model.no_sync():
            model(rows(mesh, x)).sin().mean().backward()
        model(rows(mesh, x)).sin().mean().backward()
    assert sum(group.finished for group in groups)
    (2 * twin(x).sin().mean()).backward()
    step_both(model, twin)


def _without_first_wait(module):
    wait = module.graph.find_nodes(op="call_function", target=functional.wait_tensor.default)[0]
    wait.replace_all_uses_with(wait.args[0])
    module.graph.erase_node(wait)


def _first_wait_last(module):
    wait = module.graph.find_nodes(op="call_function", target=functional.wait_tensor.default)[0]
    wait.replace_all_uses_with(wait.args[0])
    module.graph.output_node().prepend(wait)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on_ranks(2)
def test_a_wait_that_is_removed_on_purpose_is_caught(mesh, backend):
    options = {"param_fraction": 0.5, "passes": (*autoshard.PASSES, _without_first_wait), "backend": backend}
    with refused("nan|NaN|inf"), late_collectives():
        verify(mlp(), mesh, torch.randn(1024, 8), **options)


@on_ranks(2)
def test_a_wait_that_comes_too_late_is_caught(mesh):
    with refused("nan|NaN|inf"), late_collectives():
        verify(mlp(), mesh, torch.randn(1024, 8), param_fraction=0.5, passes=(*autoshard.PASSES, _first_wait_last))
