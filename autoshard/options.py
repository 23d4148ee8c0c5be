"""The options of `auto_parallelize` and `make_plan`, checked and put into the form that the compiler uses."""

from __future__ import annotations

import fnmatch
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.optim import Optimizer

from autoshard._torch.tensors import is_strided
from autoshard.cache.folder import CacheFolder, cache_folder
from autoshard.costs import CostModel
from autoshard.costs.optimizers import OptimizerCost, optimizer_cost
from autoshard.costs.reserve import default_budget, default_host_budget
from autoshard.costs.topology import Topology
from autoshard.errors import AutoshardError, refuse, suggestion
from autoshard.graph.layout import REPLICATE, SUM, Layout, Shard, is_valid, padded_shape
from autoshard.graph.placements import from_torch
from autoshard.graph.sizes import Shape
from autoshard.limits import check_ranks
from autoshard.plan.decisions import Offloaded
from autoshard.units import parse_bytes

Axis = str | int  # a mesh axis, by its name or its position
OptimizerKind = str | float | type[Optimizer] | Optimizer | Sequence[Optimizer]
OffloadMode = bool | Literal["auto"]
Constraints = Mapping[str, Sequence[dtensor.Placement]]
PassList = Iterable[str | Callable[[torch.fx.GraphModule], object]]

PASSES = ("flatten", "bucket", "overlap", "specialize", "reorder")
MOST_AXES = 3  # beside a pipeline's
AUTO = "auto"
_AXIS_NAMES = {1: ("dp",), 2: ("dp", "tp"), 3: ("dp", "cp", "tp")}
DEFAULTS: Mapping[str, Any] = {
    **dict.fromkeys(("memory_budget", "param_fraction", "constraints", "reshard_after_forward", "mixed_precision")),
    **dict.fromkeys(("batch_axes", "pipeline_axis", "input_placements", "pad_values", "cost_model", "passes")),
    **dict.fromkeys(("loss_only", "dtensor_params", "accumulation"), False),
    **dict.fromkeys(("join_batches", "fold"), True),
    **{"ignored_modules": (), "optimizer": "adamw", "time_limit": 60.0, "microbatches": 1},
    **{"offload": AUTO, "host_memory_budget": None, "cache": None},
}


