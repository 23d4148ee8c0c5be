"""What a plan's file holds and its reports read. Times are predictions in seconds, and sizes are bytes on one rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from torch.distributed.tensor import Placement

from autoshard.costs import CostModel
from autoshard.graph.layout import Layout, OnStages, replace
from autoshard.graph.placements import to_torch
from autoshard.graph.sizes import Shape
from autoshard.plan.decisions import Decisions

SEARCH, BY_PARTS = "search", "parts"
# A transfer is listed among the collectives, with its direction in place of a mesh axis.
HOST_LINKS = {"load": "the link from the host", "offload": "the link to the host"}
SEND = "send"  # to a neighbouring stage of a pipeline, which is listed there too
THREE_DIMENSIONAL = "3D (PP+DP+TP)"  # the baseline


class CollectiveCause(NamedTuple):
    """A cause is a tensor that a collective moves, with the code that makes that necessary."""

    module: str
    source: str  # "file:line", or empty
    parameter: str  # set when the tensor is this parameter or its gradient
    gradient: bool  # whether it is the gradient
    bytes: int


class PlannedCollective(NamedTuple):
    """Describes one call of a collective, at its place in the predicted step."""

    kind: str
    axes: tuple[str, ...]
    bytes: int  # of the whole buffer
    group_size: int
    phase: str  # "forward" or "backward"
    start: float
    time: float
    exposed: float  # the part of `time` that the step waits for
    causes: tuple[CollectiveCause, ...]  # several, if it is a bucket
    repeats: int = 1  # how often it runs in a step. The times and the bytes are those of one call


class ParameterPlan(NamedTuple):
    """Says how one parameter is stored and used."""

    shape: Shape
    dtype: str
    trainable: bool
    aliases: tuple[str, ...]
    layout: Layout  # as stored
    used_as: Layout  # as forward's product reads it
    regathered: bool  # whether backward gathers it again
    local_bytes: int
    # Per axis, how it splits the products that use it: "column", "row", "experts", "masked experts", "width" or "".
    splits: tuple[str, ...] = ()
    gathered_once: bool = False  # whether it stays gathered from the first microbatch to the last
    reduced_once: bool = False  # whether its gradient is reduced only after the last
    holders: tuple[int, ...] = ()  # the places along the pipeline's axis that have it; empty without a pipeline


class StagePlan(NamedTuple):
    """Describes one stage of a pipeline: its blocks, its times and its memory."""

    rank: int  # its place along the pipeline's axis
    first: str  # the first and the last module that it runs, among the repeated blocks and the others with weights
    last: str
    blocks: int
    parameter_bytes: int
    compute: tuple[float, ...]  # one microbatch's time in forward, in backward, and in weight gradients that run apart
    transfer: tuple[float, float]  # from the end of the first two until the neighbour has its results
    opening: float  # the time of its gathers before the first microbatch
    closing: float  # and of its reductions after the last
    peak_memory: int  # of its rank, with that rank's other stages


class Span(NamedTuple):
    """A span is a stretch of the predicted step that does one kind of computing in one module."""

    phase: str  # "forward", "backward" or "optimizer"
    kind: str  # as in `Op.kind`
    module: str
    recomputed: bool
    start: float
    time: float
    memory: int  # the most that is in use during it
    repeats: int = 1  # how often it runs in a step


class Baseline(NamedTuple):
    """A baseline is a textbook strategy, such as FSDP, priced as the plan is."""

    step_time: float
    peak_memory: int
    fits: bool
    # Why not: any of "memory_budget", "param_fraction", "constraints", "dtensor_params" and "time_limit".
    misfits: tuple[str, ...] = ()


class Fallback(NamedTuple):
    """A fallback is an op without a sharding rule, which every rank runs whole."""

    op: str
    calls: int
    time: float  # of the op and the collectives that feed it
    flops: int
    module: str
    source: str


class DenseMask(NamedTuple):
    """Describes the attention masks of one shape and origin that have a value for every query and key."""

    shape: Shape  # for the global batch
    made_from: str  # "argument", "parameter" or "buffer"; empty for a constant that is not causal
    calls: int  # of attention, in forward
    bytes: int  # of the largest on one rank
    time: float  # of the attentions that read them, in both passes
    causal_time: float  # of the same attentions with is_causal=True in place of a mask
    module: str
    source: str


class Blocks(NamedTuple):
    """Describes a run of repeated blocks, and how many of them are recomputed."""

    module: str  # of the first
    repeats: int
    recomputed: int  # in how many a matrix product, convolution or attention is recomputed
    partly_recomputed: int  # in how many others only cheaper ops are
    compiled: int = 0  # how many distinct graphs they are compiled as; 0 if they are not compiled as blocks


class RepeatedWork(NamedTuple):
    """Describes the matrix products, convolutions and attentions that all ranks along some axes compute alike."""

    axes: tuple[str, ...]
    copies: int  # how many ranks compute the same
    time: float  # on one rank
    module: str  # the one around them, or the costliest


class EagerPart(NamedTuple):
    """An eager part is code that cannot be traced, and so runs eagerly."""

    module: str  # empty for the outermost forward
    copies: int  # how many modules run that line
    source: str
    reason: str
    parameter_bytes: int  # of the weights that eager code reads there, whole
    time: float  # measured on the host: its own part of the first forward pass, without the modules that it calls


@dataclass(repr=False)
class PlanRecord:
    """Holds what was decided for a model on a mesh, and what that is predicted to cost. `Plan` adds the methods."""

    model: str
    inputs: tuple[str, ...]  # one rank's arguments
    training: bool  # whether there is a backward pass
    mesh_shape: Shape
    axis_names: tuple[str, ...]
    batch_axes: tuple[str, ...]
    hardware: str
    parameters: dict[str, ParameterPlan]
    collectives: list[PlannedCollective]
    spans: list[Span]
    step_time: float
    # "compute", "exposed communication", "optimizer" and a pipeline's "bubble", which sum to step_time, and "hidden
    # communication"
    times: dict[str, float]
    flops: int  # the matrix arithmetic of the model on the global batch, without recomputed or masked work
    utilization: float  # of the hardware's peak, by those flops
    peak_memory: int
    memory: dict[str, int]  # by kind, at the peak
    memory_budget: int
    attention: tuple[str, ...]  # per axis, what the largest attention is split by: "batch", "head", "sequence" or ""
    blocks: list[Blocks]
    fallbacks: list[Fallback]
    baselines: dict[str, Baseline]
    optimality_gap: float
    timed_out: bool
    timings: dict[str, float]  # measured seconds for each phase of planning
    decisions: Decisions
    recipe: dict[str, Any] = field(default_factory=dict)  # how the command line built the model, if it did
    dense_masks: list[DenseMask] = field(default_factory=list)
    reserved_memory: int = 0  # an estimate of what CUDA and NCCL take beside the peak
    found_by: str = SEARCH  # or the name of the baseline that the search did not beat
    repeated: list[RepeatedWork] = field(default_factory=list)
    derived_budget: int = 0  # FSDP's peak, if the planner aimed for that because only param_fraction was given
    planned_for: str = ""  # the hardware that the decisions were made for, if they were priced again afterwards
    join_batches: bool = True
    eager: list[EagerPart] = field(default_factory=list)
    eager_share: float = 0.0  # of the parameters' bytes, those that eager code reads
    logits_memory: int = 0  # what logits hold at the peak, if `loss_only` could do without them
    tokens: int = 0  # in the global batch: the elements of the first integer input with rows and positions, if any
    # With several microbatches, `collectives` and `spans` have what runs once a step around just one microbatch.
    microbatches: int = 1
    rows: int = 0  # that a rank passes for a whole step, if they are known
    passes_twice: bool = False  # whether all microbatches first go forward, for sums that the gradients depend on
    host_memory: int = 0  # what a rank offloads
    on_host: dict[str, int] = field(default_factory=dict)  # the same by kind
    precision: str = ""  # the dtypes of the weights, the gradients and the optimizer's state, in words
    settings: dict[str, str] = field(default_factory=dict)  # the options that are not at their defaults, as Python
    pipeline_axis: str = ""
    schedule: str = ""  # "1F1B" or "zero-bubble 1F1B", either of which may be "interleaved"
    stages: list[StagePlan] = field(default_factory=list)  # empty without a pipeline
    shown_rank: int = 0  # the busiest place on the pipeline's axis, which `times`, `collectives` and `spans` describe
    other_collectives: list[PlannedCollective] = field(default_factory=list)  # the other places', without their starts
    peak_span: Span | None = None  # under a pipeline, the one in which the fullest place reaches its peak
    chunked_logits: bool = False  # whether the loss is computed from chunks of the vocabulary

    @property
    def layouts(self) -> dict[str, Layout]:
        """Those of the parameters, by their first names, with the stages that hold them."""
        found = {name: item.layout for name, item in self.parameters.items()}
        if self.stages:
            axis = self.axis_names.index(self.pipeline_axis)
            for name, item in self.parameters.items():
                if len(item.holders) < self.mesh_shape[axis]:
                    found[name] = replace(item.layout, axis, OnStages(item.holders))
        return found

    @property
    def placements(self) -> dict[str, tuple[Placement, ...]]:
        """How each parameter is stored, under each of its names. On a pipeline's axis, see its `holders`."""
        return {
            alias: to_torch(item.shape, item.layout, self.mesh_shape)
            for name, item in self.parameters.items()
            for alias in (name, *item.aliases)
        }


_Solved = TypeVar("_Solved", bound=PlanRecord, covariant=True)


class Replanner(Protocol[_Solved]):
    """Solves again from the trace behind a plan. It exists only in the process that planned."""

    def replan(self, **options: Any) -> _Solved:
        """Solve again with these options changed."""

    def price(self, plan: Any, cost_model: CostModel) -> _Solved:
        """The same decisions, with their times under another cost model."""
