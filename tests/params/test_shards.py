"""Code that takes a shard for the whole tensor is refused by what it does, and the rest runs."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import autoshard
from autoshard.runtime.flow import FLOW
from tests.twins import (
    Net,
    Watch,
    close,
    mlp,
    on_ranks,
    parallelize,
    place,
    quiet,
    refused,
    rows,
    step_both,
    warned,
    weight,
)

# The first parameter is whole, so an optimizer changes it before it meets a shard.
LAYOUTS = {"0.weight": (Replicate(),), "0.bias": (Replicate(),), "2.weight": (Shard(0),), "2.bias": (Shard(0),)}
X = torch.linspace(-2, 2, 32).view(4, 8).sin()


def pair(mesh, **options):
    twin = mlp()
    return parallelize(twin, mesh, rows(mesh, X), **{"constraints": LAYOUTS} | options), twin


def backward(mesh, model, penalty=lambda net: 0):
    batch = rows(mesh, X) if hasattr(model, "plan") else X
    (model(batch).sin().mean() + penalty(model)).backward()


def same(model, twin):
    close(dict(model.full_state_dict()), dict(twin.state_dict()))


def last(net):
    return net.get_parameter("2.weight")


class Custom(torch.optim.Optimizer):
    def __init__(self, parameters, update):
        super().__init__(parameters, {})
        self.update = update

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(self.update(p, p.grad, self.state[p]), alpha=0.1)


def lion(p, grad, state):
    state["mean"] = 0.9 * state.get("mean", torch.zeros_like(p)) + 0.1 * grad
    return torch.where(grad.abs() > 1e-4, state["mean"].sign(), 0) * 0.1 + 0.01 * p


NEED_WHOLE = {
    "Adafactor": lambda ps: torch.optim.Adafactor(ps),
    "Muon": lambda ps: torch.optim.Muon([p for p in ps if p.ndim == 2]),
    "trust ratio": lambda ps: Custom(ps, lambda p, g, s: g * p.norm() / g.norm()),
    "python norm": lambda ps: Custom(ps, lambda p, g, s: g / g.norm().item()),
    "centred": lambda ps: Custom(ps, lambda p, g, s: g - g.mean(0)),
    "compiled": lambda ps: Custom(ps, torch.compile(lambda p, g, s: g / g.abs().max(), backend="eager")),
}


@pytest.mark.parametrize("name", NEED_WHOLE)
@on_ranks(2)
def test_an_optimizer_that_needs_whole_tensors_changes_nothing_and_its_remedy_works(mesh, name):
    model, twin = pair(mesh)
    backward(mesh, model)
    optimizer = NEED_WHOLE[name](list(model.parameters()))
    with refused(rf"{type(optimizer).__name__} needs whole tensors.*2\.weight.*constraints"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        optimizer.step()
    same(model, twin)
    model, twin = pair(mesh, constraints={"*": (Replicate(),)})
    for net in (model, twin):
        backward(mesh, net)
        NEED_WHOLE[name](list(net.parameters())).step()
    close(dict(model.full_state_dict()), dict(twin.state_dict()), 2e-4)


def in_chunks(p, grad, state):
    return torch.cat([chunk.tanh() for chunk in grad.view(-1).split(24)]).view_as(p) if p.ndim == 2 else grad


ELEMENTWISE = {
    "lion": lambda ps: Custom(ps, lion),
    "chunks": lambda ps: Custom(ps, in_chunks),
    "whole rows": lambda ps: Custom(ps, lambda p, g, s: g / g.norm(dim=1, keepdim=True) if p.ndim == 2 else g),
    **{
        f"{kind.__name__} {mode}": lambda ps, kind=kind, mode=mode: kind(ps, lr=0.01, **{mode: True})
        for kind in (torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD)
        for mode in ("foreach", "fused")
    },
    **{
        f"{name} {foreach}": lambda ps, name=name, foreach=foreach: getattr(torch.optim, name)(ps, foreach=foreach)
        for name in ("Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
        for foreach in (False, True)
    },
}


@on_ranks(2)
def test_elementwise_optimizers_clipping_by_value_and_logging_run_without_a_word(mesh):
    model, twin = pair(mesh)
    for make in ELEMENTWISE.values():
        optimizers = [make(list(net.parameters())) for net in (model, twin)]
        model._engine.supervisor.start_again()
        for _ in range(3):
            for net, optimizer in zip((model, twin), optimizers, strict=True):
                with quiet():
                    backward(mesh, net, lambda n: 1e-2 * sum(p.norm() ** 2 + p.abs().sum() for p in n.parameters()))
                    nn.utils.clip_grad_value_(net.parameters(), 0.05)
                    last(net).grad[last(net).grad.isnan()] = 0
                    assert nn.utils.clip_grad_norm_(net.parameters(), torch.inf).item() > 0
                    if place(mesh) == 0:
                        assert (last(net).grad[:100] * 2).norm().item() + last(net).std().item() > 0
                    optimizer.step()
                    optimizer.zero_grad()
            close(dict(model.full_state_dict()), dict(twin.state_dict()), 1e-3)
            model.load_state_dict(twin.state_dict())


def python_clip(net, limit=1e-3):
    norm = sum(p.grad.norm().item() ** 2 for p in net.parameters()) ** 0.5
    for p in net.parameters() if norm > limit else ():
        p.grad.mul_(limit / norm)


def rebinding_clip(net):
    for p in net.parameters():
        p.grad = p.grad / p.grad.norm().clamp(min=1e-3)


def clips_on_one_rank(grad, limit):
    if (norm := grad.norm()) > limit:
        grad.div_(norm)


def averages(net, mesh):
    for p in net.parameters():
        dist.all_reduce(p.grad, group=mesh.get_group())


EDITS = {
    "torch": (lambda net, mesh: nn.utils.clip_grad_norm_([last(net)], 1e9), "model.clip_grad_norm_"),
    "foreach": (lambda net, mesh: nn.utils.clip_grad_norm_([last(net)], 1.0, foreach=True), "model.clip_grad_norm_"),
    "python": (lambda net, mesh: python_clip(net), "model.clip_grad_norm_"),
    "rebinding": (lambda net, mesh: rebinding_clip(net), "model.clip_grad_norm_"),
    "branch": (lambda net, mesh: clips_on_one_rank(last(net).grad, place(mesh)), "model.clip_grad_norm_"),
    "row": (lambda net, mesh: last(net).grad[1].zero_(), "indexing.*2.weight"),
    "beyond the shard": (lambda net, mesh: last(net).grad[6:].zero_(), "indexing.*2.weight"),
    "one rank": (lambda net, mesh: place(mesh) and last(net).grad[1].zero_(), "indexing.*2.weight"),
    "all-reduce": (averages, "mixes different shards"),
    "replica": (lambda net, mesh: net.get_parameter("0.bias").grad.mul_(1 + place(mesh)), "0.bias differs"),
}


@pytest.mark.parametrize("name", EDITS)
@on_ranks(2)
def test_edits_of_gradients_that_are_not_elementwise_are_refused_on_every_rank(mesh, name):
    (model, twin), (edit, message) = pair(mesh), EDITS[name]
    backward(mesh, model)
    with refused(message):
        edit(model, mesh)
        torch.optim.SGD(model.parameters(), lr=1.0).step()
    same(model, twin)
    model.zero_grad()
    for net in (model, twin):
        backward(mesh, net)
    step_both(model, twin)


def trained(mesh, steps=4):
    model, twin = pair(mesh)
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9) for net in (model, twin)]
    for _ in range(steps):
        for net, optimizer in zip((model, twin), optimizers, strict=True):
            backward(mesh, net)
            optimizer.step()
            optimizer.zero_grad()
    return model, twin, optimizers[0]


@on_ranks(2)
def test_the_watch_ends_after_two_steps_and_returns_for_what_is_new(mesh):
    model, twin, optimizer = trained(mesh)
    with Watch() as mine:
        backward(mesh, model)
        assert _get_current_dispatch_mode_stack() == [mine]
    with refused("model.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.zero_grad()
    backward(mesh, model)
    with refused("Muon needs whole"):
        torch.optim.Muon([last(model)]).step()
    last(model).register_hook(lambda grad: grad - grad.mean())
    with refused("mean.*2.weight"):
        backward(mesh, model)
    same(model, twin)


@on_ranks(2)
def test_a_clip_that_first_acts_late_is_warned_of_and_then_refused(mesh):
    model, _, optimizer = trained(mesh)
    held = nn.ParameterList(optimizer.param_groups[0]["params"])
    backward(mesh, model)
    with warned(mesh, "changed by hand"):
        python_clip(held)
        optimizer.step()
    backward(mesh, model)
    with refused("different Python numbers"):
        python_clip(held)
        optimizer.step()


@on_ranks(2)
def test_a_clip_through_data_is_noticed_when_it_first_acts(mesh):
    model, _ = pair(mesh)
    optimizer = torch.optim.SGD(held := list(model.parameters()), lr=0.1)
    for limit in (1e3, 1e3, 1e3, 1e3, 1e-3):
        backward(mesh, model)
        with warned(mesh, "changed by hand", times=int(limit < 1)):
            for p in held:
                if (norm := p.grad.norm()) > limit:
                    p.grad.data.mul_(limit / norm)
            optimizer.step()
        optimizer.zero_grad()


@on_ranks(2)
def test_loops_without_an_optimizer_and_with_a_closure(mesh):
    model, twin = pair(mesh)
    for net in (model, twin) * 3:
        backward(mesh, net)
        with torch.no_grad():
            for p in net.parameters():
                p -= 0.1 * p.grad
        net.zero_grad()
    same(model, twin)
    assert model._engine.supervisor not in FLOW.watchers
    with refused("LBFGS needs whole tensors"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.optim.LBFGS(model.parameters()).step(lambda: model.zero_grad() or backward(mesh, model) or 1.0)
    same(model, twin)

    model, _ = pair(mesh)
    backward(mesh, model)
    last(model).data.div_(last(model).norm().item())
    model.zero_grad()
    with refused("weights of 2.weight with different Python numbers"):
        backward(mesh, model)

    model, _ = pair(mesh)
    backward(mesh, model)
    last(model).data = nn.functional.normalize(last(model).data, dim=0)
    model.zero_grad()
    with refused("flows into 2.weight"):
        backward(mesh, model)


@on_ranks(2)
def test_without_checks_one_ranks_hook_makes_no_rank_wait(mesh):
    model, twin = pair(mesh, check_inputs=False)
    for step in range(5):
        if step == 3 and place(mesh) == 0:
            last(model).register_hook(lambda grad: None)
        for net in (model, twin):
            backward(mesh, net)
        step_both(model, twin)


@on_ranks(2)
def test_a_step_on_some_ranks_only_and_replicas_that_part_are_noticed(mesh):
    model, _, optimizer = trained(mesh, steps=3)
    backward(mesh, model)
    optimizer.step()
    model.get_parameter("0.weight").data[3, 3] += 0.1 * place(mesh)
    with refused("0.weight has come to differ"):
        backward(mesh, model)
    model.load_state_dict(model.full_state_dict() | {"0.weight": torch.ones(16, 8)})
    backward(mesh, model)
    if place(mesh):
        optimizer.step()
    with refused("only some have stepped"):
        backward(mesh, model)


@on_ranks(2)
def test_an_update_that_cannot_be_seen_is_warned_of(mesh):
    class Hidden(torch.optim.SGD):
        def step(self):
            for array, grad in arrays:
                array -= grad

    model, _ = pair(mesh)
    backward(mesh, model)
    arrays = [(p.detach().numpy(), p.grad.numpy()) for p in model.parameters()]
    with warned(mesh, "Hidden updates this rank's shard of 2.weight with a kernel"):
        Hidden(model.parameters()).step()


PENALTIES = {
    "norm": lambda w: w.norm(),
    "mean": lambda w: w.square().mean(),
    "product": lambda w: (w @ w.T).sum(),
    "row": lambda w: w[0].sum(),
    "shape": lambda w: X @ w,
}


@pytest.mark.parametrize("name", PENALTIES)
@on_ranks(2)
def test_a_shard_in_the_loss_outside_forward_is_refused(mesh, name):
    model, _ = pair(mesh)
    with refused(r"(?s)2\.weight.*inside forward"):
        backward(mesh, model, lambda net: PENALTIES[name](last(net)))
    assert last(model).grad is None


@on_ranks(2)
def test_elementwise_hooks_and_autograd_grad_get_finished_gradients_under_no_sync(mesh):
    twin, x = mlp(), torch.randn(4096, 8) + torch.arange(4096)[:, None] / 1000
    model = parallelize(twin, mesh, constraints={"*": (Replicate(),)})
    with model.no_sync():
        model(rows(mesh, x)).sin().mean().backward()
        assert model._engine.accumulator.axes
        twin(x).sin().mean().backward()
        close(*(torch.autograd.grad(n(b).cos().mean(), last(n)) for n, b in ((model, rows(mesh, x)), (twin, x))))
        for net, batch in ((model, rows(mesh, x)), (twin, x)):
            last(net).register_hook(lambda grad: grad.clamp(-0.01, 0.01))
            net(batch).sin().mean().backward()
    step_both(model, twin)


@on_ranks(2)
def test_data_parallel_wrappers_are_refused_and_nothing_is_lost(mesh):
    group = mesh.get_group()
    model, twin = pair(mesh)
    for outer in (model, nn.Sequential(model)):
        with refused("DistributedDataParallel takes 2.weight"):
            DistributedDataParallel(outer, process_group=group)
    backward(mesh, model)
    with refused("ZeroRedundancyOptimizer mixes different shards"):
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
        FLOW.watchers.clear()
        dist.broadcast(parameter.data, 0, group)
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


def first_ranks(mesh, state):
    files = [None] * mesh.size()
    torch.save(state, file := io.BytesIO())
    dist.all_gather_object(files, file.getvalue(), mesh.get_group())
    return io.BytesIO(files[0]), io.BytesIO(files[place(mesh)])


@pytest.mark.parametrize("dtensors", [False, True])
@on_ranks(2)
def test_state_that_one_rank_saved_is_refused_and_each_ranks_own_loads(mesh, dtensors):
    model, twin = pair(mesh, dtensor_params=dtensors)
    ours, theirs = (torch.optim.AdamW(net.parameters(), eps=1e-4) for net in (model, twin))
    for net, optimizer in ((model, ours), (twin, theirs)):
        backward(mesh, net)
        optimizer.step()
    outer = nn.Sequential(model)
    for net in (model, outer):
        first, own = first_ranks(mesh, net.state_dict())
        with refused("another rank's shards"):
            net.load_state_dict(torch.load(first, weights_only=False))
        net.load_state_dict(torch.load(own, weights_only=False))
    first, own = first_ranks(mesh, ours.state_dict())
    ours = torch.optim.AdamW(model.parameters())
    ours.load_state_dict(torch.load(first, weights_only=not dtensors))
    with refused("another rank"):
        ours.step()
    ours.load_state_dict(torch.load(own, weights_only=not dtensors))
    ours.step()
    theirs.step()
    same(model, twin)


@on_ranks(2)
def test_torchs_checkpoint_does_not_take_optimizer_shards_for_whole_tensors(mesh, tmp_path):
    model, _, optimizer = trained(mesh, steps=1)
    with pytest.raises(dcp.CheckpointException, match=r"autoshard\.save"):
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path, process_group=mesh.get_group())
    with warned(mesh, "keeps one rank's", times=2):
        dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path, process_group=mesh.get_group())


@on_ranks(2)
def test_the_watch_may_end_under_inference_mode(mesh):
    model, _ = pair(mesh)
    backward(mesh, model)
    assert _get_current_dispatch_mode_stack()
    FLOW.watchers.clear()  # as when the last model that is watched is collected
    with torch.inference_mode(), FLOW.aside():
        pass
    assert torch.ones(2).sum() == 2
