import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

import autoshard


class Recommender(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.table = nn.Embedding(50, 8, sparse=sparse)
        self.first, self.middle, self.last = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, ids):
        by_time = self.first(self.table(ids)).transpose(0, 1)
        return (
            self.last(checkpoint(lambda x: self.middle(x.sin()).tanh(), by_time, use_reentrant=False)).square().mean(0)
        )


def rank_of(mesh):
    return mesh.mesh.flatten().tolist().index(mesh.get_rank())


def own_rows_and_gradient(mesh, backend, batch_axes):
    reference = Recommender(sparse=True)
    copies, place = (mesh.size(), rank_of(mesh)) if batch_axes is None else (mesh.size(0), mesh.get_local_rank(0))
    everyone = torch.randint(50, (2 * copies, 4))
    mine = everyone.chunk(copies)[place]
    local, inner, seen = copy.deepcopy(reference), copy.deepcopy(reference), []
    inner.table.register_forward_hook(lambda module, args, out: seen.append(args[0]))
    inner.middle.register_forward_hook(lambda module, args, out: seen.append(args[0].shape))
    storage = inner.table.weight.data_ptr()
    options = {
        "ignored_modules": [inner.table, inner.middle],
        "param_fraction": 1.3 / mesh.size(),
        "batch_axes": batch_axes,
    }
    model = autoshard.auto_parallelize(inner, mesh, (mine,), backend=backend, **options)
    first, second = model(mine), model(mine)  # two calls in flight
    (first.sum() + second.sum()).backward()
    (2 * local(mine).sum()).backward()
    (2 * reference(everyone).sum() / copies).backward()

    assert len(seen) == 4
    assert torch.equal(seen[0], mine)
    assert seen[1] == (4, 2, 8)
    assert model.table.weight.data_ptr() == storage
    assert "table.weight" not in model.plan.placements
    torch.testing.assert_close(model.table.weight.grad.to_dense(), local.table.weight.grad.to_dense())
    torch.testing.assert_close(model.middle.weight.grad, local.middle.weight.grad)
    for trained in (model, reference):
        torch.optim.SGD([*trained.first.parameters(), *trained.last.parameters()], lr=1).step()
    torch.testing.assert_close(model.full_state_dict(), reference.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model(mine), reference(mine))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("mesh", "backend", "batch_axes"), [((2, 2), "eager", None), ((2, 2), "eager", ("dp",)), ((2,), "inductor", None)]
)
def test_ignored_modules_see_their_own_rows_and_get_their_own_gradient(ranks, mesh, backend, batch_axes):
    ranks.run(own_rows_and_gradient, mesh, backend, batch_axes, timeout=300)


def stays_on_meta(mesh):
    with torch.device("meta"):
        inner = Recommender()
    visited, ids = [], torch.randint(50, (2, 4))

    def initialize(module):
        visited.append(module)
        module.reset_parameters()

    policy = MixedPrecisionPolicy(torch.bfloat16)
    model = autoshard.auto_parallelize(
        inner,
        mesh,
        (ids,),
        backend="eager",
        ignored_modules=[inner.table],
        param_init_fn=initialize,
        mixed_precision=policy,
    )
    assert model.table.weight.is_meta
    assert inner.first in visited
    assert inner.table not in visited
    model.table.to_empty(device="cpu").reset_parameters()
    model(ids).sum().backward()
    assert model.table.weight.grad.dtype == torch.float32
    assert model.table.weight.grad[ids].abs().sum(-1).all()


def test_an_ignored_module_stays_on_meta_until_the_user_fills_it(ranks):
    ranks.run(stays_on_meta, (2,))


def test_what_cannot_be_ignored_is_refused():
    def plan(model, ignored):
        return autoshard.make_plan(model, (2,), (torch.randint(50, (2, 4)),), ignored_modules=ignored)

    model = Recommender()
    with pytest.raises(autoshard.AutoshardError, match="submodules of the model"):
        plan(model, [nn.Linear(1, 1)])
    model.first.weight = model.middle.weight
    with pytest.raises(autoshard.AutoshardError, match=r"first\.weight is tied"):
        plan(model, [model.middle])
    model = Recommender()
    model.forward = lambda ids: model.table.weight[ids]
    with pytest.raises(autoshard.AutoshardError, match="only by calling that module"):
        plan(model, [model.table])
    model = Recommender()
    model.table.forward = lambda ids: model.table.weight[ids].sum(0, keepdim=True)
    with pytest.raises(autoshard.AutoshardError, match="table sees only this rank's rows"):
        plan(model, [model.table])
