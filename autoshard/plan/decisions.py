"""What the planner decided for one traced graph. Lowering needs nothing else, not even a cost model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from autoshard.graph.ir import Unit
from autoshard.graph.layout import Layout

Picks = tuple[tuple[int, int] | None, ...]  # per mesh axis: the factor of the op's rule that it splits, and the block


class BucketPolicy(NamedTuple):
    """Tells the passes how to bucket and overlap one kind of collective on one group."""

    kind: str
    axes: tuple[int, ...]
    bucket_bytes: int
    member_bytes: int  # larger tensors go alone, since copying them costs more than a call
    flops_per_byte: float  # the arithmetic that hides one byte
    chunk_bytes: int = 0  # the least that is not mostly latency; 0 if compute can hide nothing


class Offloaded(NamedTuple):
    """Names what lives in host memory. An offloaded parameter's gradient and state live there too."""

    parameters: tuple[str, ...] = ()
    state: tuple[str, ...] = ()  # the parameters whose optimizer state does
    activations: bool = False  # whether some of what blocks save does, from forward to backward

    @property
    def lasting(self) -> Offloaded:
        """The part that is there between steps, and so binds every plan of a model."""
        return self._replace(activations=False)


class StageDecisions(NamedTuple):
    """Holds the decisions for one pipeline stage. Apart from `start`, they replace the graph's of the same names."""

    start: int  # the position of its first block or op in forward
    recomputed: list[Unit]
    memory_cap: int
    fixed_bytes: int
    gathered_once: list[int]
    reduced_once: list[int]


@dataclass(frozen=True)
class Decisions:
    """Holds all that the planner chose. It refers only to the joint graph, so it outlasts changes to lowering."""

    fingerprint: str  # of the graph that these refer to
    picks: list[Picks]  # per op
    storage: list[Layout]  # per parameter
    used_as: list[Layout]  # per parameter: what it is gathered to
    shared_layouts: list[tuple[int, int, Layout]]  # (op, result, the layout that the result's readers share)
    flattened: list[tuple[str, tuple[int, ...], int]] = field(default_factory=list)  # (kind, axes, elements)
    recomputed: list[Unit] = field(default_factory=list)  # what backward runs again
    passes: tuple[str, ...] = ()
    links: list[BucketPolicy] = field(default_factory=list)
    memory_cap: int = 0  # the peak that the passes may fill up to
    fixed_bytes: int = 0  # the part of the peak that is outside the graphs
    gloo: bool = False
    device_type: str = ""  # whose kernels' scratch memory the passes leave room for; older plans left none
    sizes: tuple[int, ...] = ()  # the values of the symbols for which these were made, if sizes change
    fused: bool = False  # whether they also leave room for Inductor's fused kernels
    blocks: bool = False  # whether repeated blocks are lowered once and called
    accumulates: bool = False  # whether the passes count on gradients being freed as they are handed over
    microbatches: int = 1  # the graph is that of one
    gathered_once: list[int] = field(default_factory=list)  # the parameters that stay gathered between microbatches
    reduced_once: list[int] = field(default_factory=list)  # those whose gradients are reduced after the last
    stages: list[StageDecisions] = field(default_factory=list)  # empty for a plain call without a pipeline
    offloaded: Offloaded = Offloaded()  # noqa: RUF009 (it is immutable)
    offloaded_bytes: int = 0  # the most that one block offloads of what it saves, unless its input is larger
    splits_backward: bool = False  # whether the weight gradients run apart, under a zero-bubble schedule

    def phases(self, trains: bool) -> int:
        """Return how many passes a microbatch takes through each stage."""
        return 2 + self.splits_backward if trains else 1

    def for_stage(self, number: int) -> Decisions:
        own = self.stages[number]._asdict()
        del own["start"]
        return replace(self, stages=[], **own)

    def as_stage(self, start: int) -> StageDecisions:
        return StageDecisions(start, *(getattr(self, name) for name in StageDecisions._fields[1:]))
