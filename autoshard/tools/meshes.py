"""Ranks the mesh shapes for a number of devices, at one global batch."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from autoshard.api import check_examples, make_plan
from autoshard.capture.tree import flatten, unflatten
from autoshard.costs import CostModel, for_planning
from autoshard.errors import AutoshardError, MemoryBudgetError, refuse, show_bytes
from autoshard.graph.sizes import Shape
from autoshard.limits import check_ranks
from autoshard.report.plan import Plan
from autoshard.report.sheet import Code, Report, Sheet, Table
from autoshard.report.step import tokens_per_second
from autoshard.report.strategy import strategy
from autoshard.report.usage_lines import lines_to_paste
from autoshard.report.words import clip, show_change, show_mesh, show_shape, show_time
from autoshard.tools.step_search import StepSearch, with_rows


class Candidate(NamedTuple):
    """One mesh shape, with its plan or the reason why it has none."""

    mesh_shape: Shape
    rows: int  # per rank
    batch_axes: tuple[str, ...]
    plan: Plan | None
    refusal: AutoshardError | None  # why there is no plan


@dataclass(frozen=True, repr=False)
class MeshRanking(Report):
    """What `search_meshes` returns. Print it for a table."""

    global_batch: int
    candidates: list[Candidate]  # the fastest first, and those without a plan last

    @property
    def best(self) -> Plan:
        """The fastest plan. If no shape has one, this raises the refusal of the shape that came closest."""
        first = self.candidates[0]
        if first.plan is None:
            raise first.refusal  # type: ignore[misc]
        return first.plan

    def __rich__(self) -> Sheet:
        plans = [item.plan for item in self.candidates if item.plan is not None]
        if any(plan.decisions.stages for plan in plans):
            return self._whole_steps()
        rows = []
        for shape, count, axes, plan, refusal in self.candidates:
            if plan is not None:
                change = "" if plan is self.best else show_change(plan.step_time, self.best.step_time)
                outcome = [show_time(plan.step_time), change, show_bytes(plan.peak_memory), "; ".join(strategy(plan))]
            else:
                outcome = ["", "", *_refused(refusal)]
            rows.append([show_shape(shape), str(count), "+".join(axes), *outcome[:3], clip(outcome[3], 120)])
        header = ["Mesh", "rows per rank", "batch axes", "predicted step", "change", "peak memory", "strategy"]
        return Sheet(f"Mesh shapes at a global batch of {self.global_batch}", [Table(header, "<><>>><", rows)])

    def _whole_steps(self) -> Sheet:
        rows = []
        for shape, count, _, plan, refusal in self.candidates:
            if plan is None:
                memory, reason = _refused(refusal)
                rows.append([show_shape(shape), str(count), "", "", "", "", "", memory, clip(reason, 120)])
                continue
            change = "" if plan is self.best else show_change(plan.step_time, self.best.step_time)
            rate = f"{tokens_per_second(plan):,.0f}" if plan.tokens else ""
            figures = [show_time(plan.step_time), change, rate, show_bytes(plan.peak_memory), plan.schedule]
            rows.append([show_mesh(plan), str(count), str(plan.microbatches), str(len(plan.stages) or 1), *figures])
        header = ["Mesh", "rows per rank", "microbatches", "stages", "predicted step", "change", "tokens/s/device"]
        table = Table([*header, "peak memory", "schedule"], "<>>>>>>><", rows)
        lines = Code("To apply the best", lines_to_paste(self.best))
        return Sheet(f"Meshes and pipelines at a global batch of {self.global_batch}", [table, lines])


def _refused(refusal: AutoshardError | None) -> list[str]:
    """The cells for the peak and the reason."""
    if isinstance(refusal, MemoryBudgetError):
        return [show_bytes(refusal.smallest), f"does not fit in {show_bytes(refusal.budget)}"]
    return ["", str(refusal)]


def search_meshes(
    model: nn.Module,
    devices: int,
    example_inputs: Sequence[Any] | Tensor | None = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    node_size: int | None = None,
    global_batch: int | None = None,
    **options: Any,
) -> MeshRanking:
    """Plan for a flat mesh, and for each (dp, tp) mesh whose tp axis lies within a node. Print the result.

    The examples are one rank's on the flat mesh, unless `global_batch` gives the rows of all ranks together. Rows
    differ on every rank where that many can be shared out, and otherwise along dp only. `node_size` defaults to the
    cost model's, and the other options are `make_plan`'s.

    With `microbatches`, it ranks plans for `forward_backward` instead, on meshes that may also have a pipeline and an
    axis of positions or experts. Those that are likely to be fastest are planned.
    """
    for name, count in (("devices", devices), ("node_size", node_size), ("global_batch", global_batch)):
        if not (type(count) is int and count > 0) and (count is not None or name == "devices"):
            refuse(name, count, "a positive integer")
    check_ranks(devices)
    for name in ("batch_axes", "constraints", "pipeline_axis"):
        if options.get(name) is not None:
            raise AutoshardError(f"{name} refers to one mesh, so search_meshes cannot take it. Use make_plan.")
    if global_batch is not None and options.get("input_placements"):
        raise AutoshardError(
            "global_batch resizes dimension 0 of the examples, and cannot follow input_placements. Leave it out, and "
            "pass one rank's examples."
        )
    costs = options.get("cost_model") or for_planning()
    if not isinstance(costs, CostModel):
        refuse("cost_model", costs, 'a CostModel, such as CostModel.preset("h100")')
    costs = options["cost_model"] = copy.deepcopy(costs)
    costs.node_size = node_size or costs.node_size
    tensors: list[Tensor] = []
    structure = flatten((example_inputs, example_kwargs), tensors, inputs=True)
    given = next((len(tensor) for tensor in tensors if tensor.ndim), 0)
    if not given:
        raise AutoshardError("search_meshes needs example_inputs or example_kwargs with rows on dimension 0.")
    total = global_batch or given * devices
    if "microbatches" in options:
        return _rank_whole_steps(model, devices, check_examples(example_inputs, example_kwargs), given, total, options)
    candidates: list[Candidate] = []
    for shape in _shapes(devices, costs.node_size):
        axes, holders = (("dp",), shape[0]) if total % devices else (("dp", "tp")[: len(shape)], devices)
        if not total % holders:
            rows = total // holders
            args, kwargs = unflatten(structure, [with_rows(tensor, given, rows) for tensor in tensors])
            try:
                plan = make_plan(model, shape, args, kwargs, **dict[str, Any](options, batch_axes=axes))
                candidates.append(Candidate(shape, rows, axes, plan, None))
            except AutoshardError as error:
                if not candidates and not isinstance(error, MemoryBudgetError):
                    raise  # the model or the options are at fault, not the shape
                candidates.append(Candidate(shape, rows, axes, None, error))
    if not candidates:
        raise AutoshardError(
            f"A global batch of {total} cannot be shared out over {devices} devices in nodes of {costs.node_size}. "
            f"Use a multiple of {_shapes(devices, costs.node_size)[-1][0]}."
        )
    return MeshRanking(total, sorted(candidates, key=_rank))


def _rank_whole_steps(
    model: nn.Module, devices: int, examples: Any, given: int, total: int, options: dict[str, Any]
) -> MeshRanking:
    for name, default in (("join_batches", True), ("input_placements", None)):
        if (options.get(name, default) or None) != default:
            raise AutoshardError(
                f"With microbatches, search_meshes traces the global batch once, which {name} rules out. Leave that "
                "out for the search, or use make_plan."
            )
    candidates = [
        Candidate(tuple(degrees.mesh.values()), rows, degrees.options["batch_axes"], plan, refusal)
        for degrees, rows, plan, refusal in StepSearch(model, devices, examples, given, total, options).run()
    ]
    return MeshRanking(total, sorted(candidates, key=_rank))


def _shapes(devices: int, node_size: int) -> list[Shape]:
    inside = [size for size in range(2, min(devices, node_size) + 1) if not devices % size]
    aligned = [size for size in inside if devices <= node_size or not node_size % size]
    return [(devices,), *((devices // size, size) for size in aligned)]


def _rank(candidate: Candidate) -> tuple[bool, float]:
    if candidate.plan is not None:
        return False, candidate.plan.step_time
    return True, getattr(candidate.refusal, "smallest", float("inf"))