@dataclass(frozen=True)
class Options:
    """Holds the checked options: all that planning depends on, apart from the model and its inputs."""

    mesh: Shape  # of one pipeline stage, so with a size of 1 on the pipeline's axis
    whole_mesh: Shape
    pipeline_axis: int | None
    microbatches: int | None  # None leaves the count to the planner
    axis_names: tuple[str, ...]
    join_batches: bool
    batch_axes: tuple[int, ...]  # along which the ranks' rows are joined
    own_axes: tuple[int, ...]  # along which each rank computes on its own inputs, as under join_batches=False
    loss_only: bool
    input_placements: Mapping[str, dtensor.Placement]
    pad_values: Mapping[str, float]
    cost_model: CostModel
    gloo: bool  # whether that carries the collectives
    nodes: tuple[int, ...]  # each rank's, on a running mesh
    memory_budget: int
    budget_given: bool
    param_fraction: float | None
    constraints: Mapping[str, Layout]  # by each parameter's first name
    mixed_precision: Any
    reshard_after_forward: bool | None
    passes: tuple[str, ...]
    user_passes: tuple[Callable[..., Any], ...]
    ignored_modules: tuple[torch.nn.Module, ...]
    dtensor_params: bool
    optimizer: OptimizerCost
    optimizer_state: float  # in copies of the trained parameters, on average
    offload: OffloadMode
    host_memory_budget: int
    host_budget_given: bool
    ranks_per_host: int
    accumulation: bool
    time_limit: float
    fold: bool
    cache: CacheFolder | None
    offloaded: Offloaded = Offloaded()  # noqa: RUF009 (it is immutable)
    only_activations: bool = False  # whether nothing else may be offloaded beyond that
    fused: bool = False  # whether a budget that the user gave must leave room for Inductor's fused kernels
    prices_fusion: bool = False  # whether pointwise ops are priced as Inductor's fused kernels
    is_part: bool = False  # whether the model is a submodule that eager code calls
    head_width: int = 0  # for such a submodule, the number of the whole model's logits, if it has any
    whole_step: bool = False  # whether the call is `forward_backward`, which runs all microbatches and stages

    @property
    def pipeline_ranks(self) -> int:
        return 1 if self.pipeline_axis is None else self.whole_mesh[self.pipeline_axis]

    @property
    def cuts_steps(self) -> bool:
        """Whether `forward_backward` does more than call the model and `backward`."""
        return self.microbatches != 1 or self.pipeline_ranks > 1

    @property
    def is_staged(self) -> bool:
        """Whether the call runs as microbatches through stages, of which there may be just one."""
        return self.whole_step or self.pipeline_ranks > 1

    @property
    def can_load_weights(self) -> bool:
        """Whether parameters may be offloaded. A user's pass gets one graph, which a compiler could reorder."""
        return not (self.user_passes or self.dtensor_params or self.pipeline_ranks > 1)

    def for_call(self, whole_step: bool) -> Options:
        """A plain call is one microbatch."""
        return replace(self, whole_step=whole_step, microbatches=self.microbatches if whole_step else 1)

    @property
    def data_ranks(self) -> int:
        """How many different sets of rows are joined."""
        return math.prod(self.mesh[axis] for axis in self.batch_axes)

    @property
    def own_ranks(self) -> int:
        """How many ranks compute on inputs of their own, and have their gradients averaged."""
        return math.prod(self.mesh[axis] for axis in self.own_axes)

    @property
    def row_axes(self) -> tuple[int, ...]:
        """The user's `batch_axes`, in either meaning."""
        return self.batch_axes + self.own_axes

    def pending_mean(self, layout: Layout) -> Layout:
        """That of a parameter's gradient which each rank has computed in this layout from its own inputs."""
        own = [axis for axis in self.own_axes if self.mesh[axis] > 1 and layout[axis] == REPLICATE]
        return tuple(SUM if axis in own else placement for axis, placement in enumerate(layout))

    @property
    def frees_gradients(self) -> bool:
        """Whether a block's gradients are added to earlier ones during backward. Users' passes get one whole graph."""
        return (self.accumulation or self.whole_step) and not self.user_passes

    def reduce_dtype(self, traced: torch.dtype) -> torch.dtype:
        """The dtype in which a gradient of that dtype is summed across ranks."""
        return (traced.is_floating_point and getattr(self.mixed_precision, "reduce_dtype", None)) or traced


def given_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the options from a public function's `locals()`. Those that a stored plan can supply are absent if None."""
    from_plan = ("join_batches", "batch_axes", "microbatches", "pipeline_axis")
    return {name: arguments[name] for name in DEFAULTS if arguments[name] is not None or name not in from_plan}


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def check_mesh(
    shape: Any, names: Sequence[str] | None = None, pipeline_axis: Any = None
) -> tuple[Shape, tuple[str, ...]]:
    """Among axes that have no names, a pipeline's is the first unless it is given by its position."""
    if isinstance(shape, Mapping):
        shape, names = tuple(shape.values()), tuple(shape)
    sizes = (shape,) if isinstance(shape, int) else shape
    if not isinstance(sizes, Sequence) or not all(type(size) is int and size > 0 for size in sizes):
        refuse("The mesh shape", shape, 'positive integers, such as (8, 8) or {"dp": 8, "tp": 8}')
    if not 1 <= len(sizes) <= MOST_AXES + (pipeline_axis is not None):
        raise AutoshardError(
            f"The mesh has {len(sizes)} axes, and 1 to {MOST_AXES} are supported, beside a pipeline_axis. Merge some."
        )
    check_ranks(math.prod(sizes))
    if names or pipeline_axis is None or pipeline_axis in _AXIS_NAMES.get(len(sizes), ()):
        return tuple(sizes), tuple(names or _AXIS_NAMES[len(sizes)])
    named = list(_AXIS_NAMES.get(len(sizes) - 1, ()))
    if type(pipeline_axis) is int:
        named.insert(pipeline_axis % len(sizes), "pp")
    else:
        named.insert(0, pipeline_axis if isinstance(pipeline_axis, str) else "pp")
    return tuple(sizes), tuple(named)


