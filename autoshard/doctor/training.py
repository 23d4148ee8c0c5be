"""Trains a small Llama under a given kind of plan, beside one process that runs it on the CPU in float64."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard

import autoshard
from autoshard._torch.inductor import missing_compiler
from autoshard.costs import CostModel
from autoshard.doctor.check import CheckResult, Status, compare, half_dtype, show_dtype
from autoshard.doctor.llama import LlamaSizes, build
from autoshard.graph.layout import REPLICATE
from autoshard.module import ParallelModule
from autoshard.report.plan import Plan

_STEPS, _RATE, _MAX_NORM = 2, 1.0, 0.25  # plain SGD, since Adam would hide a constant factor
TOLERANCES = {torch.float32: 2e-3, torch.float16: 5e-2, torch.bfloat16: 8e-2}
_SPLITS = dict.fromkeys(("q", "k", "v", "gate", "up"), "column") | dict.fromkeys(("out", "down"), "row")
_MOST_MODEL_RANKS = 8


class _SplitAll(CostModel):
    """This cost model splits all arithmetic in the way that sends least, so the plan is the same on any hardware."""

    def op_time(self, op: Any) -> float:
        return float(1e-6 * op.flops)

    def collective_time(self, collective: Any) -> float:
        return float(1e-9 * (100 + collective.bytes))


def split_all(device: torch.device) -> CostModel:
    """With overlap, moving weights would look free."""
    return _SplitAll.preset("h100" if device.type == "cuda" else "cpu", overlap=0.0)


class _TrainingCase(NamedTuple):
    """Describes a model and options that leave the planner one kind of plan."""

    sizes: LlamaSizes
    mesh: DeviceMesh  # rows differ along its axis "dp"
    options: dict[str, Any]  # of auto_parallelize
    holds: Callable[[Plan], bool]  # whether a plan is of that kind
    text: str


def check_sharded(device: torch.device, backend: str) -> CheckResult:
    """As FSDP does it. The batch is larger than the weights, so gathering them sends least."""
    ranks = dist.get_world_size()

    def holds(plan: Plan) -> bool:
        items = [plan.parameters[name] for name, _ in _products(plan)]
        return ranks == 1 or all(item.layout != (REPLICATE,) and item.used_as == (REPLICATE,) for item in items)

    sizes = LlamaSizes(layers=2, width=64, hidden=128, kv_heads=2, head_width=16, vocabulary=250, rows=8, length=64)
    mesh = init_device_mesh(device.type, (ranks,), mesh_dim_names=("dp",))
    text = f"sharded {ranks} ways" if ranks > 1 else "one rank holds all weights"
    return _check(_TrainingCase(sizes, mesh, {"constraints": {"*": (Shard(0),)}}, holds, text), device, backend)


def check_tensor_parallel(device: torch.device, backend: str) -> CheckResult:
    """As Megatron does it, and with copies of that on a second axis. The batch is smaller than the weights."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return CheckResult(Status.SKIPPED, "this needs two ranks")
    ways = _largest_divisor(ranks)

    def holds(plan: Plan) -> bool:
        split = all(plan.parameters[name].splits[-1:] == (way,) for name, way in _products(plan))
        return split and plan.attention[-1] == "head"

    sizes = LlamaSizes(2, width=256, hidden=128 * ways, kv_heads=ways, head_width=32, vocabulary=250, rows=1, length=16)
    mesh = init_device_mesh(device.type, (ranks // ways, ways), mesh_dim_names=("dp", "tp"))
    constraints = {f"*.{name}.weight": (Replicate(), Shard(int(way == "row"))) for name, way in _SPLITS.items()}
    return _check(
        _TrainingCase(sizes, mesh, {"constraints": constraints}, holds, f"split {ways} ways"), device, backend
    )


def check_pipeline(device: torch.device, backend: str) -> CheckResult:
    """Each rank gets two blocks and there are few microbatches, so the planner interleaves, which uses every link."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return CheckResult(Status.SKIPPED, "this needs two ranks")
    ways = _largest_divisor(ranks)

    def holds(plan: Plan) -> bool:
        return len(plan.stages) > ways

    sizes = LlamaSizes(2 * ways, width=64, hidden=128, kv_heads=2, head_width=16, vocabulary=32, rows=ways, length=32)
    mesh = init_device_mesh(device.type, (ways, ranks // ways), mesh_dim_names=("pp", "dp"))
    options = {"pipeline_axis": "pp", "microbatches": ways}
    return _check(_TrainingCase(sizes, mesh, options, holds, f"interleaved over {ways} ranks"), device, backend)


def check_offloading(device: torch.device, backend: str) -> CheckResult:
    """Under the smallest budget, at which the weights and the saved activations are on the host."""

    def holds(plan: Plan) -> bool:
        return bool(plan.decisions.offloaded.parameters) and plan.host_memory > 0

    sizes = LlamaSizes(layers=6, width=64, hidden=256, kv_heads=2, head_width=16, vocabulary=32, rows=2, length=32)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("dp",))
    options: dict[str, Any] = {"offload": True, "host_memory_budget": "1GiB", "memory_budget": 1}
    try:
        autoshard.auto_parallelize(
            build(sizes), mesh, (sizes.tokens(0),), backend="eager", cost_model=split_all(device), **options
        )
    except autoshard.MemoryBudgetError as error:
        options["memory_budget"] = error.smallest
    return _check(_TrainingCase(sizes, mesh, options, holds, "weights in pinned host memory"), device, backend)


def _largest_divisor(ranks: int) -> int:
    """How many ranks share one copy of the model."""
    return max((n for n in range(2, _MOST_MODEL_RANKS + 1) if not ranks % n), default=ranks)


def _products(plan: Plan) -> list[tuple[str, str]]:
    """The blocks' matrices, each with the way that tensor parallelism splits it."""
    return [(name, _SPLITS[layer]) for name in plan.parameters if (layer := name.split(".")[-2]) in _SPLITS]


def _check(setup: _TrainingCase, device: torch.device, backend: str) -> CheckResult:
    if backend == "inductor" and (missing := missing_compiler(device)):
        return CheckResult(Status.SLOW, f"Inductor needs {missing}, so graphs would run eagerly")
    # Compiled code is checked as GPU users run it. The eager check, in float32, is the one that sees small errors.
    dtype = half_dtype(device) if backend == "inductor" and device.type == "cuda" else torch.float32
    sizes, mesh = setup.sizes, setup.mesh
    sets, mine = mesh["dp"].size(), mesh.get_local_rank("dp")
    batches = [[sizes.tokens(step * sets + index) for index in range(sets)] for step in range(_STEPS)]
    model: Any = autoshard.auto_parallelize(
        build(sizes),
        mesh,
        (batches[0][mine],),
        backend=backend,
        batch_axes=("dp",),
        cost_model=split_all(device),
        mixed_precision=None if dtype == torch.float32 else MixedPrecisionPolicy(dtype, torch.float32),
        **setup.options,
    )
    if not setup.holds(model.plan):
        return CheckResult(Status.FAILED, f"the plan that was asked for ({setup.text}) is not the one that was made")
    got = _train(model, [[batch[mine].to(device)] for batch in batches], model.clip_grad_norm_)
    reference = build(sizes).double()
    wanted = _train(reference, batches, lambda most: nn.utils.clip_grad_norm_(reference.parameters(), most))

    pairs = {name: (got[name], wanted[name]) for name in wanted}
    ours, theirs = model.full_state_dict(), reference.state_dict()
    for name, before in build(sizes).state_dict().items():
        # A weight that reads as zero has changed by a lot, which would hide what is wrong with it.
        pairs[name] = ours[name], theirs[name]
        pairs[f"the change of {name}"] = ours[name].double() - before, theirs[name] - before
    finding = compare(pairs, TOLERANCES[dtype])
    return CheckResult(finding.status, f"{setup.text}, in {show_dtype(dtype)}: {finding.text}")


def _train(model: nn.Module, steps: Iterable[list[Tensor]], clip: Callable[[float], Tensor]) -> dict[str, Tensor]:
    """Each step takes the mean over its batches. Returns the losses and the norms, by name."""
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=_RATE), {}
    for step, batches in enumerate(steps, 1):
        seen[f"the loss of step {step}"] = _forward_backward(model, batches)
        seen[f"the gradient's norm in step {step}"] = clip(_MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return seen


def _forward_backward(model: Any, batches: list[Tensor]) -> Tensor:
    if isinstance(model, ParallelModule) and model.plan.pipeline_axis:
        (batch,) = batches
        return model.forward_backward(batch)
    loss = torch.stack([model(batch) for batch in batches]).mean()
    loss.backward()
    return loss.detach()
