"""A repeated block is traced once, and the graph is still the model's. So is a graph with symbolic sizes."""

import dataclasses
import functools
import itertools
import random
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from autoshard import CostModel
from autoshard.capture.blocks.template import BlockTemplate
from autoshard.capture.call import CallReader, flatten_call
from autoshard.capture.state import find_slots
from autoshard.capture.trace import Tracer
from autoshard.errors import AutoshardError
from autoshard.graph.ir import freeze
from autoshard.graph.joint import copied
from autoshard.graph.sizes import concrete, size_hints, size_of, symbol
from autoshard.kernels.seeded import is_random
from autoshard.options import check_options
from tests.twins import Net, mlp, on_ranks, parallelize, refused, train_both

DEPTH = 4
SETTINGS = {"scale": 1.0}


def trace(model, *args, changing=None, options=None, **kwargs):
    """The dimension `changing` of each input gets the first symbol as its size."""
    options = {"cost_model": CostModel.preset("cpu"), **(options or {})}
    slots = find_slots(model, options.get("ignored_modules", ()))
    parameters = [(slot.names, slot.shape) for slot in slots if slot.kind == "parameter"]
    checked = check_options(options, (1,), ("dp",), parameters, ())
    reader = CallReader(model, checked)
    call = reader.describe(*reader.flatten(args, kwargs))
    if changing is not None:
        shapes = [(*a.shape[:changing], size_of(symbol(0)), *a.shape[changing + 1 :]) for a in call.arguments]
        arguments = [item._replace(shape=shape) for item, shape in zip(call.arguments, shapes, strict=True)]
        call = dataclasses.replace(call, arguments=tuple(arguments))
    return Tracer(model, slots, call, torch.device("cpu"), checked).capture()


def in_line(model, *args, **kwargs):
    """No call is left out while a hook on all modules has to see it."""
    with nn.modules.module.register_module_forward_hook(lambda *args: None):
        return trace(model, *args, **kwargs)


def listing(joint):
    names = {item.value: item.name for item in joint.inputs if item.kind != "constant"}

    def name(value):
        return names.setdefault(value, len(names))

    ops = [(n.target, freeze((n.args, n.kwargs, n.results), name), n.backward, n.origin) for n in joint.nodes]
    return [*ops, [names.get(value) for value in joint.results()]]


def check_against_eager(joint, model, *args, **kwargs):
    """Runs the graph op by op, and compares its first output and its gradients with the model's."""
    given = iter([*(slot.tensor for slot in find_slots(model)), *flatten_call(args, kwargs)[1]])
    values = {i.value: i.tensor if i.kind == "constant" else next(given).detach().clone() for i in joint.inputs}
    values |= {o.tangent: torch.full(o.tangent.shape, float(o.expected)) for o in joint.outputs if o.tangent}
    for node in joint.nodes:
        operands, keywords = node.bind([values[value] for value in node.operands])
        if flips := keywords.pop("transposed", None):
            operands = *operands[:-2], *(t.mT if flip else t for t, flip in zip(operands[-2:], flips, strict=True))
        made = node.target(*operands, **keywords)
        values.update(zip(node.results, [made] if node.slots is None else [made[n] for n in node.slots], strict=True))
    model.zero_grad()
    expected = model(*args, **kwargs)
    expected = getattr(expected, "loss", expected)
    expected.sum().backward()
    torch.testing.assert_close(values[joint.outputs[0].value], expected)
    gradients = {item.name: values.get(item.gradient) for item in joint.parameters}
    torch.testing.assert_close(gradients, {name: p.grad for name, p in model.named_parameters()})


class Layer(nn.Module):
    def __init__(self, index, body, width=6):
        super().__init__()
        self.index, self.body, self.scale = index, body, 1.0
        self.up, self.down = nn.Linear(4, width), nn.Linear(width, 4)
        self.register_buffer("total", torch.zeros(()))

    def mix(self, x):
        return x + self.down(torch.tanh(self.up(x))) * self.scale

    def forward(self, *args):
        return self.body(self, *args)


