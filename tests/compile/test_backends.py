"""Backends and passes change how a step runs, and never its result."""

import collections
import contextlib
import contextvars
import gc
import logging
import threading
from unittest import mock

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import CheckpointFunction

import autoshard
from autoshard.compile.backends import compile_module
from autoshard.passes import schedule as schedule
from tests.twins import (
    Net,
    Watch,
    close,
    gather,
    mlp,
    on_ranks,
    parallelize,
    place,
    random_costs,
    refused,
    rows,
    step_both,
    train_both,
    warned,
)

aten = torch.ops.aten


def deep():
    return nn.Sequential(mlp(), nn.LayerNorm(8), mlp())


def one_step(model, x):
    model(x).sum().backward()
    with Watch() as watch:
        model(x).sum().backward()
    model.zero_grad()
    return watch


@on_ranks(2)
def test_a_callable_backend_gets_each_graph_once(mesh):
    def backend(module, inputs):
        assert all(type(tensor) is torch.Tensor for tensor in inputs)
        graphs.append(module)
        return lambda *tensors: calls.append(module) or module(*tensors)

    graphs, calls, twin, x = [], [], mlp(), torch.randn(4, 8)
    train_both(mesh, parallelize(twin, mesh, backend=backend, param_fraction=0.5), twin, x, steps=2)
    assert len(graphs) == 2 and calls == 2 * graphs
    with refused("must return a function"):
        parallelize(twin, mesh, backend=lambda module, inputs: None)(x)


@on_ranks(1)
def test_backward_on_another_thread_is_compiled_with_the_callers_settings(mesh):
    setting, seen = contextvars.ContextVar("setting", default="default"), []
    model = parallelize(mlp(), mesh, backend=lambda module, inputs: seen.append(setting.get()) or module)
    setting.set("chosen")
    thread = threading.Thread(target=model(torch.randn(4, 8)).sum().backward)
    thread.start()
    thread.join()
    assert seen == ["chosen", "chosen"]


@on_ranks(2)
def test_without_a_compiler_the_graphs_run_eagerly(mesh):
    twin = mlp()
    missing = torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})
    with missing, mock.patch.dict("os.environ", CXX="no-such-compiler"), warned(mesh, "run eagerly"):
        train_both(
            mesh, parallelize(twin, mesh, backend="inductor", param_fraction=0.5), twin, torch.randn(4, 8), steps=2
        )


@pytest.mark.parametrize("passes", [(), *[(name,) for name in autoshard.PASSES], None], ids=str)
@on_ranks(2, 2)
def test_each_pass_keeps_the_result_and_the_plan_lists_what_runs(mesh, passes):
    twin, x = nn.Sequential(mlp(), nn.LayerNorm(8)), torch.randn(1024, 8)
    model = parallelize(twin, mesh, passes=passes, param_fraction=0.25)
    train_both(mesh, model, twin, x)
    watch, planned = one_step(model, rows(mesh, x)), model.plan.collectives
    assert watch.waits == len(watch.collectives)
    assert [size for _, size in watch.collectives] == [item.bytes for item in planned]
    # On gloo, a reduce-scatter is an all-to-all and a sum.
    specialized = passes is None or "specialize" in passes
    assert watch.kinds == [
        item.kind.replace("reduce_scatter" if specialized else "all_to_all", "all_to_all") for item in planned
    ]
    assert any(len(item.causes) > 1 for item in planned) == (passes is None or "bucket" in passes)
    assert any(len(item.axes) > 1 for item in planned) == (passes is None or "flatten" in passes)


@on_ranks(2)
def test_reordering_puts_work_between_a_collective_and_its_wait(mesh):
    def overlaps(passes):
        model = parallelize(deep(), mesh, passes=passes, param_fraction=0.5)
        model(torch.randn(512, 8))
        nodes = [node for module in model.graphs() for node in module.graph.nodes]
        waits = [node for node in nodes if "wait_tensor" in str(node.target)]
        return sum(wait.prev is not wait.args[0] for wait in waits)

    assert overlaps(()) == 0 < overlaps(("reorder",))


