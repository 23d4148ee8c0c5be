"""Python values that only backward reads, and Python state that a compiled step could not repeat."""

import itertools
import os
import random
import time
import types
from unittest import mock

import numpy as np
import pytest
import torch

from tests.twins import Net, beside_ddp, close, mlp, on_ranks, parallelize, place, refused, rows, step_both, train_both

SCHEDULE = {"scale": 1.0}


class Reverse(torch.autograd.Function):
    scale = 1.0

    @staticmethod
    def forward(ctx, x, holder=None):
        ctx.holder = holder
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -(ctx.holder or Reverse).scale * grad, None


def hooked(hook):
    def forward(s, x):
        hidden = s.a(x)
        hidden.register_hook(lambda grad: hook(s, grad))
        return s.b(hidden)

    return forward


def module_hooked(model):
    model.b.register_full_backward_hook(lambda module, inputs, outputs: (module.scale * inputs[0],))
    return model


READERS = {  # a model, and what sets the value that its backward reads
    "a tensor's hook": (hooked(lambda s, grad: s.scale * grad), lambda s, n: setattr(s, "scale", n)),
    "a global": (hooked(lambda s, grad: SCHEDULE["scale"] * grad), lambda s, n: SCHEDULE.update(scale=n)),
    "a class": (lambda s, x: s.b(Reverse.apply(s.a(x))), lambda s, n: setattr(Reverse, "scale", n)),
    "a context": (lambda s, x: s.b(Reverse.apply(s.a(x), s.knob)), lambda s, n: setattr(s.knob, "scale", n)),
    "a module's hook": (lambda s, x: s.b(s.a(x)), lambda s, n: setattr(s.b, "scale", n)),
}


def reader(name):
    model = Net(READERS[name][0], a=mlp(), b=mlp(), knob=types.SimpleNamespace())
    READERS[name][1](model, 1.0)
    return module_hooked(model) if name == "a module's hook" else model


@pytest.mark.parametrize("name", READERS)
@on_ranks(2)
def test_a_value_that_is_set_before_forward(mesh, name):
    twin, x = reader(name), torch.randn(4, 8)
    parallel = parallelize(twin, mesh, param_fraction=0.6)
    for scale in (0.0, 0.5, 0.5):
        for model in (parallel, twin):
            READERS[name][1](model, scale)
        train_both(mesh, parallel, twin, x)
    loss = parallel(rows(mesh, x)).sum()
    READERS[name][1](parallel, 2.0)
    with refused("was changed after forward"):
        loss.backward()
    assert all(p.grad is None for p in parallel.parameters())


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", READERS)
@on_ranks(2)
def test_a_value_that_is_set_after_forward_with_own_batches(mesh, name):
    twin, x = reader(name), torch.randn(4, 8)
    parallel = parallelize(twin, mesh, param_fraction=0.6, join_batches=False)
    for scale in (0.5, 2.0):
        for model, given in ((parallel, rows(mesh, x)), (twin, x)):
            READERS[name][1](model, 1.0)
            loss = model(given).sin().mean()
            READERS[name][1](model, scale)
            loss.backward()
        step_both(parallel, twin)


def count(s):
    s.steps += 1
    return min(1.0, s.steps / 4)


def count_globally(s):
    SCHEDULE["scale"] += 1
    return SCHEDULE["scale"]


def seed_torch(s):
    torch.manual_seed(3)
    return 2.0


CHANGING = {
    "a counter": count,
    "a new generator": lambda s: random.Random().random() * 0 + np.random.default_rng().random() * 0 + 1,
    "random": lambda s: random.random(),
    "a global counter": count_globally,
    "numpy": lambda s: np.random.rand(),
    "a generator of its own": lambda s: s.generator.random(),
    "an iterator": lambda s: next(s.numbers),
    "a list": lambda s: s.queue.pop(),
    "torch's seed": seed_torch,
}


def changing(name):
    random.seed(1), np.random.seed(1), SCHEDULE.update(scale=1.0)
    state = {"steps": 0, "generator": np.random.default_rng(1), "numbers": itertools.count(1), "queue": [1.0, 2.0, 3.0]}
    return Net(lambda s, x: s.net(x) * CHANGING[name](s), net=mlp(), **state)