def chain(model, x):
    x = model.stem(x)
    for layer in model.layers:
        x = layer(x)
    return x


def stack(body=Layer.mix, outer=chain, depth=DEPTH):
    return Net(outer, stem=nn.Linear(4, 4), layers=nn.ModuleList(Layer(index, body) for index in range(depth)))


def changed(change, *args):
    model = stack(*args)
    change(model.layers)
    return model


def traced_layers(model, x, **kwargs):
    """The trace, and how many layers' Python ran in the run that was recorded."""
    runs = []

    def counted(tensor):
        runs.append(torch.fx.experimental.proxy_tensor.get_proxy_mode())
        return tensor.tanh()

    with mock.patch("torch.tanh", counted):
        captured = trace(model, x, **kwargs)
    return captured, runs.count(runs[-1])


def set_between(model, x):
    x = model.stem(x)
    for index, layer in enumerate(model.layers):
        SETTINGS["scale"] = 1.0 + index // 2
        x = layer(x)
    SETTINGS["scale"] = 1.0
    return x


def with_table(model, x):
    x, table = model.stem(x), model.stem.bias.exp()
    for layer in model.layers:
        x, table = layer(x, table)
    return x


def some_second_results(model, x):
    x, total = model.stem(x), 0
    for index, layer in enumerate(model.layers):
        x, second = layer(x)
        total = total + second if index % 2 else total
    return x + total


def by_closure(model, x):
    x = model.stem(x)
    for layer in model.layers:
        x = layer(x, lambda y, x=x: y * x)
    return x


def with_penalty(model, x):
    y = chain(model, x)
    (slope,) = torch.autograd.grad(y.sum(), model.stem.weight, create_graph=True)
    return y + slope.square().sum()


def some_without_grad(model, x):
    x = model.stem(x)
    for index, layer in enumerate(model.layers):
        with torch.set_grad_enabled(index % 2 == 0):
            y = layer(x)
        x = x + y
    return x


def keeps_its_input(model, x):
    first = x = model.stem(x) * 1
    for layer in model.layers:
        x = layer(x)
    return x + first


def hooks_a_gradient(layer, x):
    y = layer.mix(x)
    y.register_hook(lambda grad: grad * layer.index)
    return y


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.layer.index, None


def refer_to_first(layers):
    for index, layer in enumerate(layers):
        layer.first, layer.scale = [layers[0]], 1.0
        layer.factor = 1.0 + index


