"""`verify`: one step on the mesh against the same step in one process."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Never

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Placement

from autoshard import api
from autoshard._torch.tensors import inherit
from autoshard.cache.folder import CacheOption
from autoshard.capture.call import flatten_call
from autoshard.capture.loss import loss_of, only_loss
from autoshard.capture.state import find_slots
from autoshard.capture.tree import Structure, unflatten
from autoshard.comm.mesh import MeshContext
from autoshard.compile.backends import Backend
from autoshard.costs import CostModel
from autoshard.errors import AutoshardError, refuse
from autoshard.options import Axis, Constraints, OffloadMode, OptimizerKind, PassList, given_options
from autoshard.params.aliasing import check_separate
from autoshard.params.quantised import pack_weights
from autoshard.partition.calls import own_microbatches
from autoshard.report.plan import Plan
from autoshard.runtime.engine import Engine
from autoshard.tools.comparison import Comparison, Pairs, paired

# As a share of a tensor's largest element. Float64 leaves room for models that keep a norm or a softmax in float32.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 3e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def verify(
    model: nn.Module,
    mesh: DeviceMesh,
    example_inputs: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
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
) -> Plan:
    """Check that `auto_parallelize` with these arguments gives one process's outputs, gradients and buffers.

    Every rank calls this with its own rows, and runs the whole model on all rows too, so keep both small. The model,
    the inputs and the random state are left as they are. `tolerance` is a share of each tensor's largest element; the
    default follows the lowest precision in use. Returns the plan, or raises an AutoshardError on every rank.

    With `join_batches=False`, the comparison is with DDP: the model on this rank's inputs, and gradients averaged.
    For example::

        autoshard.verify(model, mesh, (rows,), param_fraction=0.6)
    """
    options = given_options(locals()) | misspelt
    options |= {"param_init_fn": param_init_fn, "check_inputs": check_inputs, "backend": backend, "plan": plan}
    comm = MeshContext(mesh, "autoshard.verify", api.pipeline_axis_of(options, plan))
    examples = comm.run_or_raise_on_all(lambda: _check(model, example_inputs, example_kwargs, tolerance))
    (reference, unmanaged), (subject, ignored) = comm.run_or_raise_on_all(
        lambda: [_copy(model, options) for _ in range(2)]
    )
    if ignored is not None:
        options["ignored_modules"] = ignored
    with torch.random.fork_rng([] if comm.device.type == "cpu" else [comm.device]):
        parallel = api.auto_parallelize(subject, mesh, *examples, **options)
        pack_weights(reference, api.check_ignored(reference, unmanaged))  # so that its tensors can be broadcast
        _prepare_reference(reference.to(comm.device), comm, mixed_precision)
        if parallel._engine.options.loss_only and torch.is_grad_enabled():
            reference.register_forward_hook(lambda module, args, result: only_loss(result))
        checked = parallel._engine.options
        is_whole_step = checked.cuts_steps and torch.is_grad_enabled()
        compare = _compare_joined_call if checked.join_batches and not is_whole_step else _compare_step
        comparison, random = compare(parallel, reference, examples, tolerance, mixed_precision)
    if problems := next(filter(None, comm.gather(comparison.problems())), None):
        raise AutoshardError(
            "The model draws random numbers, so it cannot be compared with one process. Dropout must be off: set its "
            "rates to 0, or call model.eval(), and remove any other randomness."
            if random
            else f"The parallel model differs from {'one process' if parallel.plan.join_batches else 'DDP'}, "
            f"beyond the tolerance of {comparison.tolerance:g}:{problems}"
        )
    return parallel.plan


def _compare_joined_call(
    parallel: api.ParallelModule, reference: nn.Module, examples: api.Examples, tolerance: float | None, precision: Any
) -> tuple[Comparison, bool]:
    """Take a step on both, and call both again. Also says whether the model draws random numbers."""
    engine = parallel._engine
    comm, padded = engine.comm, engine.agree(engine.request(*examples))[0].request
    structure, given = padded.signature.structure, padded.given
    comparison = Comparison(comm, parallel.plan, tolerance or _default_tolerance(reference, given, comm.device))
    alone = _on_own_rows(reference, structure, given, comm.device, precision)
    mine = [_fresh(tensor, comm.device) for tensor in given]
    passed = unflatten(structure, mine)
    ours = parallel(*passed[0], **passed[1])
    assert engine.latest is not None
    comparison.plan, arguments = parallel.plan, engine.latest.call.arguments
    joined = [_fresh(comparison.join(*pair), comm.device) for pair in zip(given, arguments, strict=True)]
    before = _random_state(comm.device)
    theirs, received = comm.run_or_raise_on_all(lambda: _call_reference(reference, structure, joined, precision))
    random = before != _random_state(comm.device)
    pairs = comm.run_or_raise_on_all(lambda: list(paired(ours, theirs, "output")))
    comparison.compare_order(pairs, alone)
    left = comm.run_or_raise_on_all(
        lambda: list(paired(_left(parallel._model, engine), _left(reference, engine), "attribute"))
    )
    comparison.compare_step(pairs + left)
    comparison.compare_state(parallel, reference)
    comparison.compare_inputs(mine, joined, arguments)
    if engine.latest.fills_arguments:
        comparison.compare_values(
            comm.run_or_raise_on_all(lambda: list(paired(passed, received, "input, after forward, at ")))
        )
    # State that forward keeps, such as a flag or a counter, shows only in a second call.
    passed = unflatten(structure, [_fresh(tensor, comm.device) for tensor in given])
    ours = parallel(*passed[0], **passed[1])
    joined = [_fresh(comparison.join(*pair), comm.device) for pair in zip(given, arguments, strict=True)]
    theirs, _ = comm.run_or_raise_on_all(lambda: _call_reference(reference, structure, joined, precision))
    comparison.compare_values(
        comm.run_or_raise_on_all(lambda: list(paired(ours, theirs, "second call's output"))), only_first=True
    )
    return comparison, random


def _compare_step(
    parallel: api.ParallelModule, reference: nn.Module, examples: api.Examples, tolerance: float | None, precision: Any
) -> tuple[Comparison, bool]:
    """Take one step on both: `forward_backward`, or a call in which each rank computes on its own inputs."""
    engine = parallel._engine
    comm, options, (structure, given) = engine.comm, engine.options, flatten_call(*examples)
    if options.join_batches:
        request = engine.agree(engine.request(*examples, whole_step=True))[0].request
        structure, given = request.signature.structure, request.given
    mine, theirs = ([_fresh(tensor, comm.device) for tensor in given] for _ in range(2))
    args, kwargs = unflatten(structure, mine)
    is_whole_step = options.cuts_steps and torch.is_grad_enabled()
    ours = (parallel.forward_backward if is_whole_step else parallel)(*args, **kwargs)
    comparison = Comparison(comm, parallel.plan, tolerance or _default_tolerance(reference, given, comm.device))
    if options.join_batches:
        assert engine.latest is not None
        arguments = engine.latest.call.arguments
        theirs = [_fresh(comparison.join(*pair), comm.device) for pair in zip(given, arguments, strict=True)]

    def step() -> Pairs:
        if not is_whole_step:
            return list(paired(ours, _call_reference(reference, structure, theirs, precision)[0], "output"))
        args, kwargs = unflatten(structure, theirs)
        calls = own_microbatches(args, kwargs, 1 if options.join_batches else options.microbatches or 1)
        losses = [loss_of(_call_reference(reference, *flatten_call(*call), precision)[0]) for call in calls]
        (loss := torch.stack(losses).mean(0)).backward()
        return [("loss", ours, loss)]

    before = _random_state(comm.device)
    pairs = comm.run_or_raise_on_all(step)
    random = any(comm.gather(before != _random_state(comm.device)))
    (comparison.compare_values if is_whole_step else comparison.compare_own_step)(pairs)
    if options.join_batches:
        comparison.compare_inputs(mine, theirs, arguments)
    else:
        for parameter in reference.parameters():
            parameter.grad = comparison.mean_over_ranks(parameter.grad)
        for index, name in engine.reader.names(structure).items():
            comparison.compare_own_input(name, mine[index], theirs[index])
    comparison.compare_state(parallel, reference)
    return comparison, random


def _check(model: object, args: Any, kwargs: Any, tolerance: Any) -> api.Examples:
    if not isinstance(model, nn.Module) or isinstance(model, api.ParallelModule):
        refuse("model", type(model), "an nn.Module that has not been parallelized")
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 < tolerance < math.inf):
        refuse("tolerance", tolerance, "a share above 0, such as 1e-3")
    examples = api.check_examples(args, kwargs)
    if examples is None:
        raise AutoshardError("verify needs example_inputs or example_kwargs: this rank's rows, with real values.")
    if any(tensor.is_meta for tensor in (*flatten_call(*examples)[1], *model.parameters(), *model.buffers())):
        raise AutoshardError("verify needs real values, and these are on meta. Build a small model on the CPU.")
    check_separate(find_slots(model))  # a copy would part them
    return examples


def _copy(model: nn.Module, options: Mapping[str, Any]) -> tuple[nn.Module, Any]:
    """With its ignored modules, and with the attributes and hooks of its parameters, which deepcopy drops."""
    twin, ignored = copy.deepcopy((model, options.get("ignored_modules")))
    for replacement, parameter in zip(twin.parameters(), model.parameters(), strict=True):
        inherit(replacement, parameter)
    return twin, ignored


def _left(model: nn.Module, engine: Engine) -> dict[str, Tensor]:
    """The tensors that forward has left in the modules' plain attributes."""
    assert engine.latest is not None
    slots = [slot for slot in find_slots(model) if not slot.registered]
    return {name: slot.tensor for slot in slots for name in slot.names if name in engine.latest.left_names}


