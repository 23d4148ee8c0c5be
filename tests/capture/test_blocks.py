"""Repeated blocks are lowered and compiled once, and the results are still those of one process."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import autoshard
from tests.late import late_collectives
from tests.planner.test_memory import Peak
from tests.twins import FreeLinks, close, on_ranks, parallelize, random_costs, rows, step_both, train_both, verify

SHARDED = {"constraints": {"*": (Shard(0),)}}


class Layer(nn.Module):
    def __init__(self, width=8, hidden=16, scale=1.0, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.scale, self.dropout = scale, dropout

    def forward(self, x, side=None):
        hidden = F.dropout(self.up(self.norm(x)).tanh(), self.dropout)
        return x + self.scale * self.down(hidden if side is None else hidden * side)


class Tower(nn.Module):
    def __init__(self, layers, run=None, width=8):
        super().__init__()
        self.stem, self.layers, self.head = nn.Linear(width, width), nn.ModuleList(layers), nn.Linear(width, 4)
        self.run = run or plainly

    def forward(self, x):
        return self.run(self, self.stem(x))


def tower(count=4, run=None, **options):
    return Tower([Layer(**options) for _ in range(count)], run, options.get("width", 8))


def plainly(model, x):
    for layer in model.layers:
        x = layer(x)
    return model.head(x)


def with_side_input(model, x):
    side = torch.cat([x, x.sin()], -1)
    for layer in model.layers:
        x = layer(x, side)
    return model.head(x)


def in_pairs(model, x):
    for first, second in zip(model.layers[::2], model.layers[1::2], strict=True):
        x = checkpoint(nn.Sequential(first, second), x, use_reentrant=False)
    return model.head(x)


def with_all_states(model, x):
    states = []
    for layer in model.layers:
        states.append(x := layer(x))
    return model.head(x).square().mean(), states


def build(kind):
    if kind == "alternating":
        return Tower([Layer(hidden=16 if index % 2 else 12) for index in range(4)]), [2, 2]
    if kind == "index is read":
        return Tower([Layer(scale=2.0 + index) for index in range(3)]), []
    if kind == "one shared layer":
        return Tower([Layer()] * 3), None
    model = tower(4, {"side input": with_side_input, "checkpointed pairs": in_pairs}.get(kind))
    if kind == "frozen":
        model.layers[1].requires_grad_(False)
    if kind == "hooked":
        model.layers[2].up.register_forward_hook(lambda module, args, output: output.cos())
    return model, {"alike": [4], "frozen": [3], "hooked": [3], "checkpointed pairs": [2], "side input": [4]}[kind]


KINDS = ["alike", "alternating", "index is read", "one shared layer", "frozen", "hooked", "side input"]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("seed", "kind"), list(enumerate([*KINDS, "checkpointed pairs"])))
@on_ranks(2, 2)
def test_blocks_that_differ_stay_distinct_and_exact(mesh, seed, kind):
    model, repeats = build(kind)
    with late_collectives():
        plan = verify(model, mesh, torch.randn(8, 4, 8), param_fraction=0.3, cost_model=random_costs(seed))
    if repeats is not None:
        kinds = collections.Counter(block.kind for block in plan.solver.planner.analysis.blocks.all)
        assert list(kinds.values()) == repeats


@on_ranks(2)
def test_the_graphs_to_compile_do_not_grow_with_depth(mesh):
    def compiled_ops(count):
        def backend(module, inputs):
            sizes.append(len(module.graph.nodes))
            return module

        sizes, twin = [], tower(count)
        model = parallelize(twin, mesh, backend=backend, memory_budget="1GiB", **SHARDED)
        train_both(mesh, model, twin, torch.randn(512, 8))
        return sizes

    assert compiled_ops(3) == compiled_ops(9)


@on_ranks(2)
def test_graphs_and_users_passes_see_every_layer(mesh):
    def count_tanh(module):
        return len(module.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default))

    twin, x, seen = tower(), torch.randn(512, 8), []
    model = parallelize(twin, mesh, memory_budget="1GiB", **SHARDED)
    train_both(mesh, model, twin, x)
    forward, _ = model.graphs()
    assert count_tanh(forward) == 4
    assert {node.meta["origin"].module for node in forward.graph.nodes if "addmm" in node.name} >= {"layers.3.up"}
    passes = (*autoshard.PASSES, lambda module: seen.append(count_tanh(module)))
    train_both(mesh, parallelize(twin, mesh, memory_budget="1GiB", passes=passes, **SHARDED), twin, x)
    assert seen == [4, 0]


def test_prefetching_and_buckets_cross_blocks():
    def gathers(width):
        with torch.device("meta"):
            model, x = tower(6, width=width, hidden=4 * width), torch.empty(16384, width)
        plan = autoshard.make_plan(model, (8,), (x,), reshard_after_forward=True, **SHARDED)
        assert plan.blocks[0].compiled == 1
        return plan, [item for item in plan.collectives if item.kind == "all_gather" and item.phase == "forward"]

    plan, large = gathers(4096)
    third_begins = min(span.start for span in plan.spans if span.module.startswith("layers.2"))
    (fourth,) = (item for item in large if item.causes[0].parameter == "layers.3.up.weight")
    assert fourth.start < third_begins + fourth.time and fourth.exposed < fourth.time / 2
    layers = [{cause.parameter.split(".")[1] for cause in item.causes} for item in gathers(64)[1]]
    assert max(map(len, layers)) > 1


@on_ranks(2)
def test_gradients_for_only_some_outputs_of_blocks(mesh):
    twin, x = tower(run=with_all_states), torch.randn(512, 8)
    model = parallelize(twin, mesh, **SHARDED)
    for pick in (lambda out: out[0], lambda out: out[1][1].sin().mean(), lambda out: out[0] + out[1][2].sin().mean()):
        pick(model(rows(mesh, x))).backward()
        pick(twin(x)).backward()
        step_both(model, twin)


@pytest.mark.parametrize("dtensor_params", [False, True])
@on_ranks(2)
def test_accumulation_holds_one_set_of_gradients(mesh, dtensor_params):
    twin, x = tower(16, width=64, hidden=256), torch.randn(8, 64)
    options = {"optimizer": "sgd", "accumulation": True, "dtensor_params": dtensor_params, "batch_axes": ()}
    model = parallelize(twin, mesh, x, passes=(), reshard_after_forward=True, **options, **SHARDED)
    for trained in (model, twin):
        trained(x).sin().mean().backward()
    local = [t.detach().to_local() for p in model.parameters() for t in (p, p.grad)]
    with Peak(local) as peak:
        model(x).sin().mean().backward()
    twin(x).sin().mean().backward()
    one_set = sum(tensor.nbytes for tensor in local) / 2
    assert peak.bytes <= model.plan.peak_memory < 2.4 * one_set, (peak.bytes, model.plan.memory)
    step_both(model, twin)


@on_ranks(2)
def test_a_hook_may_step_each_parameter_during_backward(mesh):
    def step(parameter):
        parameter.data.sub_(parameter.grad)
        parameter.grad = None

    twin, x = tower(), torch.randn(512, 8)
    model = parallelize(twin, mesh, rows(mesh, x), reshard_after_forward=True, passes=("reorder",), **SHARDED)
    for trained, batch in ((model, rows(mesh, x)), (twin, x)):
        for parameter in trained.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        trained(batch).sin().mean().backward()
    close(dict(model.full_state_dict()), dict(twin.state_dict()))


@on_ranks(2)
def test_a_chain_of_nodes_serves_retained_graphs_no_sync_and_autograd_grad(mesh):
    twin, x = tower(), torch.randn(4096, 8, requires_grad=True)
    mine = rows(mesh, x).detach().requires_grad_()
    options = {"constraints": {"*": (Replicate(),)}, "cost_model": FreeLinks.preset("cpu")}
    model = parallelize(twin, mesh, accumulation=True, passes=("reorder",), **options)
    loss, expected = model(mine).sin().mean(), twin(x).sin().mean()
    for ours, theirs in ((model.layers[1].up.bias, twin.layers[1].up.bias), (model.head.bias, twin.head.bias)):
        close(*(torch.autograd.grad(y, p, retain_graph=True)[0] for y, p in ((loss, ours), (expected, theirs))))
    loss.backward(retain_graph=True)
    with model.no_sync():
        model(mine).sin().mean().backward()
    loss.backward()
    (3 * expected).backward()
    close(mine.grad, 2 * rows(mesh, x.grad))
    step_both(model, twin)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@on_ranks(2)
def test_each_block_draws_its_own_dropout_and_redraws_it_alike(mesh, backend):
    class Noisy(Layer):
        def forward(self, x):
            keep = F.dropout(torch.ones_like(x), 0.5)
            return x + keep * self.down(self.up(x).tanh()), keep

    def run(model, x):
        masks = []
        for layer in model.layers:
            x, keep = checkpoint(layer, x, use_reentrant=False)
            masks.append(keep)
        return model.head(x), torch.stack(masks, 1)

    twin, x = Tower([Noisy() for _ in range(3)], run), torch.randn(64, 8)
    with late_collectives():
        model = parallelize(twin, mesh, backend=backend, batch_axes=(), **SHARDED)
        output, masks = model(x)
        output.sin().mean().backward()
    assert model.plan.blocks[0].compiled and not any(masks[:, 0].equal(masks[:, other]) for other in (1, 2))
    hidden = twin.stem(x)
    for index, layer in enumerate(twin.layers):
        hidden = hidden + masks[:, index] * layer.down(layer.up(hidden).tanh())
    twin.head(hidden).sin().mean().backward()
    step_both(model, twin)
