"""`auto_parallelize` and `make_plan`."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from autoshard._torch.overrides import local_shards
from autoshard.capture.call import CallReader
from autoshard.capture.ignored import check_ignored
from autoshard.capture.state import Slot, find_slots
from autoshard.comm.mesh import MeshContext
from autoshard.compile.backends import check_backend
from autoshard.costs import for_device, for_planning
from autoshard.errors import AutoshardError, AutoshardWarning, refuse, show_skipped_pass
from autoshard.limits import check_layers
from autoshard.module import ParallelModule
from autoshard.options import check_mesh
from autoshard.params.module_guards import is_guarded
from autoshard.params.sharded_tensor import (
    ShardedParameter,
)
from autoshard.params.weights import ModelWeights
from autoshard.partition.calls import own_microbatches
from autoshard.planner.option_checker import OptionChecker
from autoshard.planner.planner import Planner
from autoshard.planner.progress import Progress
from autoshard.report.plan import Plan
from autoshard.runtime.assembly import EngineSetup, make_engine
from autoshard.runtime.engine import Engine

Examples = tuple[Sequence[Any], dict[str, Any]]


@local_shards()
def auto_parallelize(
    model: nn.Module,
    mesh: DeviceMesh,
    example_inputs: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    backend: str | Callable[..., Any] = "inductor",
    plan: Plan | None = None,
    check_inputs: bool = True,
    param_init_fn: Callable[[nn.Module], object] | None = None,
    **options: Any,
) -> ParallelModule:
    """Take the model over, and return a module that computes what it would on all ranks' rows joined.

    Every rank of the mesh must call this, with its own example inputs. Without them, planning happens on the first
    call. docs/api.md describes the options.
    """
    comm = MeshContext(mesh, "auto_parallelize", pipeline_axis_of(options, plan))
    number, topology = comm.number_model(), comm.topology()

    def build() -> tuple[Engine, EngineSetup, Examples | None]:
        _check_model(model)
        if plan is not None and not isinstance(plan, Plan):
            refuse("plan", plan, "a Plan, such as Plan.load(path) returns")
        if not isinstance(check_inputs, bool):
            refuse("check_inputs", check_inputs, "True or False")
        if param_init_fn is not None and not callable(param_init_fn):
            refuse("param_init_fn", param_init_fn, "a function that initialises one module's own tensors")
        weights = ModelWeights(
            model, _slots(model, options), comm, param_init_fn, options.get("dtensor_params") is True
        )
        if plan is not None:
            options.setdefault("batch_axes", tuple(map(plan.axis_names.index, plan.batch_axes)))
            options.setdefault("join_batches", plan.join_batches)
            options.setdefault("microbatches", plan.microbatches)
            if plan.pipeline_axis:
                options.setdefault("pipeline_axis", plan.axis_names.index(plan.pipeline_axis))
        if options.get("cost_model") is None:
            options["cost_model"] = for_device(comm.device.type, topology)
        setup = EngineSetup(options, check_backend(backend, comm.device), plan, check_inputs, topology)
        return make_engine(weights, setup, number), setup, check_examples(example_inputs, example_kwargs)

    engine, setup, examples = comm.run_or_raise_on_all(build, slow=True)
    comm.require_same(
        "their models or options", _summary(engine, examples is not None, check_inputs), "Pass the same on all."
    )
    if examples is None:
        engine.place_provisionally()
    elif engine.options.join_batches:
        engine.prepare(engine.request(*examples, engine.options.cuts_steps and torch.is_grad_enabled()))
    parallel = ParallelModule(engine, setup)
    if parallel._runner is not None:
        parallel._runner.take_over(examples)
    return parallel


@local_shards()
def make_plan(
    model: nn.Module,
    mesh_shape: Sequence[int] | Mapping[str, int],
    example_inputs: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Plan:
    """Plan without a process group or a GPU. The model and one rank's inputs may be on `meta`, and stay as they are.

    The axes are named ("dp",), ("dp", "tp") or ("dp", "cp", "tp") unless `mesh_shape` maps names to sizes.
    """
    with Progress() as progress:
        planner = trace_for_planning(model, mesh_shape, example_inputs, example_kwargs, options, progress)
        plan = planner.adopt(planner.solve(progress))
    warn_of(planner)
    return plan


@local_shards()
def trace_for_planning(
    model: nn.Module,
    mesh_shape: Sequence[int] | Mapping[str, int],
    example_inputs: Any,
    example_kwargs: Any,
    options: dict[str, Any],
    progress: Progress,
    whole_step: bool = False,
) -> Planner:
    """With `whole_step`, the trace is for `forward_backward` even if the options do not ask for that."""
    _check_model(model)
    mesh, names = check_mesh(mesh_shape, None, options.get("pipeline_axis"))
    examples = check_examples(example_inputs, example_kwargs)
    if examples is None:
        raise AutoshardError("make_plan needs example_inputs or example_kwargs: one rank's, which may be on meta.")
    if options.get("cost_model") is None:
        options["cost_model"] = for_planning()
    backend = options.pop("backend", None)
    for name in ("check_inputs", "param_init_fn"):  # they do not affect the plan
        options.pop(name, None)
    slots = _slots(model, options)
    check = OptionChecker(options, mesh, names, slots, backend)
    checked = check({})
    checked = checked.for_call((whole_step or checked.cuts_steps) and torch.is_grad_enabled())
    if checked.whole_step and not checked.join_batches:
        examples = own_microbatches(*examples, checked.microbatches or 1)[0]
    progress("trace")
    reader = CallReader(model, checked)
    return Planner(model, slots, reader.describe(*reader.flatten(*examples)), torch.device("cpu"), checked, check)


def warn_of(planner: Planner) -> None:
    for doubt in (*planner.call.batch_warnings, *planner.batch_warnings, *planner.notes):
        warnings.warn(doubt, AutoshardWarning, stacklevel=4)
    for name, error in planner.failed_passes.items():
        warnings.warn(show_skipped_pass(name, error), AutoshardWarning, stacklevel=4)


def pipeline_axis_of(options: Mapping[str, Any], plan: object) -> Any:
    """As the user has given it, unchecked."""
    return options.get("pipeline_axis", getattr(plan, "pipeline_axis", "") or None)


def _check_model(model: object) -> None:
    if isinstance(model, nn.Module) and any(isinstance(m, ParallelModule) or is_guarded(m) for m in model.modules()):
        raise AutoshardError("The model is parallelized already. Pass the original model, once.")
    if not isinstance(model, nn.Module):
        refuse("model", model, "an nn.Module")
    check_layers(getattr(getattr(model, "config", None), "__dict__", {}))
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise AutoshardError(
                f"{name} has no shape yet. Call the model once first, so that its lazy modules get theirs."
            )


def _slots(model: nn.Module, options: dict[str, Any]) -> list[Slot]:
    """The tensors that are ours to manage. This also puts `ignored_modules` into its checked form."""
    options["ignored_modules"] = check_ignored(model, options.get("ignored_modules"))
    slots = find_slots(model, options["ignored_modules"])
    for slot in slots:
        if slot.kind == "parameter" and type(slot.tensor) not in (nn.Parameter, ShardedParameter):
            raise AutoshardError(
                f"{slot.name} is a {type(slot.tensor).__name__}, and only plain parameters can be sharded. Pass the "
                "model before any other parallelism is applied."
            )
    return slots


def check_examples(args: Any, kwargs: Any) -> Examples | None:
    if args is None and kwargs is None:
        return None
    args = (args,) if isinstance(args, Tensor) else () if args is None else args
    if not isinstance(args, tuple | list):
        refuse("example_inputs", type(args), "a tuple of positional arguments (keywords go in example_kwargs)")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        refuse("example_kwargs", type(kwargs), "a dict of keyword arguments")
    return args, dict(kwargs or {})


def _summary(engine: Engine, examples: bool, check_inputs: bool) -> str:
    options, slots = engine.options, engine.weights.slots
    digest = hashlib.sha1(repr([(slot.names, slot.shape, slot.tensor.dtype) for slot in slots]).encode()).hexdigest()
    return (
        f"{len(slots)} tensors [{digest[:8]}], example inputs: {examples}, batch_axes={options.row_axes}, "
        f"join_batches={options.join_batches}, loss_only={options.loss_only}, "
        f"microbatches={options.microbatches}, pipeline_axis={options.pipeline_axis}, "
        f"pad_values={sorted(options.pad_values.items())}, "
        f"mixed_precision={options.mixed_precision}, {len(options.user_passes)} passes, check_inputs={check_inputs}, "
        f"dtensor_params={options.dtensor_params}, input_placements={sorted(options.input_placements.items())}"
    )
