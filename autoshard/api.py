"""`auto_parallelize` and `make_plan`."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Never

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Placement

from autoshard._torch.inductor_cache import finish_warm_up
from autoshard._torch.overrides import local_shards
from autoshard._torch.tracing import paused_gc
from autoshard.cache.folder import CacheOption
from autoshard.capture.call import CallReader
from autoshard.capture.ignored import check_ignored
from autoshard.capture.state import Slot, find_slots
from autoshard.comm.mesh import MeshContext
from autoshard.compile.backends import Backend, check_backend
from autoshard.costs import CostModel, for_device, for_planning
from autoshard.costs.optimizers import optimizer_cost
from autoshard.errors import AutoshardError, AutoshardWarning, refuse, show_skipped_pass
from autoshard.limits import check_config
from autoshard.module import ParallelModule
from autoshard.options import Axis, Constraints, OffloadMode, OptimizerKind, PassList, check_mesh, given_options
from autoshard.params.module_guards import is_guarded
from autoshard.params.quantised import pack_weights, with_packed_weights
from autoshard.params.sharded_tensor import ShardedParameter
from autoshard.params.weights import ModelWeights
from autoshard.partition.calls import own_microbatches
from autoshard.planner.option_checker import OptionChecker
from autoshard.planner.planner import Planner
from autoshard.progress import Progress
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
    memory_budget: int | str | None = None,
    param_fraction: float | None = None,
    optimizer: OptimizerKind = "adamw",
    accumulation: bool = False,
    offload: OffloadMode = "auto",
    host_memory_budget: int | str | None = None,
    mixed_precision: MixedPrecisionPolicy | None = None,
    loss_only: bool = False,
    join_batches: bool | None = None,
    batch_axes: Axis | Sequence[Axis] | None = None,
    input_placements: Mapping[str, Placement] | None = None,
    pad_values: Mapping[str, float] | None = None,
    microbatches: int | Literal["auto"] | None = None,
    pipeline_axis: Axis | None = None,
    constraints: Constraints | None = None,
    reshard_after_forward: bool | None = None,
    cost_model: CostModel | None = None,
    time_limit: float = 60.0,
    fold: bool = True,
    cache: CacheOption = None,
    passes: PassList | None = None,
    ignored_modules: Iterable[nn.Module] = (),
    dtensor_params: bool = False,
    param_init_fn: Callable[[nn.Module], object] | None = None,
    check_inputs: bool = True,
    backend: Backend = "inductor",
    plan: Plan | None = None,
    **misspelt: Never,
) -> ParallelModule:
    """Shard `model` over `mesh`, and return the module to train in its place. Every rank must call this.

    The module computes what the model would on one device, given all ranks' rows joined. For example::

        model = autoshard.auto_parallelize(model, mesh, (rows,), memory_budget="60GiB")
        model(rows).mean().backward()

    Args:
        example_inputs, example_kwargs: This rank's arguments for one call. Without them, the first call plans.
        memory_budget: The peak bytes of one rank. The default is at most 90% of its share of the device.
        param_fraction: The largest share of the parameters' bytes that one rank may store.
        optimizer: The optimizer whose state the budget counts: a name, a class, the optimizer itself or a list of
            them, or its copies of each parameter.
        accumulation: Whether the budget counts gradients that earlier calls have left.
        offload: Whether optimizer state, parameters and saved activations may live in host memory: never, wherever
            that makes the step faster, or with "auto" only if no plan fits without.
        host_memory_budget: The most bytes that one rank may offload. The default is its share of 70% of its node's.
        mixed_precision: The dtypes in which weights are gathered and gradients summed, as in FSDP2.
        loss_only: Whether a training call returns only its loss, so that whole logits are never made.
        join_batches: True unless given. False gives DDP's results: each rank computes on its own inputs.
        batch_axes: The mesh axes along which ranks hold different rows. The default is all but a pipeline's.
        input_placements: How inputs lie across those ranks, by name, where dimension 0 does not tell.
        pad_values: The value that pads each input, by name, where the ranks' lengths differ.
        microbatches: The number of parts into which `forward_backward` cuts this rank's rows, 1 unless given.
        pipeline_axis: The mesh axis whose ranks hold successive stages.
        constraints: One placement for each mesh axis, for the parameters whose names match each glob.
        reshard_after_forward: Whether backward gathers weights again. The default is a choice for each parameter.
        cost_model: The times of ops and collectives. The default is the preset for the mesh's hardware.
        time_limit: The seconds after which the solver returns its best plan so far.
        fold: Whether repeated blocks and the bodies of long loops are traced, solved and compiled only once.
        cache: The folder in which plans and compiled code are kept for later launches, or False to keep none. The
            default is `AUTOSHARD_CACHE_DIR`, or else a folder in the user's cache.
        passes: The graph passes to run, as names from `PASSES` and functions of a GraphModule. The default is `PASSES`.
        ignored_modules: Submodules that run eagerly, and whose tensors are left to you.
        dtensor_params: Whether the parameters are exposed as DTensors.
        param_init_fn: Initialises the own tensors of one module that is on `meta`.
        check_inputs: Whether the ranks compare their calls on every step. Without that, a mismatch can hang.
        backend: The compiler of the graphs: "inductor", "eager", or a function `fn(gm, inputs)`.
        plan: A saved plan to apply in place of solving. It also supplies `join_batches`, `batch_axes`, `microbatches`
            and `pipeline_axis` where they are not given.
        misspelt: Any other keyword raises an AutoshardError on every rank, which suggests the nearest option.
    """
    options = given_options(locals()) | misspelt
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
        options["ignored_modules"] = check_ignored(model, options.get("ignored_modules"))
        pack_weights(model, options["ignored_modules"])
        weights = ModelWeights(
            model, _slots(model, options), comm, param_init_fn, options.get("dtensor_params") is True
        )
        if plan is not None:
            options.setdefault("batch_axes", tuple(map(plan.axis_names.index, plan.batch_axes)))
            options.setdefault("join_batches", plan.join_batches)
            options.setdefault("microbatches", plan.microbatches)
            if plan.host_memory and options["offload"] == "auto":
                options["offload"] = True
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
    *,
    memory_budget: int | str | None = None,
    param_fraction: float | None = None,
    optimizer: OptimizerKind = "adamw",
    accumulation: bool = False,
    offload: OffloadMode = "auto",
    host_memory_budget: int | str | None = None,
    mixed_precision: MixedPrecisionPolicy | None = None,
    loss_only: bool = False,
    join_batches: bool | None = None,
    batch_axes: Axis | Sequence[Axis] | None = None,
    input_placements: Mapping[str, Placement] | None = None,
    pad_values: Mapping[str, float] | None = None,
    microbatches: int | Literal["auto"] | None = None,
    pipeline_axis: Axis | None = None,
    constraints: Constraints | None = None,
    reshard_after_forward: bool | None = None,
    cost_model: CostModel | None = None,
    time_limit: float = 60.0,
    fold: bool = True,
    cache: CacheOption = None,
    passes: PassList | None = None,
    ignored_modules: Iterable[nn.Module] = (),
    dtensor_params: bool = False,
    param_init_fn: Callable[[nn.Module], object] | None = None,
    check_inputs: bool = True,
    backend: Backend | None = None,
    **misspelt: Never,
) -> Plan:
    """Return the plan that `auto_parallelize` would make with these options, without a process group or a GPU.

    The model and the examples, which are one rank's, may be on `meta`, and stay as they are. The mesh's axes are named
    ("dp",), ("dp", "tp") or ("dp", "cp", "tp") unless `mesh_shape` maps names to sizes. The default `cost_model` is
    the local GPU's, or the "h100" preset. `param_init_fn` and `check_inputs` do not affect the plan. For example::

        print(autoshard.make_plan(model, {"dp": 4, "tp": 2}, (rows,), memory_budget="60GiB"))
    """
    options = given_options(locals()) | {"backend": backend, **misspelt}
    with Progress() as progress, paused_gc():
        planner = trace_for_planning(model, mesh_shape, example_inputs, example_kwargs, options, progress)
        with planner.listing_remedies():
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
    """Trace the model without a process group. `whole_step` traces for `forward_backward` whatever the options say."""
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
    options["ignored_modules"] = check_ignored(model, options.get("ignored_modules"))
    model = with_packed_weights(model, options["ignored_modules"])
    slots = _slots(model, options)
    check = OptionChecker(options, mesh, names, slots, backend)
    checked = check({})
    checked = checked.for_call((whole_step or checked.cuts_steps) and torch.is_grad_enabled())
    if checked.whole_step and not checked.join_batches:
        examples = own_microbatches(*examples, checked.microbatches or 1)[0]
    progress("trace")
    finish_warm_up()
    reader = CallReader(model, checked)
    return Planner(model, slots, reader.describe(*reader.flatten(*examples)), torch.device("cpu"), checked, check)


def warn_of(planner: Planner) -> None:
    for doubt in (*planner.call.batch_warnings, *planner.batch_warnings, *planner.notes):
        warnings.warn(doubt, AutoshardWarning, stacklevel=4)
    for name, error in planner.failed_passes.items():
        warnings.warn(show_skipped_pass(name, error), AutoshardWarning, stacklevel=4)


def pipeline_axis_of(options: Mapping[str, Any], plan: object) -> Any:
    """Return the pipeline's axis as the options or the plan give it, unchecked."""
    return options.get("pipeline_axis", getattr(plan, "pipeline_axis", "") or None)


def _check_model(model: object) -> None:
    if isinstance(model, nn.Module) and any(isinstance(m, ParallelModule) or is_guarded(m) for m in model.modules()):
        raise AutoshardError("The model is parallelized already. Pass the original model, once.")
    if not isinstance(model, nn.Module):
        refuse("model", model, "an nn.Module")
    check_config(getattr(getattr(model, "config", None), "__dict__", {}))
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise AutoshardError(
                f"{name} has no shape yet. Call the model once first, so that its lazy modules get theirs."
            )


def _slots(model: nn.Module, options: dict[str, Any]) -> list[Slot]:
    """The tensors that are ours to manage. This also puts `optimizer` into its checked form."""
    slots = find_slots(model, options["ignored_modules"])
    options["optimizer"] = optimizer_cost(options.get("optimizer", "adamw"), {id(s.tensor): s.name for s in slots})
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
