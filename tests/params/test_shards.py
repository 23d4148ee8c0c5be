"""Training loops that read or edit a model's parameters and gradients get one process's results."""

import copy
import ctypes
import io
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import autoshard
from autoshard.comm import store_barrier
from autoshard.params import sharded_tensor
from tests.twins import (
    Net,
    Watch,
    close,
    gather,
    held_share,
    mlp,
    on_ranks,
    parallelize,
    place,
    quiet,
    refused,
    rows,
    step_both,
    train_both,
    weight,
)

# The first parameter is whole, so an optimizer changes it before it meets a shard.
LAYOUTS = {"0.weight": (Replicate(),), "0.bias": (Replicate(),), "2.weight": (Shard(0),), "2.bias": (Shard(0),)}
X = torch.linspace(-2, 2, 32).view(4, 8).sin()


def pair(mesh, **options):
    twin = mlp()
    return parallelize(twin, mesh, rows(mesh, X), **{"constraints": LAYOUTS} | options), twin


def backward(mesh, model, penalty=lambda net: 0):
    batch = rows(mesh, X) if hasattr(model, "_engine") else X
    (model(batch).sin().mean() + penalty(model)).backward()


def same(model, twin):
    close(dict(model.full_state_dict()), dict(twin.state_dict()))


def first_ranks(mesh, state):
    files = [None] * mesh.size()
    torch.save(state, file := io.BytesIO())
    dist.all_gather_object(files, file.getvalue(), mesh.get_group())
    return io.BytesIO(files[0]), io.BytesIO(files[place(mesh)])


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


def train(mesh, nets, optimizers, body=lambda net: None, steps=3):
    for _ in range(steps):
        for net, optimizer in zip(nets, optimizers, strict=True):
            backward(mesh, net)
            body(net)
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("name", NEED_WHOLE)
@on_ranks(2)
def test_an_optimizer_that_needs_whole_tensors_gets_them_and_resumes(mesh, name, tmp_path):
    model, twin = pair(mesh)
    ours, theirs = (NEED_WHOLE[name](list(net.parameters())) for net in (model, twin))
    train(mesh, (model, twin), (ours, theirs), steps=2)
    autoshard.save(tmp_path, model, ours)
    model = pair(mesh, constraints={"*.weight": (Shard(1),)})[0]
    autoshard.load(tmp_path, model, ours := NEED_WHOLE[name](list(model.parameters())))
    train(mesh, (model, twin), (ours, theirs), steps=1)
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
def test_elementwise_optimizers_with_penalties_and_clipping_by_value(mesh):
    model, twin = pair(mesh)
    for make in ELEMENTWISE.values():
        optimizers = [make(list(net.parameters())) for net in (model, twin)]
        for _ in range(2):
            for net, optimizer in zip((model, twin), optimizers, strict=True):
                with quiet():
                    backward(mesh, net, lambda n: 1e-2 * sum(p.norm() ** 2 + p.abs().sum() for p in n.parameters()))
                    nn.utils.clip_grad_value_(net.parameters(), 0.05)
                    last(net).grad[last(net).grad.isnan()] = 0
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


EDITS = {
    "torch": lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.01),
    "one by one": lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.01, torch.inf, foreach=False),
    "python": python_clip,
    "rebinding": rebinding_clip,
    "rows": lambda net: (last(net).grad[1].zero_(), last(net).grad[6:].mul_(2)),
    "data": lambda net: last(net).data.sub_(last(net).flip(0).tanh(), alpha=0.1),
    "weights": lambda net: setattr(last(net), "data", nn.functional.normalize(last(net).data, dim=0)),
}


@pytest.mark.parametrize("name", EDITS)
@on_ranks(2)
def test_edits_between_backward_and_the_step(mesh, name):
    model, twin = pair(mesh)
    train(mesh, (model, twin), [torch.optim.SGD(net.parameters(), lr=1.0) for net in (model, twin)], EDITS[name])
    same(model, twin)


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
def test_a_compiled_step_of_a_stock_optimizer(mesh):
    model, twin = pair(mesh)
    ours, theirs = (torch.optim.AdamW(net.parameters(), eps=1e-3) for net in (model, twin))
    ours.step = torch.compile(ours.step, backend="eager")
    train(mesh, (model, twin), (ours, theirs), lambda net: nn.utils.clip_grad_norm_(net.parameters(), 0.01))
    same(model, twin)


