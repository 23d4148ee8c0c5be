"""The plan as users see it. Times are predictions in seconds, and sizes are bytes on one rank."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.distributed.tensor import Placement

from autoshard.errors import AutoshardError, refuse
from autoshard.files import FilePath, write_text
from autoshard.graph.layout import Layout
from autoshard.graph.placements import to_torch
from autoshard.graph.sizes import Shape
from autoshard.options import Options
from autoshard.plan import storage
from autoshard.plan.decisions import Decisions

if TYPE_CHECKING:
    from autoshard.report.sheet import Sheet
    from autoshard.report.sweep import Sweep


class Cause(NamedTuple):
    module: str
    source: str  # "file:line", or empty
    parameter: str  # set when the tensor is this parameter or its gradient
    gradient: bool  # whether it is the gradient
    bytes: int


class PlannedCollective(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    bytes: int  # of the whole buffer
    group_size: int
    phase: str  # "forward" or "backward"
    start: float
    time: float
    exposed: float  # the part of `time` that the step waits for
    causes: tuple[Cause, ...]  # several, if it is a bucket


class ParameterPlan(NamedTuple):
    shape: Shape
    dtype: str
    trainable: bool
    aliases: tuple[str, ...]
    layout: Layout  # as stored
    used_as: Layout  # as gathered for computing
    regathered: bool  # whether backward gathers it again
    local_bytes: int
    splits: tuple[str, ...] = ()  # per axis, how it splits the products that use it: "column", "row" or ""


class Span(NamedTuple):
    """A stretch of computing of one kind in one module."""

    phase: str  # "forward", "backward" or "optimizer"
    kind: str  # as in `Op.kind`
    module: str
    recomputed: bool
    start: float
    time: float
    memory: int  # the most that is in use during it


class Baseline(NamedTuple):
    step_time: float
    peak_memory: int
    fits: bool  # the memory budget, param_fraction and constraints


class Fallback(NamedTuple):
    """An op without a sharding rule, which every rank runs whole."""

    op: str
    calls: int
    time: float  # of the op and the collectives that feed it
    flops: int
    module: str
    source: str


class DenseMask(NamedTuple):
    """Attention masks of one shape and origin that have a value for every query and key."""

    shape: Shape  # for the global batch
    made_from: str  # "argument", "parameter" or "buffer"; empty for a constant that is not causal
    calls: int  # of attention, in forward
    bytes: int  # of the largest on one rank
    time: float  # of the attentions that read them, in both passes
    causal_time: float  # of the same attentions with is_causal=True in place of a mask
    module: str
    source: str


class Blocks(NamedTuple):
    """A run of repeated blocks."""

    module: str  # of the first
    repeats: int
    recomputed: int  # in how many a matrix product, convolution or attention is recomputed
    partly_recomputed: int  # in how many others only cheaper ops are


@dataclass(repr=False)
class Plan:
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
    # "compute", "exposed communication" and "optimizer", which sum to step_time, and "hidden communication"
    times: dict[str, float]
    flops: int  # the matrix arithmetic of the model on the global batch, without recomputation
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
    timings: dict[str, float]  # measured seconds for each stage of planning
    decisions: Decisions
    recipe: dict[str, Any] = field(default_factory=dict)  # how the command line built the model, if it did
    dense_masks: list[DenseMask] = field(default_factory=list)
    reserved_memory: int = 0  # an estimate of what CUDA and NCCL take beside the peak
    # These two live only in the process that solved, and are never stored.
    solver: Callable[..., Plan] | None = field(default=None, compare=False)  # holds the trace
    options: Options | None = field(default=None, compare=False)

    @property
    def placements(self) -> dict[str, tuple[Placement, ...]]:
        """How each parameter is stored, under each of its names."""
        return {
            alias: to_torch(item.shape, item.layout, self.mesh_shape)
            for name, item in self.parameters.items()
            for alias in (name, *item.aliases)
        }

    def replan(self, **options: Any) -> Plan:
        """Solve again with these options changed, without tracing again."""
        if self.solver is None:
            raise AutoshardError("A plan that was loaded from a file has no trace to solve again. Call make_plan.")
        return self.solver(**options)

    def explain(self, name: str, *, seconds: float = 5.0) -> str:
        """For a parameter, a module or a glob: what was chosen, the collectives that it causes, and the alternatives.

        Each alternative is solved for. After the first two, none is begun once that many seconds have passed.
        """
        from autoshard.report.explain import explain

        return str(explain(self, name, seconds))

    def diff(self, other: Plan) -> str:
        """What changes from this plan to the other."""
        from autoshard.report.diff import diff

        if not isinstance(other, Plan):
            refuse("other", other, "a Plan, such as Plan.load(path) returns")
        return str(diff(self, other))

    def sweep(self, field: str, values: Iterable[Any]) -> Sweep:
        """Solve again for each value of a cost-model field, such as "inter_node.bandwidth". Print the result."""
        from autoshard.report.sweep import sweep

        return sweep(self, field, values)

    def to_html(self, path: FilePath) -> None:
        """Write the report as one page that needs no network."""
        from autoshard.report.page import page

        write_text(path, "report", page(self))

    def to_perfetto(self, path: FilePath) -> None:
        """Write the predicted timeline as JSON that Perfetto opens."""
        from autoshard.report.perfetto import trace

        write_text(path, "timeline", trace(self))

    def save(self, path: FilePath) -> None:
        """Write the plan as JSON. A failure leaves an older file as it was."""
        storage.write(path, self)

    @classmethod
    def load(cls, path: FilePath) -> Plan:
        """Read a saved plan. It can be reported on and applied, but has no trace to solve again."""
        return storage.read(path, cls)

    def __str__(self) -> str:
        return str(self.__rich__())

    def __repr__(self) -> str:
        return f"<Plan for {self.model} on the mesh {self.mesh_shape}; print it for the report>"

    def __rich__(self) -> Sheet:
        from autoshard.report.summary import summary

        return summary(self)

    def _repr_html_(self) -> str:
        from autoshard.report.page import frame

        return frame(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "solver": None, "options": None}