@pytest.mark.parametrize("name", CHANGING)
@on_ranks(2)
def test_state_that_forward_advances_is_refused_or_repeated(mesh, name):
    twin, x = changing(name), torch.randn(2, 8)
    with refused("join_batches=False"):
        parallelize(twin, mesh)(x)
    assert random.random() == random.Random(1).random()
    parallel, found = parallelize(twin, mesh, join_batches=False, param_fraction=0.6), []
    for model in (parallel, twin):
        changing(name)
        found.append([model(x).detach() for _ in range(3)])
    close(*found)


@pytest.mark.parametrize("draw", ["urandom", "numpy", "time"])
@on_ranks(2)
def test_values_from_the_system_are_new_in_each_call(mesh, draw):
    draws = {"urandom": lambda: int.from_bytes(os.urandom(3)) / 2**24, "time": lambda: time.time() % 1}
    function = draws.get(draw, lambda: torch.from_numpy(np.random.default_rng().normal(size=8)).float())
    model, x = Net(lambda s, x: s.net(x) + function(), net=mlp()), torch.randn(2, 8)
    with refused("join_batches=False"):
        parallelize(model, mesh)(x)
    parallel = parallelize(model, mesh, join_batches=False)
    assert not torch.equal(parallel(x), parallel(x))


@on_ranks(2)
def test_a_seeded_generator_inside_forward_is_a_constant(mesh):
    twin = Net(lambda s, x: s.net(x) + np.random.default_rng(5).random() + random.Random(5).random(), net=mlp())
    train_both(mesh, parallelize(twin, mesh), twin, torch.randn(4, 8), steps=2)


@on_ranks(2)
def test_an_environment_variable_is_guarded(mesh):
    twin = Net(lambda s, x: s.net(x) * float(os.getenv("TEST_SCALE", "1")), net=mlp())
    parallel = parallelize(twin, mesh)
    for variables in ({}, {"TEST_SCALE": "3"}):
        with mock.patch.dict(os.environ, variables):
            train_both(mesh, parallel, twin, torch.randn(4, 8))


@on_ranks(2)
def test_an_attribute_of_an_input_is_refused(mesh):
    parallel, x = parallelize(Net(lambda s, x: s.net(x) * getattr(x, "gain", 1), net=mlp()), mesh), torch.randn(2, 8)
    parallel(x)
    x.gain = 2
    with refused("attribute gain of an input"):
        parallel(x)


@pytest.mark.parametrize("way", ["inputs", "grad"])
@on_ranks(2)
def test_chosen_gradients_in_a_call_with_eager_parts(mesh, way):
    model = Net(lambda s, x: s.b(s.a(x) if x.abs().max() < 1e9 else x), a=mlp(), b=mlp())
    parallel, ddp = beside_ddp(model, mesh)
    whole = torch.randn(4, 8)
    ours, theirs = parallel(rows(mesh, whole)).sin().mean(), ddp.module(whole).sin().mean()
    for loss, chosen in ((ours, list(parallel.a.parameters())), (theirs, list(ddp.module.a.parameters()))):
        if way == "inputs":
            loss.backward(inputs=chosen)
        else:
            for parameter, gradient in zip(chosen, torch.autograd.grad(loss, chosen), strict=True):
                parameter.grad = gradient
    step_both(parallel, ddp.module)


@on_ranks(2)
def test_the_remedy_for_a_graphs_edges_works(mesh):
    twin = Net(lambda s, x, edges: s.net(x).index_add(0, edges[1], x[edges[0]]), net=mlp())
    torch.manual_seed(place(mesh))
    x, edges = torch.randn(5, 8), torch.randint(5, (2, 7))
    with refused("Pass join_batches=False"):
        parallelize(twin, mesh)(x, edges)
    close(parallelize(twin, mesh, join_batches=False)(x, edges), twin(x, edges))


@on_ranks(2)
def test_a_dict_among_the_arguments_that_a_hook_reads(mesh):
    def forward(s, x, state):
        hidden = s.a(x)
        hidden.register_hook(lambda grad: state["scale"] * grad)
        return s.b(hidden)

    twin, x = Net(forward, a=mlp(), b=mlp()), torch.randn(4, 8)
    with refused("reads state"):
        parallelize(twin, mesh)(x, {"scale": 1.0})
    parallel = parallelize(twin, mesh, join_batches=False)
    for model, given in ((parallel, rows(mesh, x)), (twin, x)):
        loss = model(given, state := {"scale": 1.0}).sin().mean()
        state["scale"] = -3.0
        loss.backward()
    step_both(parallel, twin)
