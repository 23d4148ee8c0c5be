"""Calibration in two parts: ops and collectives on their own, then a correction from whole steps.

On a CPU, an op among hundreds of others finds colder caches than in a loop, and a collective finds its peer late.
"""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.fx.experimental.proxy_tensor import make_fx

from autoshard import costs
from autoshard._torch.inductor import missing_compiler
from autoshard.api import auto_parallelize
from autoshard.comm.mesh import MeshContext
from autoshard.compile.backends import compile_module
from autoshard.compile.emit import CollectiveStyle, to_module
from autoshard.graph.builder import GraphBuilder
from autoshard.graph.ir import Value
from autoshard.lower.local import CollectiveOp, Graph
from autoshard.passes.overlap import wait_at_once
from autoshard.passes.specialize import specialize

_STEPS = 15


def calibrate(mesh: DeviceMesh, path: str | os.PathLike[str] | None = None) -> costs.CostModel:
    """Measure ops, collectives, their overlap and fusion on `mesh`. Call it on every rank, with the machine idle.

    Every rank gets the same model. With `path`, the first rank also saves it for `CostModel.load`. For example::

        costs = autoshard.calibrate(mesh, "costs.toml")
    """
    comm = MeshContext(mesh, "autoshard.calibrate")
    can_compile = not any(comm.gather(bool(missing_compiler(comm.device))))
    model = costs.measure(
        mesh, comm.topology(), functools.partial(_collective, comm), _compiled if can_compile else None
    )
    if comm.device.type == "cpu":
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
            _correct(model, comm)
    if path is not None:
        comm.run_or_raise_on_all(lambda: model.save(path) if comm.rank == 0 else None)
    return model


def _collective(comm: MeshContext, kind: str, axis: int, floats: int) -> Callable[[], object]:
    """A graph of one collective, made as a step's are."""
    builder, part = GraphBuilder(comm.device), floats // comm.shape[axis]
    source = Value((part if kind == "all_gather" else floats,), torch.float32, comm.device)
    results = builder.add(
        CollectiveOp(kind, (axis,)), [source], {}, [source.like([part if kind == "reduce_scatter" else floats])]
    )
    graph = Graph([source], builder.nodes, results)
    graph.nodes = wait_at_once(specialize(graph, comm.shape, comm.groups.backend == "gloo"))
    module = to_module(graph, {}, comm.shape, CollectiveStyle(comm.groups.name, True, comm.groups.gathers_into_buffer))
    return functools.partial(module.forward, torch.zeros(source.shape, dtype=source.dtype, device=source.device))


def _compiled(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[[], object]:
    """A call of the function on those inputs, compiled as a step's graphs are."""
    run = compile_module(make_fx(lambda *tensors: [function(*tensors)])(*inputs), inputs, "inductor", 1)
    return lambda: run(list(inputs))


def _correct(model: costs.CostModel, comm: MeshContext) -> None:
    """One step is mostly compute and the other mostly collectives, which gives a factor for each."""
    computing, sending, measured = _step(model, comm, 128)
    slower = min(max(measured / (computing + sending), 0.5), 3)
    if comm.size > 1:
        sharded = {"constraints": {"*": (Shard(0),) * len(comm.shape)}, "reshard_after_forward": True, "passes": ()}
        computing, sending, measured = _step(model, comm, 8, **sharded)
        later = min(max((measured - slower * computing) / sending, 0.5), 3) if sending else 1
        model.intra_node, model.inter_node = _slowed(model.intra_node, later), _slowed(model.inter_node, later)
        model.axes = {axis: _slowed(link, later) for axis, link in model.axes.items()}
    model.op_overhead, model.flops = _scaled(model.op_overhead, slower), _scaled(model.flops, 1 / slower)
    model.memory_bandwidth /= slower


def _step(model: costs.CostModel, comm: MeshContext, length: int, **options: Any) -> tuple[float, float, float]:
    """The predicted time for computing and for collectives, and the measured time for both, of a small transformer."""
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True) for _ in range(3)]
    rows = torch.randn(4, length, 128)
    net = auto_parallelize(nn.Sequential(*layers), comm.mesh, (rows,), backend="eager", cost_model=model, **options)
    optimizer, times = torch.optim.AdamW(net.parameters()), []
    for _ in range(_STEPS):
        began = time.perf_counter()
        net(rows).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - began)
    sending = net.plan.times["exposed communication"]
    return net.plan.step_time - sending, sending, statistics.mean(comm.gather(statistics.median(times)))


def _scaled(figure: Any, factor: float) -> Any:
    return {key: value * factor for key, value in figure.items()} if isinstance(figure, Mapping) else figure * factor


def _slowed(link: Mapping[str, Any], factor: float) -> dict[str, Any]:
    return {name: _scaled(figure, 1 / factor if name == "bandwidth" else factor) for name, figure in link.items()}
