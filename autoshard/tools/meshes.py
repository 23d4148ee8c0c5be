"""Ranks the mesh shapes for a number of devices, at one global batch."""

from __future__ import annotations

import copy
import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Never

from torch import Tensor, nn
from torch.distributed.tensor import Placement

from autoshard.api import check_examples, trace_for_planning, warn_of
from autoshard.cache.folder import CacheOption
from autoshard.capture.call import flatten_call, show_arguments
from autoshard.capture.tree import flatten, unflatten
from autoshard.costs import CostModel, for_planning
from autoshard.errors import AutoshardError, MemoryBudgetError, refuse
from autoshard.limits import check_ranks
from autoshard.options import DEFAULTS, OffloadMode, OptimizerKind
from autoshard.partition.microbatch import counts_for
from autoshard.plan.record import THREE_DIMENSIONAL
from autoshard.planner.planner import Planner
from autoshard.progress import Progress
from autoshard.report.meshes import Candidate, MeshRanking

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy  # slow to import

_CLOSE = 1.12  # meshes whose estimates are within this factor of the best are planned
_MOST_PLANNED = 4
_PATIENCE = 1.5  # times `time_limit`, by which the last plan should be finished
_REFINED = 3  # so many of the best meshes are planned with the next smaller and larger counts of microbatches too
_MOST_POSITION_RANKS = 16


def search_meshes(
    model: nn.Module,
    devices: int,
    example_inputs: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    node_size: int | None = None,
    global_batch: int | None = None,
    microbatches: int | Literal["auto"] | None = None,
    cost_model: CostModel | None = None,
    memory_budget: int | str | None = None,
    param_fraction: float | None = None,
    optimizer: OptimizerKind = "adamw",
    accumulation: bool = False,
    offload: OffloadMode = "auto",
    host_memory_budget: int | str | None = None,
    mixed_precision: MixedPrecisionPolicy | None = None,
    loss_only: bool = False,
    join_batches: bool = True,
    input_placements: Mapping[str, Placement] | None = None,
    reshard_after_forward: bool | None = None,
    time_limit: float = 60.0,
    fold: bool = True,
    cache: CacheOption = None,
    passes: Sequence[str | Callable[..., object]] | None = None,
    ignored_modules: Sequence[nn.Module] = (),
    dtensor_params: bool = False,
    backend: str | Callable[..., Any] | None = None,
    **others: Never,
) -> MeshRanking:
    """Plan the model on the mesh shapes that `devices` devices can form, and rank them by predicted step time.

    The shapes are the flat mesh and each (dp, tp) mesh whose tp axis lies within a node. Rows differ on every rank if
    there are enough to share out, and otherwise along dp only. For example::

        ranking = autoshard.search_meshes(model, 64, (rows,), global_batch=512, microbatches="auto")
        print(ranking)
        ranking.best.save("plan.json")

    Args:
        example_inputs, example_kwargs: One rank's arguments on the flat mesh, with their rows on dimension 0.
        node_size: The number of devices in a node. The default is the cost model's.
        global_batch: The rows of all ranks together. The default is the examples' rows times `devices`.
        microbatches: If given, the plans are for `forward_backward`, and meshes may also have an axis of pipeline,
            context or expert parallelism. Only those that are estimated to be fastest are planned.
        join_batches, input_placements: As in `make_plan`, but not together with `microbatches`.
        offload: With "auto", meshes are planned with offloading only if none fits without.
        host_memory_budget, cost_model, memory_budget, param_fraction, optimizer, accumulation,
        mixed_precision, loss_only,
        reshard_after_forward, time_limit, fold, passes, ignored_modules, dtensor_params, backend: As in `make_plan`.
        others: A misspelt option raises an AutoshardError, and so does one that refers to a single mesh.
    """
    options = {name: value for name, value in locals().items() if name in DEFAULTS} | {"backend": backend, **others}
    if microbatches is None:
        del options["microbatches"]
    for name, count in (("devices", devices), ("node_size", node_size), ("global_batch", global_batch)):
        if not (type(count) is int and count > 0) and (count is not None or name == "devices"):
            refuse(name, count, "a positive integer")
    check_ranks(devices)
    for name in ("batch_axes", "constraints", "pipeline_axis"):
        if options.get(name) is not None:
            raise AutoshardError(f"{name} refers to one mesh, so search_meshes cannot take it. Use make_plan.")
    if global_batch is not None and input_placements:
        raise AutoshardError(
            "global_batch resizes dimension 0 of the examples, and cannot follow input_placements. Leave it out, and "
            "pass one rank's examples."
        )
    if microbatches is not None and (input_placements or join_batches is False):
        raise AutoshardError(
            "With microbatches, search_meshes traces the global batch once, which join_batches=False and "
            "input_placements rule out. Leave those out for the search, or use make_plan."
        )
    if not isinstance(cost_model, CostModel | None):
        refuse("cost_model", cost_model, 'a CostModel, such as CostModel.preset("h100")')
    costs = options["cost_model"] = copy.deepcopy(cost_model or for_planning())
    costs.node_size = node_size or costs.node_size
    examples = check_examples(example_inputs, example_kwargs) or ((), {})
    return _MeshSearch(model, devices, examples, global_batch, options).run()


