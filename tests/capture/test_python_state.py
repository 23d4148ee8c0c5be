"""A program serves only while what forward read stays the same, and what forward leaves behind is real."""

import argparse
import contextvars
import dataclasses
import functools
import queue
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autoshard
from tests.twins import (
    FreeLinks,
    Net,
    close,
    mlp,
    on_ranks,
    parallelize,
    place,
    quiet,
    random_costs,
    refused,
    rows,
    step_both,
    train_both,
    verify,
)

RATE = 1.0
sizes = None  # named like an attribute that forward reads
OPTIONS = argparse.Namespace(loss={"rate": 1.0})


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1.0


class Table(dict):
    __getattr__ = dict.__getitem__


class Schedule:
    rate = 1.0

    def __init__(self):
        self.steps, self.unread = [Slotted()], 0

    def __call__(self):
        return self.steps[-1].rate

    def __getitem__(self, index):
        return RATE

    @property
    def twice(self):
        return 2 * self.steps[0].rate


class Reversal(torch.autograd.Function):
    rate = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -Reversal.rate * grad


def global_rate():
    return RATE


def set_global(value):
    global RATE
    RATE = value


def cell():
    rate = 1.0

    def change(value):
        nonlocal rate
        rate = value

    return (lambda: rate), change


def gpt2_config():
    import transformers

    return transformers.GPT2Config(n_embd=1)


# How the value starts, how forward reads it, and how it is changed.
WAYS = {
    "slots": (Slotted, lambda c: c.rate, lambda m, v: setattr(m.c, "rate", v)),
    "dict subclass": (lambda: Table(a=Table(rate=1.0)), lambda c: c.a.rate, lambda m, v: m.c["a"].update(rate=v)),
    "numpy scalar": (lambda: np.float32(1), float, lambda m, v: setattr(m, "c", np.float32(v))),
    "numpy array": (lambda: np.ones(2), lambda c: float(c[1]), lambda m, v: m.c.fill(v)),
    "callable": (Schedule, lambda c: c(), lambda m, v: m.c.steps.append(Slotted(v))),
    "property": (Schedule, lambda c: c.twice, lambda m, v: setattr(m.c.steps[0], "rate", v)),
    "partial": (lambda: functools.partial(max, [0.0]), lambda c: c(), lambda m, v: m.c.args[0].__setitem__(0, v)),
    "class default": (Schedule, lambda c: c.rate, lambda m, v: setattr(Schedule, "rate", v)),
    "class": (Schedule, lambda c: type(c).rate, lambda m, v: setattr(Schedule, "rate", v + 1)),
    "namespace": (types.SimpleNamespace, lambda c: getattr(c, "rate", 1.0), lambda m, v: setattr(m.c, "rate", v)),
    "global": (int, lambda c: global_rate(), lambda m, v: set_global(v)),
    "global options": (int, lambda c: OPTIONS.loss["rate"], lambda m, v: OPTIONS.loss.update(rate=v)),
    "closure": (cell, lambda c: c[0](), lambda m, v: m.c[1](v)),
    "alias": (gpt2_config, lambda c: c.hidden_size, lambda m, v: setattr(m.c, "n_embd", int(v))),
    "proxy": (lambda: weakref.proxy(OPTIONS), lambda c: c.rate, lambda m, v: setattr(OPTIONS, "rate", v)),
    "thread": (threading.local, lambda c: c.rate, lambda m, v: setattr(m.c, "rate", v)),
    "context": (lambda: contextvars.ContextVar("rate"), lambda c: c.get(), lambda m, v: m.c.set(v)),
    "operator": (Schedule, lambda c: c[0], lambda m, v: set_global(v + 7)),
    "tensor in a list": (lambda: [torch.ones(())], lambda c: c[0], lambda m, v: m.c.__setitem__(0, torch.tensor(v))),
}  # fmt: skip


@pytest.mark.parametrize("way", WAYS)
@on_ranks(2)
def test_a_change_to_what_forward_read_gets_a_new_program(mesh, way):
    start, read, change = WAYS[way]
    twin, x = Net(lambda m, x: m.net(x) * read(m.c), net=mlp()), torch.randn(4, 8)
    model = parallelize(twin, mesh)
    model.c, twin.c = start(), start()
    for count, value in enumerate((5.0, 2.0, 3.0), 1):
        change(model, value)
        change(twin, value)
        for _ in range(2):
            close(model(rows(mesh, x)), rows(mesh, twin(x)))
        assert model._engine.builder.traces == count