@on_ranks(2)
def test_a_stock_optimizer_makes_no_python_call_for_its_ops_and_an_error_in_it_leaves_no_trace(mesh):
    model, twin, optimizer = trained(mesh, steps=1)
    with mock.patch.object(sharded_tensor, "_call", side_effect=sharded_tensor._call) as calls:
        backward(mesh, model)
        optimizer.step()
    assert not calls.call_args_list
    state = optimizer.state[last(model)]["momentum_buffer"]
    assert state.shape == last(twin).shape and len(state.to_local()) == 4
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: last(model).numel() / (last(model).numel() - last(twin).numel()))
    assert last(model).shape == last(twin).shape


@on_ranks(2)
def test_an_optimizer_with_raw_pointers_steps_on_the_shards(mesh, tmp_path):
    def step(self):
        for p in self.param_groups[0]["params"]:
            views = [(ctypes.c_float * p.numel()).from_address(t.data_ptr()) for t in (p, p.grad)]
            np.ctypeslib.as_array(views[0])[:] -= np.ctypeslib.as_array(views[1])
            self.state[p]["absmax"] = torch.ones(p.numel() // 4)

    model, twin = pair(mesh)
    backward(mesh, model)
    with refused("takes the address of 2.weight"):
        type("Unknown", (Custom,), {"step": step})([last(model)], None).step()
    model.zero_grad()
    step.__module__ = "bitsandbytes.optim.optimizer"
    ours, theirs = (type("SGD8bit", (Custom,), {"step": step})(net.parameters(), None) for net in (model, twin))
    train(mesh, (model, twin), (ours, theirs))
    same(model, twin)
    with refused("'absmax' for 2.weight belongs to one rank's shard"):
        autoshard.save(tmp_path, model, ours)
    ours.load_state_dict(torch.load(first_ranks(mesh, ours.state_dict())[0]))
    with refused("saved by another rank"):
        ours.step()


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_grad_scaler_skips_on_all_ranks_when_one_shard_overflows(mesh, fused):
    model, twin = pair(mesh)
    for net, batch in ((model, rows(mesh, X)), (twin, X)):
        scaler = torch.amp.GradScaler("cpu", 1024.0)
        optimizer = torch.optim.AdamW(net.parameters(), eps=1e-3, fused=fused)
        for index in range(4):
            scaler.scale(net(batch).sin().mean()).backward()
            last(net).grad[-1, 0] += torch.inf if index == 1 else 0
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert scaler.get_scale() == 512
    same(model, twin)


@on_ranks(2)
def test_loops_without_an_optimizer_and_with_a_closure(mesh):
    model, twin = pair(mesh)
    for net in (model, twin):
        backward(mesh, net)
        with torch.no_grad():
            for p in net.parameters():
                p -= 0.1 * p.grad

        def closure(net=net):
            net.zero_grad()
            (loss := net(rows(mesh, X) if net is model else X).sin().mean()).backward()
            return gather(mesh, loss).mean()

        torch.optim.LBFGS(net.parameters(), lr=0.1, max_iter=3).step(closure)
    same(model, twin)


@on_ranks(2)
def test_a_moving_average_follows_a_model_with_other_layouts(mesh):
    (model, twin), (average, its_twin) = pair(mesh), pair(mesh, constraints={"*.weight": (Shard(1),)})
    for source, target in ((model, average), (twin, its_twin)):
        update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)
        update(list(target.parameters()), list(source.parameters()), 1)
        for ours, theirs in zip(target.parameters(), source.parameters(), strict=True):
            ours.data.mul_(0.5).add_(theirs.data, alpha=0.5)
    same(average, its_twin)


@on_ranks(2)
def test_hooks_see_and_return_whole_gradients(mesh):
    twin = mlp()
    original, norms = copy.deepcopy(twin), {}
    for net in (original, twin):
        last(net).register_hook(lambda grad: grad - grad.mean(0))
    model = autoshard.auto_parallelize(original, mesh, backend="eager", constraints=LAYOUTS)
    for net in (model, twin):
        last(net).register_hook(lambda grad: grad * torch.arange(len(grad))[:, None])
        last(net).register_post_accumulate_grad_hook(lambda p, net=net: norms.update({net: p.grad.norm()}))
        backward(mesh, net)
    close(norms[model], norms[twin])
    step_both(model, twin)


