"""Parameters that a data-parallel wrapper or another model also holds."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import autoshard
from tests.params.test_shards import LAYOUTS, X, backward, pair, same
from tests.twins import (
    Net,
    close,
    mlp,
    on_ranks,
    parallelize,
    refused,
    rows,
    step_both,
    weight,
)


@on_ranks(2)
def test_data_parallel_wrappers_are_refused_and_nothing_is_lost(mesh):
    group = mesh.get_group()
    model, twin = pair(mesh)
    for outer in (model, nn.Sequential(model)):
        with refused("DistributedDataParallel takes 2.weight"):
            DistributedDataParallel(outer, process_group=group)
    backward(mesh, model)
    with refused("ZeroRedundancyOptimizer steps each parameter on one rank"):
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, process_group=group, lr=1.0).step()
    same(model, twin)
    with refused("FSDP"):
        fully_shard(nn.Sequential(model), mesh=mesh)(rows(mesh, X))
    same(model, twin)

    model = parallelize(twin, mesh, constraints=LAYOUTS)
    with refused("DistributedDataParallel"):
        DistributedDataParallel(model, process_group=group)(rows(mesh, X))
    same(model, twin)

    model, twin = pair(mesh)
    for parameter in model.parameters():
        dist.broadcast(parameter.to_local(), 0, group)
    with refused("one rank's were copied over"):
        backward(mesh, model)


@on_ranks(2, 2)
def test_ddp_across_meshes_that_hold_the_same_shards_works(mesh):
    twin, x = mlp(), torch.randn(4, 8)
    model = parallelize(twin, mesh["tp"], rows(mesh, x), constraints=LAYOUTS)
    wrapper = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    for _ in range(2):
        wrapper(rows(mesh, x)).sin().mean().backward()
        twin(x).sin().mean().backward()
        step_both(model, twin)


@on_ranks(2)
def test_a_parameter_in_two_models_or_two_on_one_storage(mesh):
    def wrap(model, *examples, **layouts):
        return autoshard.auto_parallelize(model, mesh, examples or None, backend="eager", constraints=layouts)

    twins = nn.Linear(8, 8), nn.Linear(8, 8)
    twins[1].weight = twins[0].weight
    first, second = (wrap(net, weight=(Shard(0),)) for net in copy.deepcopy(twins))
    with refused("weight is a parameter of another parallelized model too"):
        first(X)
    first, second = (wrap(net, rows(mesh, X), weight=(Replicate(),)) for net in copy.deepcopy(twins))
    second(first(rows(mesh, X))).sin().mean().backward()
    twins[1](twins[0](X)).sin().mean().backward()
    close(first.weight.grad, twins[0].weight.grad)

    base = torch.randn(8, 8)
    with refused("a and b share memory"):
        wrap(Net(lambda m, x: x @ m.a @ m.b, a=nn.Parameter(base), b=nn.Parameter(base.T)))
    with refused("a and b share memory"):
        wrap(Net(lambda m, x: x @ m.a + m.b, a=nn.Parameter(base), b=base[3]))(X)
    with refused("a and b share memory"):
        autoshard.verify(Net(lambda m, x: x @ m.a @ m.b, a=nn.Parameter(base), b=nn.Parameter(base)), mesh, X)
    wrap(Net(lambda m, x: x @ m.a @ m.b, **{name: nn.Parameter(base[0, 0].expand(8, 8)) for name in "ab"}), X)
    wrap(nn.utils.spectral_norm(nn.Linear(8, 8)), X)(X)
    wrap(Net(lambda m, x: x @ m.a @ m.b.T, a=nn.Parameter(base[:, :4]), b=nn.Parameter(base[:, 4:]), c=weight(2)), X)
