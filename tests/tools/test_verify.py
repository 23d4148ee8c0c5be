"""`verify` passes what is right, and names what is not."""

import copy

import pytest
import torch
from torch import nn

import autoshard
from tests.twins import Net, close, mlp, on_ranks, parallelize, place, refused, verify, weight


def corrupting(target, replacement):
    """A backend that runs another op in place of one."""

    def backend(module, inputs):
        for node in module.graph.find_nodes(op="call_function", target=target):
            node.target = replacement
        module.recompile()
        return module

    return backend


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_the_model_the_inputs_and_the_seed_are_left_alone(mesh, dtype):
    torch.manual_seed(place(mesh))
    model, x = nn.Sequential(mlp(), nn.BatchNorm1d(8)).to(dtype), torch.randn(8, 8, dtype=dtype, requires_grad=True)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = autoshard.verify(model, mesh, x, backend="eager", param_fraction=0.5)
    assert plan.mesh_shape == (2,) and torch.equal(state, torch.get_rng_state())
    assert x.grad is None and all(p.grad is None for p in model.parameters())
    close(model.state_dict(), before, 0)


@on_ranks(2)
def test_a_fault_on_one_rank_names_the_first_parameter_on_all(mesh):
    aten = torch.ops.aten
    wrong = corrupting(aten.tanh_backward.default, aten.sigmoid_backward.default)
    model = Net(lambda m, x: m.net(x) * m.scale, scale=weight(8), net=mlp())
    with refused(r"gradient of net\.0\.weight is off by .* 1 more among the parameters") as caught:
        verify(model, mesh, torch.randn(4, 8), backend=wrong if place(mesh) else lambda module, inputs: module)
    assert "output" not in str(caught.value)


@on_ranks(2)
def test_outputs_and_buffers_are_named_and_the_tolerance_can_be_set(mesh):
    def forward(m, x):
        m.seen += (x * 0.1).sin().abs().sum(0)
        return {"fine": x, "pair": (x, (x * 0.1).sin())}

    model, x = Net(forward, seen=torch.zeros(8)), torch.randn(4, 8)
    backend = corrupting(torch.ops.aten.sin.default, torch.ops.aten.sinh.default)
    with refused(r"(?s)output\['pair'\]\[1\] is off.*buffer seen is off"):
        verify(model, mesh, x, backend=backend)
    verify(model, mesh, x, backend=backend, tolerance=0.1)


@on_ranks(2)
def test_what_cannot_be_compared_is_refused(mesh):
    x = torch.randn(4, 8)
    noisy = nn.Sequential(mlp(), nn.Dropout(0.1))
    with refused("Dropout must be off"):
        verify(noisy, mesh, torch.randn(16, 8))
    with refused("differs between ranks"):
        verify(mlp(), mesh, x + place(mesh), batch_axes=())
    with refused("differ in what they call the model with"):
        autoshard.verify(mlp(), mesh, x[: 1 + place(mesh)])
    with refused("on meta"):
        verify(mlp().to("meta"), mesh, x)
    with refused("has not been parallelized"):
        verify(parallelize(mlp(), mesh), mesh, x)
    with refused("needs example_inputs"):
        autoshard.verify(mlp(), mesh)
    with refused("tolerance must be"):
        verify(mlp(), mesh, x, tolerance=0)


@on_ranks(2)
def test_ignored_modules_and_dtensor_parameters_are_compared_too(mesh):
    model = Net(lambda m, ids: m.net(m.table(ids)), table=nn.Embedding(9, 7), net=mlp(7, 9))
    ids = torch.randint(9, (4, 3))
    assert "table.weight" not in verify(model, mesh, ids, ignored_modules=[model.table]).placements
    assert "table.weight" in verify(model, mesh, ids, dtensor_params=True, param_fraction=0.65).placements


class Routed(nn.Module):
    """Skips a parameter that no row needs, except under tracing."""

    def __init__(self):
        super().__init__()
        self.always, self.sometimes = nn.Linear(8, 8), weight(8)

    def forward(self, x):
        chosen = x[:, :1] > 0
        return self.always(x) + (chosen * self.sometimes if type(x) is not torch.Tensor or chosen.any() else 0)


@on_ranks(2)
def test_an_ignored_parameter_may_get_a_gradient_on_one_rank_only(mesh):
    model = Net(lambda m, x: m.net(m.routed(x)), routed=Routed(), net=mlp())
    verify(model, mesh, torch.tensor([1.0, 2, -1, -2])[:, None] * torch.rand(4, 8), ignored_modules=[model.routed])