@on_ranks(2)
def test_a_mask_made_from_a_weight_can_be_a_buffer_or_an_input(mesh):
    twin = Net(lambda m, x, scale: x @ (m.w * m.mask * scale), w=weight(8, 6), mask=torch.ones(8, 6))
    model = parallelize(twin, mesh, constraints={"w": (Shard(0),)})
    for _ in range(2):
        for net, batch in ((model, rows(mesh, X)), (twin, X)):
            net(batch, net.w.detach().abs()).sin().mean().backward()
            net.mask = (net.w.detach() > 0).float()
        step_both(model, twin)


class OwnInit(nn.Sequential):
    def init_weights(self):
        for layer in self:
            nn.init.trunc_normal_(layer.weight, std=layer.weight.shape[1] ** -0.5)
            layer.bias.data[1:].zero_()


@pytest.mark.parametrize("pipeline", [False, True])
@on_ranks(2)
def test_a_models_own_initialiser_and_any_optimizer_after_wrapping(mesh, pipeline):
    twin = OwnInit(*(nn.Linear(8, 8) for _ in range(4)))
    twin.register_forward_hook(lambda module, args, output: output.sin().mean())
    options = {"pipeline_axis": 0, "microbatches": 2} if pipeline else {"constraints": {"*": (Shard(0),)}}
    batch = X if pipeline else rows(mesh, X)
    model = parallelize(twin, mesh, batch, **options)
    for net in (model, twin):
        torch.manual_seed(3)
        net.init_weights()
    assert held_share(model) < 0.8
    same(model, twin)
    model.forward_backward(batch)
    twin(X).backward()
    close(*(nn.utils.clip_grad_norm_(net.parameters(), 0.01) for net in (model, twin)))
    for net in (model, twin):
        torch.optim.Adafactor(net.parameters()).step()
    same(model, twin)


@on_ranks(2)
def test_a_stand_in_for_a_parameter_must_be_sharded_alike(mesh):
    model, twin = pair(mesh)
    whole = {"2.weight": torch.randn(8, 16)}
    with refused("stands in for 2.weight is not sharded"):
        torch.func.functional_call(model, whole, rows(mesh, X))
    fitted = {"2.weight": torch.empty_like(last(model)).copy_(whole["2.weight"])}
    expected = torch.func.functional_call(twin, whole, X)
    close(torch.func.functional_call(model, fitted, rows(mesh, X)), rows(mesh, expected))


@on_ranks(2)
def test_gradients_add_up_under_a_dispatch_mode(mesh):
    model, twin = pair(mesh)
    for net in (model, twin):
        backward(mesh, net)
        assert last(net).grad.shape == (8, 16)
        with Watch():
            backward(mesh, net)
    step_both(model, twin)


@on_ranks(2)
def test_a_model_is_cast_after_wrapping(mesh):
    model, twin = pair(mesh)
    train_both(mesh, model, twin, X)
    train_both(mesh, model.double(), twin.double(), X.double())


@on_ranks(2)
def test_what_one_rank_does_alone_is_an_error_that_names_its_line(mesh):
    model, twin = pair(mesh, constraints=LAYOUTS | {"0.bias": (Shard(0),)})
    alone = (lambda: last(model).norm(), lambda: last(model).data[0].zero_(), lambda: last(model).grad.abs())
    for deed in alone:
        with model.no_sync():
            backward(mesh, model)
            backward(mesh, twin)
            with refused(rf"rank 0 is in .* at \S+test_shards.py:{deed.__code__.co_firstlineno}"):
                backward(mesh, model) if place(mesh) else deed()
    step_both(model, twin)


@on_ranks(2)
def test_a_rank_that_waits_in_vain_says_where(mesh):
    model, _ = pair(mesh)
    with mock.patch.object(store_barrier, "_SILENT_SECONDS", 0.1), quiet():
        if not place(mesh):
            with pytest.raises(
                autoshard.AutoshardWarning, match=r"waiting.* norm\(\) of 2.weight at \S+test_shards.py"
            ):
                last(model).norm()
        dist.barrier(mesh.get_group())