def own_functions(layers):
    for index, layer in enumerate(layers):
        layer.after = functools.partial(torch.mul, other=1.0 + index // 2)


def chosen_by(identify):
    chosen = set()
    model = stack(lambda layer, x: layer.mix(x) * (2 if identify(layer) in chosen else 1))
    chosen.add(identify(model.layers[2]))
    return model


def counting():
    numbers = itertools.cycle(range(DEPTH))
    return stack(lambda layer, x: layer.mix(x) + next(numbers))


def tie(layers):
    for layer in layers:
        layer.up = layers[0].up


# A model, and how many of its layers have to be traced.
CASES = {
    "alike": (stack, 1),
    "first input without a gradient": (lambda: nn.Sequential(*stack().layers), 2),
    "one is wider": (lambda: changed(lambda layers: layers.insert(1, Layer(9, Layer.mix, width=8))), 2),
    "alternating settings": (lambda: changed(lambda layers: [setattr(m, "scale", 2.0) for m in layers[::2]]), 2),
    "index is read": (lambda: stack(lambda layer, x: layer.mix(x) / (layer.index + 1)), DEPTH),
    "one is frozen": (lambda: changed(lambda layers: layers[2].requires_grad_(False)), 2),
    "one is hooked": (lambda: changed(lambda layers: layers[2].up.register_forward_hook(lambda m, x, y: 2 * y)), 2),
    "one lacks a bias": (lambda: changed(lambda layers: setattr(layers[3].up, "bias", None)), 2),
    "shared weights": (lambda: changed(tie), 1),
    "one layer called again": (lambda: changed(lambda layers: layers.append(layers[0])), 1),
    "unused weights": (lambda: changed(lambda layers: [m.add_module("idle", nn.Linear(2, 2)) for m in layers]), 1),
    "own functions": (lambda: changed(own_functions, lambda layer, x: layer.after(layer.mix(x))), 2),
    "a global changes between": (lambda: stack(lambda layer, x: layer.mix(x) * SETTINGS["scale"], set_between), 2),
    "a table is passed on": (lambda: stack(lambda layer, x, t: (layer.mix(x) * t, t), with_table), 1),
    "some results unused": (lambda: stack(lambda m, x: (m.mix(x), m.up(x)[..., :4] + 1), some_second_results), 2),
    "some without grad": (lambda: stack(outer=some_without_grad), 2),
    "checkpointed inside": (lambda: stack(lambda layer, x: checkpoint(layer.mix, x, use_reentrant=False)), 1),
    "tensor by closure": (lambda: stack(lambda layer, x, f: f(layer.mix(x)), by_closure), DEPTH),
    "gradient in forward": (lambda: stack(outer=with_penalty), DEPTH),
    "changes its input": (lambda: stack(lambda layer, x: layer.mix(x.add_(1) * 1), keeps_its_input), DEPTH),
    "changes a buffer": (lambda: stack(lambda layer, x: layer.mix(x) + layer.total.data.add_(1)), DEPTH),
    "returns a view of its input": (lambda: stack(lambda layer, x: (layer.mix(x), x[:]), some_second_results), DEPTH),
    "hooks a gradient": (lambda: stack(hooks_a_gradient), DEPTH),
    "backward reads the layer": (lambda: stack(lambda layer, x: Scaled.apply(layer.mix(x), layer)), DEPTH),
    "reads the first layer": (lambda: changed(refer_to_first, lambda m, x: m.mix(x) * m.first[0].factor), 2),
    "reads its dict": (lambda: stack(lambda layer, x: layer.mix(x) * layer.__dict__["index"]), DEPTH),
    "chosen by identity": (lambda: chosen_by(lambda layer: layer), 2),
    "chosen by id": (lambda: chosen_by(lambda layer: id(layer)), DEPTH),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_layers_are_traced_once_only_if_they_do_the_same(name):
    make, distinct = CASES[name]
    model, x = make(), torch.randn(2, 3, 4)
    captured, traced = traced_layers(model, x)
    check_against_eager(captured.joint, model, x)
    assert traced == distinct
    assert {node.origin.block for node in captured.joint.nodes} - {0} == set(
        range(1, len(getattr(model, "layers", model)) + 1)
    )


@pytest.mark.parametrize("make", [counting, lambda: stack(lambda layer, x: layer.mix(x) + random.random())])
def test_a_layer_that_draws_a_number_is_refused(make):
    with refused("would not repeat"):
        trace(make(), torch.randn(2, 4))


def test_each_layer_still_writes_to_a_list():
    log = []
    captured = trace(stack(lambda layer, x: log.append(x.mean()) or layer.mix(x)), torch.randn(2, 4))
    assert not log
    captured.effects.apply(list(range(1 + DEPTH)), (), {}, ())
    assert log == list(range(1, 1 + DEPTH))


@pytest.mark.parametrize("depth", [DEPTH, 12])
def test_a_change_to_a_layer_that_was_not_traced_is_noticed(depth):
    model = stack(depth=depth)
    captured, traced = traced_layers(model, torch.randn(2, 4))
    model.layers[-1].index = 99
    assert traced == 1 and captured.settings.unchanged()
    with model.layers[-1].down.register_forward_hook(lambda *args: None):
        assert not captured.settings.unchanged()
    model.layers[-1].scale = 2.0
    assert not captured.settings.unchanged() and captured.settings.changed == f"layers.{depth - 1}.scale"


def test_each_copy_has_its_own_dropout():
    captured, traced = traced_layers(stack(lambda layer, x: layer.mix(x) * torch.rand(4)), torch.randn(2, 4))
    assert traced == 1
    assert [node.origin.block for node in captured.joint.nodes if is_random(node)] == [1, 2, 3, 4]


def test_layers_are_copied_beside_an_ignored_module_and_traced_around_one():
    model, x = stack(), torch.randn(2, 4)
    assert traced_layers(model, x, options={"ignored_modules": [model.stem]})[1] == 1
    model = changed(
        lambda layers: [m.add_module("last", nn.Linear(4, 4)) for m in layers], lambda m, x: m.last(m.mix(x))
    )
    captured, traced = traced_layers(model, x, options={"ignored_modules": [layer.last for layer in model.layers]})
    assert traced == DEPTH
    assert [call.name for call in captured.joint.ignored] == [f"layers.{index}.last" for index in range(DEPTH)]


def test_blocks_are_layers_and_not_their_stages():
    stages = nn.Sequential(*(nn.Sequential(*stack(depth=depth).layers) for depth in (2, 3)))
    joint = trace(stages, torch.randn(2, 4)).joint
    assert len({node.origin.block for node in joint.nodes} - {0}) == 5
    assert not any(node.origin.block for node in trace(stages, torch.randn(2, 4), options={"fold": False}).joint.nodes)


KEPT = {}
INDEXED = {  # by name: what a block does with its index, and how many blocks run. The first always does
    "passes it on": (lambda m, x: (lambda index: x)(m.layer_idx), 2),
    "compares it": (lambda m, x: x * 2 if m.layer_idx >= 2 else x, 3),
    "computes with it": (lambda m, x: x / float(1 + m.layer_idx) * m.layer_idx, DEPTH),
    "indexes by it": (lambda m, x: x * [1, 2, 3, 4][m.layer_idx] + x[:, m.layer_idx, None], DEPTH),
    "formats it": (lambda m, x: x * int(f"{m.layer_idx}") if isinstance(m.layer_idx, int) else x, DEPTH),
    "makes a tensor of it": (lambda m, x: x + torch.full_like(x, m.layer_idx), None),
    "asks for its type": (lambda m, x: x * 2 if type(m.layer_idx) is int else x, None),
    "keeps it": (lambda m, x: KEPT.update({m.layer_idx: 1}) or x, None),
}


@pytest.mark.parametrize("use", INDEXED)
def test_blocks_are_copies_as_far_as_their_index_makes_no_difference(use):
    function, runs = INDEXED[use]
    blocks = [Net(lambda m, x: function(m, m.net(x)), net=mlp(4, 4), layer_idx=index) for index in range(DEPTH)]
    model, x = nn.Sequential(*blocks), torch.randn(2, 4)
    with mock.patch.object(BlockTemplate, "run", autospec=True, side_effect=BlockTemplate.run) as traced:
        check_against_eager(trace(model, x).joint, model, x)
    assert runs is None or len({call.args[0].block for call in traced.call_args_list}) == runs
    assert all(type(key) is int for key in KEPT)


@pytest.mark.parametrize("join_batches", [True, False])
@on_ranks(2)
def test_blocks_are_copies_also_when_the_model_was_wrapped_without_examples(mesh, join_batches):
    twin, x = nn.Sequential(*(mlp() for _ in range(DEPTH))), torch.randn(4, 8)
    model = parallelize(twin, mesh, join_batches=join_batches, param_fraction=0.6)
    with mock.patch.object(BlockTemplate, "run", autospec=True, side_effect=BlockTemplate.run) as traced:
        train_both(mesh, model, twin, x, steps=2)
    assert traced.call_count == 3  # the second in both runs, and the first, whose input needs no gradient
    assert model._engine.builder.traces == 1


def test_a_hook_on_one_result_of_a_block_sees_the_gradient_that_comes_through_another():
    def outer(model, x):
        x = model.stem(x)
        for layer in model.layers:
            inner, x = layer(x)
            inner.register_hook(lambda grad: grad / 2)
            x = x + inner
        return x

    model, x = stack(lambda layer, x: (inner := layer.mix(x), inner.sin()), outer), torch.randn(2, 4)
    check_against_eager(trace(model, x).joint, model, x)


def decoder(name, **fields):
    fields |= {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 8}
    config = getattr(transformers, f"{name}Config")(**fields, num_key_value_heads=1, num_hidden_layers=DEPTH)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def tokens(length):
    ids = torch.randint(32, (2, length))
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("training", [True, False])
def test_layers_that_keep_a_recurrent_state_in_the_cache_are_traced_once(training):
    model, batch = decoder("Mamba", state_size=4, residual_in_fp32=False, use_cache=True), tokens(3)
    model.train(training)
    with torch.set_grad_enabled(training):
        with mock.patch.object(BlockTemplate, "run", autospec=True, side_effect=BlockTemplate.run) as traced:
            stamped = trace(model, use_cache=True, **batch)
        assert traced.call_count == 2  # runs of forward
        expected = in_line(model, use_cache=True, **batch)
    assert [(o.name, o.value.shape) for o in stamped.joint.outputs] == [
        (o.name, o.value.shape) for o in expected.joint.outputs
    ]
    if training:
        assert sorted(map(repr, stamped.joint.nodes)) == sorted(map(repr, expected.joint.nodes))


@pytest.mark.parametrize("use", ["training", "inference", "checkpointing"])
def test_alternating_windows_with_a_cache_give_the_graph_that_tracing_each_layer_gives(use):
    kinds = ["sliding_attention", "full_attention"] * 2
    model, batch = decoder("Qwen2", use_sliding_window=True, sliding_window=4, layer_types=kinds), tokens(6)
    if use == "checkpointing":
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    attention = mock.patch(
        "torch.nn.functional.scaled_dot_product_attention", wraps=nn.functional.scaled_dot_product_attention
    )
    with torch.set_grad_enabled(use != "inference"), attention as calls:
        stamped = trace(model, **batch)
        assert calls.call_count == 2 * 2  # kinds of layer, and runs of forward
        traced = in_line(model, **batch)
    for ours, theirs in zip(listing(stamped.joint), listing(traced.joint), strict=True):
        assert ours == theirs


def test_a_symbolic_graph_holds_until_its_window_is_too_short():
    model = decoder("Mistral", sliding_window=10, use_cache=False)
    with size_hints([5]):
        captured = trace(model, **tokens(5), changing=1)
    assert all(
        n.argument("mask") is None for n in captured.joint.nodes if n.target is torch.ops.autoshard.attention.default
    )
    with size_hints([10]):
        assert captured.holds()
        check_against_eager(copied(captured.joint, concrete), model, **tokens(10))
    with size_hints([11]):
        assert not captured.holds()


def test_a_branch_on_a_size_becomes_a_guard():
    model = stack(lambda layer, x: layer.mix(x) / x.shape[1] if x.shape[1] < 8 else x)
    with size_hints([3]):
        captured = trace(model, torch.randn(2, 3, 4), changing=1)
    with size_hints([7]):
        assert captured.holds()
        check_against_eager(copied(captured.joint, concrete), model, torch.randn(2, 7, 4))
    with size_hints([8]):
        assert not captured.holds()


@pytest.mark.parametrize("leak", ["returned", "assigned", "logged"])
def test_a_symbolic_size_does_not_get_out_of_forward(leak):
    log = []

    def forward(model, x):
        if leak == "assigned":
            model.length = x.shape[1]
        if leak == "logged":
            log.append(x.shape)
        return model.linear(x), x.shape[1] if leak == "returned" else 0

    model = Net(forward, linear=nn.Linear(4, 4))
    with size_hints([3]), pytest.raises(AutoshardError, match="number that changes"):
        trace(model, torch.randn(2, 3, 4), changing=1)
    assert not log and not hasattr(model, "length")