@on_ranks(2)
def test_what_backward_reads_and_a_parameters_attributes_count_too(mesh):
    twin = Net(lambda m, x: Reversal.apply(m.net(x)) * getattr(m.net[0].bias, "factor", 1.0), net=mlp())
    model = parallelize(twin, mesh, param_fraction=0.5)
    for Reversal.rate, factor in ((1.0, None), (0.5, None), (0.5, 2.0), (0.5, 3.0)):
        for net in (model, twin) if factor else ():
            net.net[0].bias.factor = factor
        train_both(mesh, model, twin, torch.randn(4, 8))
    verify(twin, mesh, torch.randn(4, 8))


@on_ranks(2)
def test_what_forward_did_not_read_and_equal_values_need_no_new_program(mesh):
    twin = Net(lambda m, x: m.net(x) * m.c() * m.sizes[0] * m.t, net=mlp(), c=Schedule())
    model, x = parallelize(twin, mesh), torch.randn(2, 8)
    for step in range(4):
        model.c.unread, model.sizes, model.t = step, [float("2"), {}], torch.tensor(float(step))
        model.net[0].weight.seen = globals()["sizes"] = step
        close(model(x), twin.net(x) * 2 * step)
    assert model._engine.builder.traces == 1
    model.t.fill_(place(mesh))
    with refused("The tensor t differs between ranks"):
        model(x)
    model.t = torch.tensor(float(place(mesh)))
    with refused("The tensor t differs between ranks"):
        model(x)


@on_ranks(2)
def test_a_change_that_gives_the_same_graph_compiles_nothing_and_an_argument_is_guarded_too(mesh):
    def backend(module, inputs):
        compiled.append(module)
        return module

    compiled, dropout, x = [], nn.Dropout(0.0), torch.ones(2, 8)
    twin = Net(lambda m, x, after: after(x) * torch.tensor([m.rate]) * (2 if m.step < 9 else 3), step=0)
    model = parallelize(twin, mesh, backend=backend)
    for model.step in range(3):
        model.rate = 1.0 + model.step
        close(model(x, dropout), 2 * model.rate * x)
    assert len(compiled) == 1
    dropout.p = 1.0
    close(model(x, dropout), 0 * x)


@on_ranks(2)
def test_a_flag_that_forward_flips_is_honoured(mesh):
    def forward(m, x):
        if not m.ready:
            m.shift.copy_(-x.mean(0))
            m.ready = True
        m.state["side"] = "left" if m.state["side"] == "right" else "right"
        return m.net(x + m.shift) * len(m.state["side"])

    twin = Net(forward, net=mlp(), shift=torch.zeros(8), ready=False, state={"side": "left"})
    with quiet():
        model = parallelize(twin, mesh, torch.zeros(2, 8))
        assert not model.ready
        for _ in range(3):
            train_both(mesh, model, twin, torch.randn(4, 8), tolerance=2e-4)
    assert (model.ready, model.state) == (True, twin.state)


def appends(m, x):
    m.losses.append(m.net(x).square().mean())
    return m.net(x)


def adds_up(m, x):
    m.total = m.total + m.net(x).square().mean()
    return m.net(x)


def nests(m, x):
    m.net[0].stats = {"rows": (m.net(x).square(), "text")}
    return m.net(x)


LEFT = {
    "list": (appends, {"losses": []}, lambda m: sum(m.losses), lambda m: m.losses.clear()),
    "sum": (adds_up, {"total": 0.0}, lambda m: m.total, lambda m: setattr(m, "total", 0.0)),
    "buffer": (adds_up, {"total": torch.zeros(())}, lambda m: m.total, lambda m: setattr(m, "total", torch.zeros(()))),
    "new list": (appends, {"losses": []}, lambda m: sum(m.losses), lambda m: setattr(m, "losses", [])),
    "nested": (nests, {}, lambda m: m.net[0].stats["rows"][0].mean(), lambda m: None),
}


@pytest.mark.parametrize("way", LEFT)
@on_ranks(2)
def test_a_loss_left_on_a_module_has_its_gradient_also_over_two_calls(mesh, way):
    forward, members, read, reset = LEFT[way]
    twin, x = Net(forward, net=mlp(), **members), torch.randn(2, 4, 8)
    with quiet():
        model = parallelize(twin, mesh, param_fraction=0.5)
        for _ in range(3):
            for net, parts in ((model, [rows(mesh, part) for part in x]), (twin, x)):
                (sum(net(part).sin().mean() for part in parts) + read(net)).backward()
                reset(net)
            step_both(model, twin)
    assert model._engine.builder.traces <= 2