@on_ranks(2)
def test_a_step_on_some_ranks_only_and_replicas_that_part_are_noticed(mesh):
    model, _, optimizer = trained(mesh, steps=3)
    backward(mesh, model)
    optimizer.step()
    model.get_parameter("0.weight").to_local()[3, 3] += 0.1 * place(mesh)
    with refused("0.weight has come to differ"):
        backward(mesh, model)
    model.load_state_dict(model.full_state_dict() | {"0.weight": torch.ones(16, 8)})
    backward(mesh, model)
    if place(mesh):
        optimizer.step()
    with refused("only some have stepped"):
        backward(mesh, model)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        return None, ctx.saved_tensors[0].T @ grad


@on_ranks(2)
def test_an_autograd_function_and_a_factor_that_differ_by_rank(mesh):
    model, twin = pair(mesh)
    for net, x in ((model, rows(mesh, X)), (twin, X)):
        for w in (last(net), net.get_parameter("0.weight").T, net.get_parameter("0.bias")[:8]):
            (Product.apply(x, w).sin().mean() if w.ndim == 2 else (w.square() * x.mean()).sum()).backward()
        (last(net).square() * x.mean()).sum().backward()
    step_both(model, twin)


@on_ranks(2)
def test_backward_with_inputs_runs_hooks_and_checkpoints_on_whole_tensors(mesh):
    model, twin = pair(mesh)
    found, calls = [], []
    for net, x in ((model, rows(mesh, X)), (twin, X)):
        handle = torch.autograd.graph.register_multi_grad_hook(list(net.parameters()), calls.append)

        def loss(net=net, x=x):
            (y := net(x)).register_hook(lambda grad: grad * last(net).detach().norm())
            return checkpoint(lambda y: (y @ last(net)).tanh(), y, use_reentrant=False).mean()

        loss().backward(inputs=list(net.parameters()))
        assert len(calls) == len(found) + 1
        handle.remove()
        found.append(torch.autograd.grad((last(net) ** 3).sum(), list(net.parameters())[2:], materialize_grads=True))
    close([grad.full_tensor() for grad in found[0]], list(found[1]))
    step_both(model, twin)
    with pytest.raises(RuntimeError, match="differentiated twice"):
        torch.autograd.grad((last(model) ** 3).sum(), last(model), create_graph=True)


@on_ranks(2)
def test_a_write_to_a_view_between_forward_and_backward_is_noticed(mesh):
    model, _ = pair(mesh)
    loss = model(rows(mesh, X)).sum()
    with torch.no_grad():
        last(model)[0] = 1
    with refused("2.weight was changed between forward and backward"):
        loss.backward()


@on_ranks(2)
def test_a_method_that_steps_a_subclass_of_a_stock_optimizer_whose_state_is_reset(mesh):
    class Normalising(torch.optim.AdamW):
        def _init_group(self, group, *lists):
            for p in group["params"]:
                p.grad /= p.grad.norm()
            return super()._init_group(group, *lists)

    class Stepping(nn.Sequential):
        @torch.no_grad()
        def advance(self, optimizer):
            before = self[2](torch.ones(16))
            optimizer.step(lambda: self[2].weight.data_ptr() * 0)
            return self[2](torch.ones(16)) - before

    for kind in (Normalising, torch.optim.AdamW):
        twin = Stepping(*mlp())
        model = parallelize(twin, mesh, constraints=LAYOUTS)
        optimizers = {net: kind(net.parameters(), eps=0.1) for net in (model, twin)}
        for _ in range(2):
            backward(mesh, model), backward(mesh, twin)
            close(*(net.advance(optimizer) for net, optimizer in optimizers.items()))
            for net, optimizer in optimizers.items():
                optimizer.state[last(net)]["exp_avg"] = torch.ones(last(net).shape)
        same(model, twin)


PENALTIES = {
    "norm": lambda w: w.norm(),
    "mean": lambda w: w.square().mean(),
    "product": lambda w: (w @ w.T).sum(),
    "row": lambda w: w[0].sum(),
    "shape": lambda w: (X @ w).sin().mean(),
}


@pytest.mark.parametrize("name", PENALTIES)
@on_ranks(2)
def test_a_parameter_in_the_loss_outside_forward(mesh, name):
    model, twin = pair(mesh)
    for net in (model, twin):
        backward(mesh, net, lambda net: PENALTIES[name](last(net)) + PENALTIES[name](net.get_parameter("0.weight").T))
    step_both(model, twin)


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