def check_options(
    given: Mapping[str, Any],
    mesh: Shape,
    names: tuple[str, ...],
    parameters: Sequence[tuple[Sequence[str], Shape]],
    trained: Sequence[tuple[str, Shape, torch.dtype]],
    topology: Topology | None = None,
) -> Options:
    """Check the user's options and fill in the defaults. `parameters` has all names of each."""
    for key in given.keys() - DEFAULTS.keys():
        raise AutoshardError(f"There is no option {key!r}.{suggestion(key, DEFAULTS)}")
    o = {**DEFAULTS, **given}
    costs = o["cost_model"]
    if not isinstance(costs, CostModel):
        refuse("cost_model", costs, 'a CostModel, such as CostModel.preset("h100")')
    fraction = o["param_fraction"]
    if fraction is not None and not (_is_number(fraction) and fraction > 0):
        refuse("param_fraction", fraction, "a share above 0, such as 0.5")
    for key in ("reshard_after_forward", "dtensor_params", "accumulation", "fold", "join_batches", "loss_only"):
        if not isinstance(o[key], bool) and o[key] is not DEFAULTS[key]:
            refuse(key, o[key], "True or False")
    if not (_is_number(o["time_limit"]) and o["time_limit"] > 0):
        refuse("time_limit", o["time_limit"], "a positive number of seconds")
    _check_precision(o["mixed_precision"])
    pipeline = None if o["pipeline_axis"] is None else _axis("pipeline_axis", o["pipeline_axis"], names)
    stage_mesh = tuple(1 if axis == pipeline else ranks for axis, ranks in enumerate(mesh))
    if stage_mesh != mesh and o["dtensor_params"]:
        raise AutoshardError("A DTensor cannot lie on one stage of a pipeline. Leave out dtensor_params.")
    if stage_mesh != mesh and o["ignored_modules"]:
        raise AutoshardError("A pipeline cannot run ignored_modules, which are eager. Leave out one of the two.")
    joins, axes = o["join_batches"], _batch_axes(o["batch_axes"], names, pipeline)
    for key in ("input_placements", "pad_values"):
        if o[key] and not joins:
            raise AutoshardError(f"{key} says how the ranks' inputs are joined. Leave it out with join_batches=False.")
    passes = _passes(o["passes"])
    budget = o["memory_budget"]
    if topology is None:  # a guess, for a mesh that does not exist yet
        gloo, nodes = costs.device_type == "cpu", tuple[int, ...]()
        sharing = min(costs.node_size, math.prod(mesh)) if gloo else 1
    else:
        gloo, nodes, sharing = topology.backend == "gloo", topology.nodes(costs), topology.ranks_per_device
    room = default_budget(costs, mesh, sharing, 1 if pipeline is None else mesh[pipeline])
    optimizer, host_budget = optimizer_cost(o["optimizer"], {}), o["host_memory_budget"]
    sizes = [math.prod(shape) * dtype.itemsize for _, shape, dtype in trained]
    state = sum(size * optimizer.state(*item) for size, item in zip(sizes, trained, strict=True))
    ranks_per_host = min(costs.node_size, math.prod(mesh))
    return Options(
        mesh=stage_mesh,
        whole_mesh=mesh,
        pipeline_axis=pipeline,
        microbatches=_microbatches(o["microbatches"], joins) or (1 if o["ignored_modules"] else None),
        axis_names=names,
        join_batches=joins,
        batch_axes=axes if joins else (),
        own_axes=() if joins else axes,
        loss_only=o["loss_only"],
        input_placements=_input_placements(o["input_placements"]),
        pad_values=_pad_values(o["pad_values"]),
        cost_model=costs,
        gloo=gloo,
        nodes=nodes,
        memory_budget=parse_bytes("memory_budget", room if budget is None else budget),
        budget_given=budget is not None,
        param_fraction=fraction,
        constraints=_constraints(
            {} if o["constraints"] is None else o["constraints"], parameters, stage_mesh, pipeline
        ),
        mixed_precision=o["mixed_precision"],
        reshard_after_forward=o["reshard_after_forward"],
        passes=tuple(name for name in PASSES if name in passes),
        user_passes=tuple(item for item in passes if callable(item)),
        ignored_modules=tuple(o["ignored_modules"]),
        dtensor_params=o["dtensor_params"],
        optimizer=optimizer,
        optimizer_state=state / sum(sizes) if sum(sizes) else optimizer.copies,
        offload=_offload(o["offload"], costs.device_type != "cpu" or host_budget is not None),
        host_memory_budget=parse_bytes(
            "host_memory_budget", default_host_budget(costs, ranks_per_host) if host_budget is None else host_budget
        ),
        host_budget_given=host_budget is not None,
        ranks_per_host=ranks_per_host,
        accumulation=o["accumulation"],
        time_limit=o["time_limit"],
        fold=o["fold"],
        cache=cache_folder(o["cache"]),
    )