class _Degrees(NamedTuple):
    """The degrees of a mesh are its numbers of pipeline, data, context, tensor and expert parallel ranks."""

    pp: int
    dp: int
    cp: int = 1
    tp: int = 1
    ep: int = 1

    @property
    def mesh(self) -> dict[str, int]:
        return {name: ranks for name, ranks in self._asdict().items() if ranks > 1 or name == "dp"}


class _MeshSearch:
    """A mesh search enumerates the meshes for one call of `search_meshes`, traces the model and plans.

    A plain call has few meshes, and all are planned. With microbatches there are many, so estimates choose as many as
    there is time for.
    """

    def __init__(
        self, model: nn.Module, devices: int, examples: Any, global_batch: int | None, options: Mapping[str, Any]
    ) -> None:
        self._model, self._devices, self._options = model, devices, options
        self._whole_step, self._node_size = "microbatches" in options, options["cost_model"].node_size
        self._structure, self._tensors = flatten_call(*examples)
        in_given_order: list[Tensor] = []  # `flatten_call` sorts the keywords
        flatten(examples, in_given_order, inputs=True)
        self._example_rows = next((len(tensor) for tensor in in_given_order if tensor.ndim), 0)
        if not self._example_rows:
            raise AutoshardError("search_meshes needs example_inputs or example_kwargs with rows on dimension 0.")
        self._global_batch = global_batch or self._example_rows * devices
        self._traces: dict[object, tuple[Planner, float]] = {}  # each with the seconds that it took
        self._offload = options["offload"]
        self._start, self._durations = time.monotonic(), list[float]()

    def run(self) -> MeshRanking:
        meshes = [degrees for degrees in self._meshes() if not self._global_batch % self._data_ranks(degrees)]
        if not meshes:
            raise AutoshardError(
                f"A global batch of {self._global_batch} cannot be shared out over {self._devices} devices in nodes of "
                f"{self._node_size}. Use a multiple of {self._devices // math.gcd(self._devices, self._node_size)}."
            )
        for offload in (False, "auto") if self._options["offload"] == "auto" else (self._options["offload"],):
            self._offload = offload
            candidates = self._plan_likeliest(meshes) if self._whole_step else [self._plan(mesh, 1) for mesh in meshes]
            if any(candidate.plan for candidate in candidates) or self._options["cost_model"].device_type == "cpu":
                break
        for planner, _ in self._traces.values():
            warn_of(planner)
        candidates.sort(key=_fastest_first)
        if (error := candidates[0].refusal) and not isinstance(error, MemoryBudgetError):
            raise error  # it is the model or the options that are at fault, since no mesh gets further
        return MeshRanking(self._global_batch, candidates)

    def _meshes(self) -> Iterator[_Degrees]:
        """Yield the meshes whose tp axis lies within a node. Only a search with microbatches tries pp, cp and ep."""
        devices, most_stages, most_cp, has_experts = self._devices, 1, 1, False
        if self._whole_step:
            graphs = self._trace(_Degrees(1, devices))[0].graphs
            most_stages, has_experts = graphs.estimator.blocks, bool(graphs.whole[0].expert_weights)
            most_cp = _MOST_POSITION_RANKS if any(tensor.ndim > 1 for tensor in self._tensors) else 1
        for pp in _divisors(devices, most_stages):
            for tp in _divisors(devices // pp, self._node_size):
                if devices > self._node_size and self._node_size % tp:
                    continue
                for cp in _divisors(devices // pp // tp, most_cp if tp > 1 else 1):
                    yield _Degrees(pp, devices // pp // tp // cp, cp, tp)
                if has_experts and 1 < tp < devices // pp:
                    yield _Degrees(pp, devices // pp // tp, ep=tp)

    def _axis_options(self, degrees: _Degrees) -> dict[str, Any]:
        """Rows differ along dp and ep. In a plain call they differ along tp too, if there are enough for all ranks."""
        everywhere = not self._whole_step and not self._global_batch % self._devices
        axes = tuple(name for name in degrees.mesh if everywhere or name in ("dp", "ep"))
        return {"batch_axes": axes, "pipeline_axis": "pp" if degrees.pp > 1 else None}

    def _data_ranks(self, degrees: _Degrees) -> int:
        return math.prod(degrees.mesh[name] for name in self._axis_options(degrees)["batch_axes"])

    def _rows(self, degrees: _Degrees) -> int:
        return self._global_batch // self._data_ranks(degrees)

    def _resized(self, rows: int) -> list[Tensor]:
        """Return the examples' tensors, with that many rows in those that have the batch."""
        return [
            tensor.new_empty((rows, *tensor.shape[1:]), device="meta", requires_grad=tensor.requires_grad)
            if tensor.shape[:1] == (self._example_rows,) and rows != self._example_rows
            else tensor
            for tensor in self._tensors
        ]

    def _trace(self, degrees: _Degrees) -> tuple[Planner, float]:
        """Return a trace that serves this mesh, and make one only if no earlier one does.

        A whole step returns only its loss, so one trace of the global batch serves all meshes. A plain call returns
        each rank's own rows, so its trace serves the meshes on which a rank has as many. The layouts that
        `input_placements` gives hold for one mesh alone.
        """
        mesh, rows, axes = degrees.mesh, self._rows(degrees), self._axis_options(degrees)
        if self._whole_step:
            mesh, rows, axes = {"dp": self._devices}, self._global_batch, {"batch_axes": ()}
        key = degrees if self._options.get("input_placements") else rows
        if key not in self._traces:
            args, kwargs = unflatten(self._structure, self._resized(rows))
            with Progress() as progress:
                options = {**self._options, **axes}
                planner = trace_for_planning(self._model, mesh, args, kwargs, options, progress, self._whole_step)
            self._traces[key] = planner, progress.timings["trace"]
        return self._traces[key]

    def _plan(self, degrees: _Degrees, microbatches: int) -> Candidate:
        rows, axes, start = self._rows(degrees), self._axis_options(degrees), time.monotonic()
        candidate = Candidate(tuple(degrees.mesh.values()), tuple(degrees.mesh), rows, axes["batch_axes"])
        try:
            traced, trace_time = self._trace(degrees)
            inputs = tuple(show_arguments(self._structure, self._resized(rows)))
            planner, changes = traced, axes | {"microbatches": microbatches, "offload": self._offload}
            if not self._options.get("input_placements"):  # with those, the trace is for this very mesh
                planner = traced.on_mesh(degrees.mesh, changes, inputs)
            with Progress() as progress:
                plan = planner.adopt(planner.solve(progress, quickly=self._whole_step))
        except AutoshardError as error:
            if not self._traces:
                raise  # the model cannot be traced, which another mesh would not change
            return candidate._replace(refusal=error)
        finally:
            self._durations.append(time.monotonic() - start)
        traced.failed_passes = traced.failed_passes | planner.failed_passes
        return candidate._replace(plan=dataclasses.replace(plan, timings={"trace": trace_time} | plan.timings))

    def _estimate(self, traced: Planner, meshes: Sequence[_Degrees]) -> dict[_Degrees, list[tuple[float, int]]]:
        """Return each mesh's estimated step time at each count of microbatches, the fastest first.

        An axis for experts is left out where it gains nothing, unless it fills a node.
        """
        graphs, found = traced.graphs, dict[_Degrees, list[tuple[float, int]]]()
        for degrees in meshes:
            options = traced.options_on(degrees.mesh, self._axis_options(degrees))
            counts = counts_for(self._rows(degrees), options)
            if options.microbatches is None and not graphs.can_be_cut:
                counts = [1]
            times = sorted(((graphs.estimator.step_time(options, n), n) for n in counts), key=lambda t: (t[0], -t[1]))
            flat = found.get(_Degrees(degrees.pp, degrees.dp * degrees.ep), [(math.inf, 0)])
            if degrees.ep in (1, self._node_size) or times[0][0] < flat[0][0]:
                found[degrees] = times
        return found

    def _plan_likeliest(self, meshes: Sequence[_Degrees]) -> list[Candidate]:
        """Plan the meshes with the best estimates, and then the best of those with neighbouring microbatch counts."""
        traced = self._trace(meshes[0])[0]
        by_count, deadline = self._estimate(traced, meshes), self._start + _PATIENCE * traced.options.time_limit

        def has_time() -> bool:
            return time.monotonic() + statistics.mean(self._durations) < deadline

        estimates = {degrees: times[0][0] for degrees, times in by_count.items()}
        always, others = _shortlist(estimates)
        found = {degrees: self._plan(degrees, by_count[degrees][0][1]) for degrees in always}
        for degrees in others:
            planned = [estimates[other] for other, candidate in found.items() if candidate.plan]
            is_hopeless = bool(planned) and estimates[degrees] > _CLOSE * min(planned) and degrees not in others[:3]
            if len(found) == _MOST_PLANNED or (planned and not has_time()):
                break
            if degrees not in found and not is_hopeless:
                found[degrees] = self._plan(degrees, by_count[degrees][0][1])
        for degrees in sorted(found, key=lambda degrees: _fastest_first(found[degrees]))[:_REFINED]:
            times = by_count[degrees]
            counts = sorted(count for _, count in times)
            position = counts.index(times[0][1])
            for estimate, count in (pair for pair in times[1:] if abs(counts.index(pair[1]) - position) == 1):
                if found[degrees].plan is None or (estimate <= _CLOSE * times[0][0] and has_time()):
                    found[degrees] = min(found[degrees], self._plan(degrees, count), key=_fastest_first)
        return _with_3d_baseline(found, always[-1])


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if not number % divisor]


def _shortlist(estimates: Mapping[_Degrees, float]) -> tuple[list[_Degrees], list[_Degrees]]:
    """Return the meshes that are always planned, and those that are planned if there is time."""
    ranked = sorted(estimates, key=lambda d: (estimates[d], -d.pp * d.tp * d.cp, -d.tp))
    fitting = [degrees for degrees in ranked if estimates[degrees] < math.inf]
    close = [degrees for degrees in fitting if estimates[degrees] <= _CLOSE * estimates[ranked[0]]]
    # An engineer would fill a node with tensor parallelism, and take as few stages as fit.
    three_dimensional = [degrees for degrees in fitting if degrees.pp > 1 and degrees.tp > 1 and degrees.cp == 1]
    by_hand = sorted(three_dimensional, key=lambda d: (-d.tp, estimates[d]))[:1]
    each_kind = [next((d for d in fitting if (d.pp > 1) == kind), ranked[0]) for kind in (False, True)]
    return list(dict.fromkeys([ranked[0], *by_hand])), [*close[1:2], *each_kind, *close, *ranked]


def _fastest_first(candidate: Candidate) -> tuple[bool, float]:
    """Sort plans by their step time, and after them the refusals by the memory that they need."""
    if candidate.plan is not None:
        return False, candidate.plan.step_time
    return True, getattr(candidate.refusal, "smallest", math.inf)


def _with_3d_baseline(found: Mapping[_Degrees, Candidate], by_hand: _Degrees) -> list[Candidate]:
    """Give every other plan one more baseline: the 3D parallelism that an engineer would write, on its own mesh."""
    plan = found[by_hand].plan
    if plan is None or THREE_DIMENSIONAL not in plan.baselines:
        return list(found.values())
    extra = {f"3D (PP {by_hand.pp}, DP {by_hand.dp}, TP {by_hand.tp})": plan.baselines[THREE_DIMENSIONAL]}
    return [
        candidate._replace(plan=dataclasses.replace(candidate.plan, baselines=candidate.plan.baselines | extra))
        if candidate.plan is not None and degrees != by_hand
        else candidate
        for degrees, candidate in found.items()
    ]