@on_ranks(2)
def test_a_growing_history_and_a_hook_that_comes_and_goes_need_no_new_programs(mesh):
    model, x, seen = parallelize(Net(appends, net=mlp(), losses=[]), mesh), torch.randn(2, 8), []
    for step in range(1, 5):
        with model.net.register_forward_hook(lambda module, args, result: seen.append(result.detach())):
            close(model(step * x), seen[-1])
        assert (len(model.losses), len(seen)) == (step, 2 * step)
    assert model._engine.builder.traces == 1


@on_ranks(2)
def test_state_that_advances_out_of_sight_is_refused(mesh):
    for state, read in [
        (iter(range(1, 99)), next),
        (np.random.default_rng(0), lambda c: c.random()),
        (np.zeros(1), lambda c: float(np.add(c, 1, out=c)[0])),
    ]:
        with refused(" c, which a compiled step would not repeat"):
            parallelize(Net(lambda m, x, read=read: x * read(m.c), c=state), mesh, torch.ones(2, 8))


@on_ranks(2)
def test_state_that_forward_carries_from_call_to_call_keeps_its_rows(mesh):
    def forward(m, x):
        m.hidden = m.cell(x, m.hidden)
        m.mean = 0.5 * m.mean + m.hidden.mean()  # which nobody detaches
        return m.hidden

    twin = Net(forward, cell=nn.GRUCell(8, 8), hidden=None, mean=torch.zeros(()))
    model, means = parallelize(twin, mesh, param_fraction=0.5), []
    for _ in range(4):
        train_both(mesh, model, twin, torch.randn(4, 8))
        model.hidden, twin.hidden = model.hidden.detach(), twin.hidden.detach()
        means.append((model.mean, twin.mean))
    close(*zip(*means, strict=True))
    assert model._engine.builder.traces == 2


@on_ranks(2)
def test_tensors_that_leave_through_hooks(mesh):
    twin, x = mlp(), torch.randn(4, 8)
    model = parallelize(twin, mesh, param_fraction=0.5)

    class Recorder:
        def hook(self, module, args, result):
            self.features = result

    recorders, outputs = (Recorder(), Recorder()), ([], [])
    for net, recorder, seen in zip((model, twin), recorders, outputs, strict=True):
        net.get_submodule("0").register_forward_hook(recorder.hook)
        net.get_submodule("1").register_forward_hook(lambda module, args, result, seen=seen: seen.append(result))
    for _ in range(2):
        for net, batch, recorder, seen in zip((model, twin), (rows(mesh, x), x), recorders, outputs, strict=True):
            (net(batch).mean() + recorder.features.sin().mean() + seen.pop().square().mean()).backward()
        step_both(model, twin)

    line, grads = queue.Queue(), []
    model.get_submodule("2").register_forward_hook(lambda module, args, result: line.put(result))
    model(rows(mesh, x))
    escaped = line.get()
    assert "no values" in repr(escaped)
    with refused("through a hook"):
        escaped.sum()
    model.get_submodule("2").register_full_backward_hook(lambda module, inputs, outputs: grads.append(outputs[0]))
    with refused("backward hook.*grads"):
        model(rows(mesh, x))
    assert not grads


@on_ranks(2)
def test_a_tensor_in_a_closure_that_differs_between_ranks_is_refused(mesh):
    outside = torch.ones(8) + place(mesh)
    with refused("differs between ranks, and is neither an input nor a buffer"):
        parallelize(Net(lambda m, x: x * outside), mesh, torch.ones(2, 8))


def noisy(m, x):
    q = F.dropout(m.net(x), 0.3).view(len(x), 4, 2, 4).transpose(1, 2)
    return F.dropout(F.scaled_dot_product_attention(q, q, q, dropout_p=0.3), 0.3) + torch.randn_like(q)


@pytest.mark.parametrize(("seed", "first"), [(None, False), (1, True), (2, False), (3, True)])
@on_ranks(2, 2)
def test_one_seed_gives_the_same_draws_with_and_without_gradients(mesh, seed, first):
    costs = FreeLinks.preset("cpu") if seed is None else random_costs(seed)
    model, x, results = parallelize(Net(noisy, net=mlp()), mesh, cost_model=costs), torch.randn(2, 4, 8), []
    for grad in (first, not first):
        torch.manual_seed(7)
        with torch.set_grad_enabled(grad):
            results.append(model(x))
    close(*results)
    assert not torch.equal(results[0], model(x)) and isinstance(model.plan, autoshard.Plan)