def _offload(mode: Any, frees_memory: bool) -> OffloadMode:
    """A CPU rank's memory is the host's, so there it has to be asked for."""
    if not isinstance(mode, bool) and not (isinstance(mode, str) and mode == AUTO):
        refuse("offload", mode, 'True, False or "auto"')
    return mode if frees_memory or mode is True else False  # type: ignore[return-value]


def _check_precision(policy: Any) -> None:
    if policy is None:
        return
    if not isinstance(policy, MixedPrecisionPolicy):
        refuse("mixed_precision", policy, "a torch.distributed.fsdp.MixedPrecisionPolicy")
    for field in ("param_dtype", "reduce_dtype", "output_dtype"):
        dtype = getattr(policy, field)
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            refuse(f"mixed_precision.{field}", dtype, "a floating-point dtype or None")


def _passes(passes: Any) -> tuple[Any, ...]:
    if passes is None:
        return PASSES
    if isinstance(passes, str | Mapping) or not isinstance(passes, Iterable):
        refuse("passes", passes, f"a sequence of names from {PASSES} and functions of a GraphModule")
    passes = tuple(passes)
    for item in passes:
        if not callable(item) and item not in PASSES:
            raise AutoshardError(f"passes has {item!r}, which is not among {PASSES}.{suggestion(item, PASSES)}")
    return passes


def _axis(option: str, axis: Any, names: tuple[str, ...]) -> int:
    if axis not in names and not (type(axis) is int and -len(names) <= axis < len(names)):
        raise AutoshardError(f"{option} names the unknown axis {axis!r}. The mesh's axes are {names}.")
    return names.index(axis) if axis in names else axis % len(names)


def _batch_axes(axes: Any, names: tuple[str, ...], pipeline: int | None) -> tuple[int, ...]:
    if axes is None:
        return tuple(axis for axis in range(len(names)) if axis != pipeline)
    listed = axes if isinstance(axes, Iterable) and not isinstance(axes, str) else [axes]
    found = [_axis("batch_axes", axis, names) for axis in listed]
    if len(set(found)) < len(found):
        refuse("batch_axes", axes, "distinct axes")
    if pipeline is not None and pipeline in found:
        raise AutoshardError(
            f"Ranks along the pipeline_axis {names[pipeline]!r} pass the same rows. Leave it out of batch_axes."
        )
    return tuple(sorted(found))


