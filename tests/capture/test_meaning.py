"""What a parallel model promises: one process's result on the joined batch, behind plain tensors."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import autoshard
from tests.twins import (
    Net,
    close,
    gather,
    mlp,
    on_ranks,
    parallelize,
    place,
    random_costs,
    rows,
    step_both,
    train_both,
    verify,
    weight,
)

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    extras: dict
    scale: float = 1.0


@pytest.mark.parametrize("shape", [(1,), (3,), (2, 1), (1, 2), (2, 2)], ids=str)
@on_ranks()
def test_meshes_train_like_one_process(mesh):
    twin = nn.Sequential(nn.Linear(7, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 5))
    model = parallelize(twin, mesh, param_fraction=1.4 / mesh.size(), cost_model=random_costs(1))
    train_both(mesh, model, twin, torch.randn(3 * mesh.size(), 7), steps=2)
    stored, whole = (sum(p.untyped_storage().nbytes() for p in m.parameters()) for m in (model, twin))
    assert stored <= 1.4 / mesh.size() * whole


@pytest.mark.parametrize("grid", [[2, 0, 3, 1], [[0, 2], [1, 3]], [[3, 1], [0, 2]], [[[0, 1]], [[2, 3]]]], ids=str)
@on_ranks(4)
def test_rows_join_in_mesh_order_whatever_the_ranks(mesh, grid):
    mesh = DeviceMesh("cpu", torch.tensor(grid))
    twin = Net(lambda m, x: m.net(x).cumsum(0), net=mlp())
    model = parallelize(twin, mesh, param_fraction=0.3, cost_model=random_costs(1))
    train_both(mesh, model, twin, torch.randn(8, 8))


@pytest.mark.parametrize("axis", ["dp", "tp"])
@on_ranks(2, 2)
def test_sub_meshes_train_different_models_side_by_side(mesh, axis):
    other = mesh["tp" if axis == "dp" else "dp"].get_local_rank()
    twin, mesh = mlp(8, 8 + 8 * other), mesh[axis]
    train_both(mesh, parallelize(twin, mesh, param_fraction=0.5), twin, torch.randn(4, 8), steps=1 + other)


@pytest.mark.parametrize("axes", [("dp",), ("tp",), ()], ids=str)
@on_ranks(2, 2)
def test_batch_axes_say_where_rows_differ(mesh, axes):
    def forward(m, x):
        y = m.net(x) / x.shape[0]
        return y, y.square().mean()

    twin, x = Net(forward, net=mlp()), torch.randn(4, 8)
    model = parallelize(twin, mesh, batch_axes=axes, param_fraction=0.3, cost_model=random_costs(3))
    mine = (lambda t: rows(mesh[axes], t)) if axes else (lambda t: t)
    ours, theirs = model(mine(x)), twin(x)
    close(ours, (mine(theirs[0]), theirs[1]))
    for y, loss in (ours, theirs):
        (y.sin().mean() + loss).backward()
    step_both(model, twin)


@on_ranks(2)
def test_gradients_are_those_of_the_mean_of_the_ranks_losses(mesh):
    def forward(m, x):
        y = m.net(x)
        return y, y.square().mean(), y.sum(0)

    def loss(rank, y, inner, whole):
        return (2 + rank) * y.sin().sum() + (1 - 3 * rank) * inner + whole[rank].cos()

    twin, x = Net(forward, net=mlp()), torch.randn(6, 8)
    model = parallelize(twin, mesh, param_fraction=0.5)
    loss(place(mesh), *model(rows(mesh, x))).backward()
    y, *rest = twin(x)
    (sum(loss(rank, part, *rest) for rank, part in enumerate(y.chunk(2))) / 2).backward()
    step_both(model, twin)


@on_ranks(2)
def test_an_output_may_enter_the_loss_on_one_rank_only(mesh):
    twin = Net(lambda m, x: (m.a(x), m.b(x), m.c(x)), a=mlp(), b=mlp(), c=mlp())
    model, x = parallelize(twin, mesh, param_fraction=0.5), torch.randn(4, 8)
    model(rows(mesh, x))[place(mesh)].sum().backward()
    a, b, _ = twin(x)
    ((a[:2].sum() + b[2:].sum()) / 2).backward()
    step_both(model, twin)


@on_ranks(2)
def test_parameters_keep_names_ties_flags_and_identity(mesh):
    def build():
        torch.manual_seed(0)
        members = {name: nn.Linear(8, 8) for name in ("a", "tied", "frozen", "unused")}
        net = Net(lambda m, x: m.tied(m.frozen(m.a(x).tanh())), config={"size": 8}, **members)
        net.tied.weight = net.a.weight
        net.frozen.requires_grad_(False)
        return net

    twin, original, x = build(), build(), torch.randn(4, 8)
    before = dict(original.named_parameters())
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.3, momentum=0.9) for m in (original, twin)]
    model = autoshard.auto_parallelize(original, mesh, backend="eager", param_fraction=0.5)
    for _ in range(2):
        for net, batch, optimizer in zip((model, twin), (rows(mesh, x), x), optimizers, strict=True):
            optimizer.zero_grad()
            net(batch).sin().mean().backward()
            optimizer.step()
    close(dict(model.full_state_dict()), dict(twin.state_dict()))
    assert [(name, id(p)) for name, p in model.named_parameters()] == [(name, id(p)) for name, p in before.items()]
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert isinstance(ours, nn.Parameter) and 2 * ours.to_local().numel() == ours.numel() == theirs.numel()
        assert (ours.requires_grad, ours.grad is None) == (theirs.requires_grad, theirs.grad is None)
        assert ours.grad is None or ours.grad.shape == theirs.shape
    assert model.tied.weight is model.a.weight and model.config == {"size": 8}


@on_ranks(2)
def test_a_step_runs_none_of_the_models_python(mesh):
    calls, x = [], torch.randn(2, 8)
    model = parallelize(Net(lambda m, x: calls.append(1) or m.net(x), net=mlp()), mesh, x, param_fraction=0.5)
    calls.clear()
    for _ in range(2):
        model(x).sum().backward()
    assert not calls and model.net[0].weight.grad is not None


@pytest.mark.parametrize("examples", [False, True])
@on_ranks(2)
def test_the_first_ranks_weights_win(mesh, examples):
    def build(seed):
        torch.manual_seed(seed)
        return Net(lambda m, x: m.net(x) + m.shift * m.plain, net=mlp(), shift=torch.randn(8))

    twin, mine = build(0), build(place(mesh))
    twin.plain, mine.plain = torch.full((8,), 2.0), torch.full((8,), 2.0 + place(mesh))
    x = torch.linspace(-1, 1, 32).view(4, 8)
    train_both(mesh, parallelize(mine, mesh, *[rows(mesh, x)] * examples, param_fraction=0.5), twin, x)


@on_ranks(2)
def test_keyword_nested_and_dataclass_inputs(mesh):
    def forward(m, batch, pair, *, table, mode, nothing=None, scalar):
        y = m.net(batch.x * batch.scale + batch.extras["list"][0]) + table.sum(0) * scalar
        return (y * pair.first if mode == "times" else y) + pair.second

    def call(pick, scale=2.0, mode="times"):
        batch = Batch(pick(x), {"list": [pick(extra), "text"]}, scale)
        return (batch, Pair(pick(gate), 3)), {"table": table, "mode": mode, "scalar": torch.tensor(0.5)}

    x, extra, gate, table = torch.randn(4, 8), torch.randn(4, 1), torch.randn(4, 8), torch.randn(4, 8)
    twin = Net(forward, net=mlp())  # `table` has the global batch's size by chance, and is not batched
    model = parallelize(twin, mesh, param_fraction=0.5)
    for changes in ({}, {"scale": -1.0}, {"mode": "plain"}):
        for net, pick in ((model, lambda t: rows(mesh, t)), (twin, lambda t: t)):
            args, kwargs = call(pick, **changes)
            net(*args, **kwargs).sin().mean().backward()
        step_both(model, twin)


@on_ranks(2, 2)
def test_dtensor_inputs_state_their_own_placement(mesh):
    twin = Net(lambda m, x, y, z: (m.net(x) * y + z).sin().mean(), net=mlp())
    x = distribute_tensor(torch.randn(4, 6, 8), mesh, (Shard(0), Shard(1))).requires_grad_()
    y = distribute_tensor(torch.randn(6, 8), mesh, (Replicate(), Shard(1))).requires_grad_()
    z = DTensor.from_local(torch.randn(8) + mesh.get_local_rank(0), mesh, (Partial(), Replicate())).requires_grad_()
    autoshard.verify(twin, mesh, (x, y, z), backend="eager", param_fraction=0.3)


@pytest.mark.parametrize("seed", [1, 2])
@on_ranks(2)
def test_outputs_keep_their_structure_and_follow_the_batch(mesh, seed):
    def forward(m, x):  # every size is 4, as is the global batch
        y = m.net(x)
        by_rows = {
            "middle": y.transpose(0, 1),
            "merged": y.flatten(0, 1),
            "time first": y.transpose(0, 1).flatten(0, 1),
            "twice": y[:, 0] @ y[:, 1].T,
            "zeros": torch.zeros(x.shape[0]),
            "count": torch.arange(x.shape[0]),
            "labels": y.argmax(-1),
            "input": x,
        }
        whole = [y.sum(0), m.net[0].weight, torch.ones(4), y[0], y.mean()]
        return Pair(by_rows, Batch(y, {"whole": whole, "none": None}, x.shape[0]))

    twin, x = Net(forward, net=mlp(4, 4)), torch.randn(4, 4, 4)
    ours, theirs = parallelize(twin, mesh, cost_model=random_costs(seed))(rows(mesh, x)), twin(x)
    assert type(ours) is Pair and type(ours.second) is Batch and ours.second.scale == 4
    close(ours.second.extras, theirs.second.extras)
    want = {name: rows(mesh, tensor, int(name == "middle")) for name, tensor in theirs.first.items()}
    close(ours.first, want | {"time first": want["middle"].flatten(0, 1)})
    assert {type(tensor) for tensor in (*ours.first.values(), *ours.second.extras["whole"])} == {torch.Tensor}
    verify(twin, mesh, x, cost_model=random_costs(seed), param_fraction=0.5)


@on_ranks(2)
def test_buffers_may_be_edited_reassigned_and_swapped(mesh):
    def forward(m, x):
        y = m.norm(m.net(x)) * m.scale + m.mean + m.a
        old = m.mean
        m.mean = 0.5 * m.mean + y.detach().mean(0)
        m.a, m.b = m.b, m.a
        m.calls += 1
        m.queue[m.calls % 3] = y.detach().amax(0)
        return y + m.queue.sum(0) * m.calls, old

    buffers = {name: torch.randn(8) for name in ("scale", "mean", "a", "b")}
    buffers |= {"calls": torch.zeros(1, dtype=torch.long), "queue": torch.zeros(3, 8)}
    twin = Net(forward, net=mlp(), norm=nn.BatchNorm1d(8), **buffers)
    model, x = parallelize(twin, mesh, cost_model=random_costs(1)), torch.randn(3, 6, 8)
    ours, theirs = [model(rows(mesh, part)) for part in x], [twin(part) for part in x]
    close(ours, [(rows(mesh, y), old) for y, old in theirs])
    for outputs in (ours, theirs):
        sum(y.sin().mean() for y, _ in outputs).backward()
    step_both(model, twin, 1e-4)


@on_ranks(2)
def test_forward_may_edit_its_inputs(mesh):
    def forward(m, x, total):
        total += x.sum(0)
        return m.net(x.mul_(2).add_(total))

    twin, x = Net(forward, net=mlp()), torch.randn(8, 4).T  # not contiguous
    model, mine, totals = parallelize(twin, mesh, param_fraction=0.5), rows(mesh, x.clone()), torch.zeros(2, 8).unbind()
    model(mine, totals[0]).sin().mean().backward()
    twin(x, total := totals[1].clone()).sin().mean().backward()
    close((mine, totals[0]), (rows(mesh, x), total))
    step_both(model, twin)


@on_ranks(2)
def test_callers_may_edit_outputs(mesh):
    def forward(m, x):
        y = m.net(x)
        return y, m.head(y.clone()), m.w * 1, m.seen + 0

    twin = Net(forward, net=mlp(), head=nn.Linear(8, 8), w=weight(8), seen=torch.ones(8))
    model, x = parallelize(twin, mesh), torch.randn(4, 8)
    for net, batch in ((model, rows(mesh, x)), (twin, x)):
        y, z, w, seen = net(batch)
        (y.mul_(3).relu_() + z * w.add_(1) + seen.zero_()).sin().mean().backward()
    step_both(model, twin)


@on_ranks(2)
def test_rows_that_require_grad_get_their_own_ranks_gradient(mesh):
    twin, x, shared = Net(lambda m, x, s: m.net(x * s), net=mlp()), torch.randn(4, 8), torch.randn(8)
    model = parallelize(twin, mesh, param_fraction=0.5)
    ours, theirs = ([t.clone().requires_grad_() for t in (batch, shared)] for batch in (rows(mesh, x), x))
    model(*ours).sin().sum().backward()
    twin(*theirs).sin().sum().backward()
    close(ours[0].grad, rows(mesh, theirs[0].grad))
    close(gather(mesh, ours[1].grad).mean(0), theirs[1].grad / 2)


@on_ranks(2)
def test_two_parallel_models_chain(mesh):
    twins = mlp(), Net(lambda m, x: F.mse_loss(m.net(x), x.mean(0).expand_as(x)), net=mlp())
    first, second = (parallelize(twin, mesh, param_fraction=0.5) for twin in twins)
    x = torch.randn(4, 8)
    second(first(first(rows(mesh, x)))).backward()
    twins[1](twins[0](twins[0](x))).backward()
    step_both(first, twins[0])
    step_both(second, twins[1])