def _on_own_rows(
    reference: nn.Module, structure: Structure, given: Sequence[Tensor], device: torch.device, precision: Any
) -> dict[str, Tensor]:
    """The outputs for this rank's inputs alone, if the model runs on those."""
    with contextlib.suppress(Exception), torch.no_grad():
        inputs = [_fresh(tensor, device) for tensor in given]
        result, _ = _call_reference(_copy(reference, {})[0], structure, inputs, precision)
        return {name: tensor for name, tensor, _ in paired(result, result, "output")}
    return {}


def _fresh(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def _random_state(device: torch.device) -> list[list[int]]:
    others = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [state.tolist() for state in (torch.get_rng_state(), *others)]


def _prepare_reference(reference: nn.Module, comm: MeshContext, precision: Any) -> None:
    """Give it the first rank's values, in the dtype that the parallel model computes in."""
    dtype = getattr(precision, "param_dtype", None)
    for slot in find_slots(reference):
        comm.groups.broadcast(value := slot.tensor.detach().contiguous())
        if not slot.tensor.is_contiguous() and not torch.equal(slot.tensor, value):
            slot.tensor.data = value
        if dtype is not None and slot.kind == "parameter" and value.is_floating_point():
            slot.tensor.data = slot.tensor.data.to(dtype)


def _call_reference(reference: nn.Module, structure: Structure, tensors: Sequence[Tensor], precision: Any) -> Any:
    """Its result, and its arguments as it has left them."""
    dtype = precision.param_dtype if precision is not None and precision.cast_forward_inputs else None
    tensors = [tensor.clone() if tensor.requires_grad else tensor for tensor in tensors]  # forward may edit them
    args, kwargs = unflatten(structure, [t.to(dtype) if dtype and t.is_floating_point() else t for t in tensors])
    return reference(*args, **kwargs), (args, kwargs)


def _default_tolerance(reference: nn.Module, inputs: Sequence[Tensor], device: torch.device) -> float:
    dtypes = {tensor.dtype for tensor in (*reference.parameters(), *inputs)}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    convolves = any("Conv" in type(module).__name__ for module in reference.modules())
    if device.type == "cuda" and torch.float32 in dtypes and (convolves or torch.backends.cuda.matmul.allow_tf32):
        dtypes.add(torch.float16)  # TF32 has as many digits
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0) or _TOLERANCES[torch.float32]