def _microbatches(count: Any, joins: bool) -> int | None:
    if type(count) is int and count > 0:
        return count
    if not (isinstance(count, str) and count == AUTO):
        refuse("microbatches", count, 'a positive integer or "auto"')
    if not joins:
        raise AutoshardError(
            "With join_batches=False the loss is the mean over the microbatches, and so depends on their count. Pass "
            'a number in place of microbatches="auto".'
        )
    return None


def _input_placements(given: Any) -> dict[str, dtensor.Placement]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        refuse("input_placements", given, 'a dict such as {"pixel_values": Shard(0), "num_items_in_batch": Partial()}')
    for name, placement in given.items():
        if type(placement) not in (dtensor.Shard, dtensor.Replicate) and placement != dtensor.Partial():
            wanted = "one of Shard(dim), Replicate() and Partial() from torch.distributed.tensor"
            refuse(f"input_placements[{name!r}]", placement, wanted)
    return dict(given)


def _pad_values(given: Any) -> dict[str, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        refuse("pad_values", given, 'a dict such as {"tokens": 0, "targets": -100}')
    for name, value in given.items():
        if not isinstance(value, numbers.Real):
            refuse(f"pad_values[{name!r}]", value, "a number")
    return dict(given)


def _constraints(
    given: Any, parameters: Sequence[tuple[Sequence[str], Shape]], mesh: Shape, pipeline: int | None
) -> dict[str, Layout]:
    if not isinstance(given, Mapping) or not all(isinstance(glob, str) for glob in given):
        refuse("constraints", given, 'a dict such as {"layers.*.up.weight": (Replicate(), Shard(0))}')
    layouts: dict[str, tuple[Layout, str]] = {}
    for glob, placements in given.items():
        about = f"constraints[{glob!r}]"
        if pipeline is not None and isinstance(placements, tuple | list) and len(placements) == len(mesh) - 1:
            placements = (*placements[:pipeline], dtensor.Replicate(), *placements[pipeline:])
        if not isinstance(placements, Sequence) or isinstance(placements, str) or len(placements) != len(mesh):
            refuse(about, placements, f"a tuple of length {len(mesh)}, one placement for each axis of the mesh {mesh}")
        if not all(isinstance(p, dtensor.Shard | dtensor.Replicate) or is_strided(p) for p in placements):
            refuse(about, placements, "made of Shard(dim) and Replicate() from torch.distributed.tensor")
        if pipeline is not None and not placements[pipeline].is_replicate():
            raise AutoshardError(f"{about} shards along the pipeline's axis. Leave that axis out, or put Replicate().")
        matches = [pair for pair in parameters if any(fnmatch.fnmatchcase(name, glob) for name in pair[0])]
        if not matches:
            known = [name for names, _ in parameters for name in names]
            hint = suggestion(glob, known) or f" Names look like {known[:2]}."
            raise AutoshardError(f"{about} matches no parameter.{hint}")
        for (name, *_), shape in matches:
            layout = _constraint_layout(about, name, shape, placements, mesh)
            if layouts.setdefault(name, (layout, glob))[0] != layout:
                raise AutoshardError(f"{about} and constraints[{layouts[name][1]!r}] conflict on {name}. Narrow one.")
    return {name: layout for name, (layout, _) in layouts.items()}


def _constraint_layout(about: str, name: str, shape: Shape, placements: Sequence[Any], mesh: Shape) -> Layout:
    ndim = max(len(shape), 1)  # a scalar takes one element on every rank, sharded or not
    if all(p.is_replicate() or -ndim <= p.dim < ndim for p in placements):
        layout = from_torch(shape, placements, mesh)
        blocks = all(p.block for p in layout if isinstance(p, Shard))
        if blocks and is_valid(padded_shape(shape, layout, mesh), layout, mesh):
            return layout
    raise AutoshardError(f"{about} asks for {tuple(placements)}, which does not fit {name} of shape {shape}.")