@on_ranks(2)
def test_user_passes_apply_and_one_that_fails_on_one_rank_is_skipped_on_all(mesh):
    def swap(module, old, new):
        for node in module.graph.find_nodes(op="call_function", target=old):
            node.target = new

    def broken(module):
        swap(module, aten.tanh.default, aten.cos.default)
        if place(mesh):
            raise ValueError("only here")

    twin = Net(lambda m, x: m.net(x) + x.sin(), net=mlp())
    passes = (*autoshard.PASSES, broken, lambda module: swap(module, aten.sin.default, aten.exp.default))
    with warned(mesh, "The pass broken failed"):
        model = parallelize(twin, mesh, passes=passes, param_fraction=0.5)
        twin.function = lambda m, x: m.net(x) + x.exp()
        train_both(mesh, model, twin, torch.randn(4, 8), steps=2)


@pytest.mark.parametrize("culprits", [(0,), (1,), (0, 1)], ids=str)
@on_ranks(2)
def test_a_built_in_pass_that_fails_on_any_rank_is_skipped_on_all(mesh, culprits):
    twin = deep()
    failing = mock.Mock(side_effect=ValueError("only here")) if place(mesh) in culprits else schedule.bucket
    with mock.patch.object(schedule, "bucket", failing), warned(mesh, "The pass bucket failed"):
        model = parallelize(twin, mesh, constraints={"*": (Shard(0),)})
        train_both(mesh, model, twin, torch.randn(512, 8), steps=2)
        train_both(mesh, model, twin, torch.randn(256, 8))


def settings():
    configs = (torch._inductor.config, torch._dynamo.config, torch._functorch.config)
    return [
        *(config.get_config_copy() for config in configs),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.compiler.is_compiling(),
        torch.compiler.is_exporting(),
        torch.backends.mkldnn.enabled,
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
        torch.get_rng_state().tolist(),
        dict(aten.scaled_dot_product_attention.default.py_kernels),
        vars(CheckpointFunction).get("apply"),
        logging.getLogger("torch._subclasses.fake_tensor").disabled,
        gc.isenabled(),
    ]


@on_ranks(2)
def test_no_torch_setting_is_left_changed_by_success_or_failure(mesh):
    twin, x = mlp(), torch.randn(4, 8)
    before = settings()
    train_both(mesh, parallelize(twin, mesh, param_fraction=0.5), twin, x)
    with refused("Tracing"):
        parallelize(twin, mesh, x[:, :3])
    assert settings() == before


def test_a_convolution_takes_a_bias_that_is_copied_out_of_a_bucket():
    def convolve(x, weight, bucket):
        return (torch.conv2d(x, weight, bucket[:, 1:3].clone(memory_format=torch.contiguous_format).view(4)),)

    inputs = [torch.randn(2, 3, 5, 5), torch.randn(4, 3, 3, 3), torch.randn(2, 7)]
    compiled = compile_module(torch.fx.symbolic_trace(convolve), inputs, "inductor", 1)
    close(compiled(list(inputs))[0], convolve(*inputs)[0])


@on_ranks(2)
def test_a_failure_of_inductor_on_one_rank_is_raised_on_all_with_a_remedy(mesh):
    twin, x = mlp(), torch.randn(4, 8)
    model = parallelize(twin, mesh, backend="inductor")
    broken = mock.patch("torch._inductor.graph.GraphLowering.run", side_effect=RuntimeError("a bug in a lowering"))
    with refused('backend="eager".*\n.*a bug in a lowering'), broken if mesh.get_rank() else contextlib.nullcontext():
        model(rows(mesh, x))


@on_ranks(2)
def test_inductor_trains_a_sharded_model_with_attention_statistics_and_noise(mesh):
    def forward(m, x):
        heads = m.net(x).unflatten(-1, (2, 4)).transpose(1, 2)
        y = m.norm(F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).flatten(2))
        return y.sin().mean(), torch.rand_like(x)

    twin, x = Net(forward, net=mlp(8, 7), norm=nn.BatchNorm1d(2)), torch.randn(4, 3, 8)
    model = parallelize(twin, mesh, backend="inductor", param_fraction=0.6, cost_model=random_costs(1))
    before, draws = settings()[:3], []
    for _ in range(2):
        (loss, noise), expected = model(rows(mesh, x)), twin(x)[0]
        close(loss, expected)
        loss.backward(retain_graph=True)
        loss.backward()
        (2 * expected).backward()
        step_both(model, twin)
        draws += gather(mesh, noise).flatten().tolist()
    assert max(collections.Counter(draws).values()) == 1
    assert settings()[:3] == before
